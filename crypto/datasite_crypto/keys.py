"""Key agreement between sites, and derivation of each round's mask keys.

Public-key operations run once per study. A round needs only hashing and AES.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hmac import HMAC
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from datasite_crypto.errors import ProtocolError
from datasite_crypto.masks import Masks

PROTOCOL = b"datasite secure sum 1"
MIN_SITES = 3
MAX_SITES = 10_000


def hash_fields(*fields: bytes | int) -> bytes:
    """Return the SHA-256 of length-prefixed `fields`, an encoding that is injective."""
    state = hashes.Hash(hashes.SHA256())
    for field in fields:
        data = field.to_bytes(8, "big", signed=True) if isinstance(field, int) else field
        state.update(len(data).to_bytes(8, "big"))
        state.update(data)
    return state.finalize()


@dataclass(frozen=True, order=True)
class SignedKey:
    """A site's public key for one study, signed by its long-lived identity."""

    identity: bytes
    key: bytes
    signature: bytes


def hash_key_set(keys: Collection[SignedKey]) -> bytes:
    """Return an order-independent hash of the identities and study keys in `keys`."""
    return hash_fields(*(part for signed in sorted(keys) for part in (signed.identity, signed.key)))


def _hash_key_statement(request_id: bytes, key: bytes) -> bytes:
    return hash_fields(PROTOCOL, b"study key", request_id, key)


def sign_approval(identity: Ed25519PrivateKey, request_id: bytes) -> bytes:
    """Return the signature that proves to other sites that this site approved `request_id`."""
    return identity.sign(hash_fields(PROTOCOL, b"approval", request_id))


def is_valid_approval(identity: bytes, request_id: bytes, signature: bytes) -> bool:
    """Whether `signature` is the `sign_approval` of `request_id` by the public key `identity`."""
    try:
        statement = hash_fields(PROTOCOL, b"approval", request_id)
        Ed25519PublicKey.from_public_bytes(identity).verify(signature, statement)
    except InvalidSignature, ValueError:
        return False
    return True


@dataclass(frozen=True, repr=False)
class RoundKeys:
    """The key material with which one site masks the sums of one round."""

    context: bytes
    pairs: Sequence[tuple[HMAC, int]]

    def derive_masks(self, *fields: bytes | int) -> Masks:
        """Return the masks for one sum. They cancel only among sites that pass equal `fields`."""
        info = hash_fields(self.context, *fields)
        return Masks((_expand_key(secret, info), sign) for secret, sign in self.pairs)


def _expand_key(secret: HMAC, info: bytes) -> bytes:
    """HKDF-Expand to 32 bytes. Starting from the keyed state makes it three times as fast."""
    state = secret.copy()
    state.update(info + b"\x01")
    return state.finalize()


class StudyKeys:
    """One site's secret keys for one study. They are never written to disk."""

    def __init__(
        self,
        identity: Ed25519PrivateKey,
        request_id: bytes,
        roster: Sequence[bytes],
        private: X25519PrivateKey | None = None,
        min_sites: int | None = None,
    ) -> None:
        """Generate a study key and sign it.

        Args:
            identity: This site's long-lived signing key.
            request_id: Hash of the approved request.
            roster: Public identity of every site in the request.
            private: A fixed study key, for test vectors only.
            min_sites: Approved minimum number of sites in a sum. Defaults to all of `roster`.

        Raises:
            ProtocolError: `roster` omits this site or has duplicates, or a site count is out of
                range.
        """
        own_identity = identity.public_key().public_bytes_raw()
        if own_identity not in roster or len(set(roster)) != len(roster):
            raise ProtocolError("the roster must name this site, and each site once")
        self._min_sites = len(roster) if min_sites is None else min_sites
        if not MIN_SITES <= self._min_sites <= len(roster) <= MAX_SITES:
            raise ProtocolError(f"a sum needs between {MIN_SITES} and {MAX_SITES} sites")
        self._request_id = request_id
        self._roster = list(roster)
        self._private_key = private or X25519PrivateKey.generate()
        self._pairs: list[tuple[HMAC, int]] = []
        self._last_round_number = 0
        key = self._private_key.public_key().public_bytes_raw()
        self.signed_key = SignedKey(
            own_identity, key, identity.sign(_hash_key_statement(request_id, key))
        )
        self.key_set_hash = b""  # the digest of the key set in use
        self.sites: list[bytes] = []  # their identities, in the roster's order

    def agree_keys(self, keys: Collection[SignedKey], approvals: Sequence[bytes] = ()) -> None:
        """Verify the study keys and derive a pairwise secret with every other site.

        Args:
            keys: Exactly one key for each site in the sum, including this site.
            approvals: The `sign_approval` of each site that `keys` omits, in roster order. Required
                because a sum without a site can reveal that site's values by subtraction.

        Raises:
            ProtocolError: A key or approval is missing or invalid.
        """
        identities = {signed.identity for signed in keys}
        sites = [identity for identity in self._roster if identity in identities]
        if not self._min_sites <= len(sites) == len(keys):
            raise ProtocolError("the study keys do not match the roster")
        if self.signed_key not in keys:
            raise ProtocolError("this site's current study key is not among the keys")
        omitted = [identity for identity in self._roster if identity not in identities]
        if len(approvals) != len(omitted) or not all(
            is_valid_approval(identity, self._request_id, signature)
            for identity, signature in zip(omitted, approvals, strict=True)
        ):
            raise ProtocolError(
                "a sum may leave out only sites whose owners have approved the request"
            )
        self._pairs = [
            self._derive_pair_secret(signed) for signed in sorted(keys) if signed != self.signed_key
        ]
        self.key_set_hash, self.sites = hash_key_set(keys), sites

    def _derive_pair_secret(self, peer: SignedKey) -> tuple[HMAC, int]:
        try:
            Ed25519PublicKey.from_public_bytes(peer.identity).verify(
                peer.signature, _hash_key_statement(self._request_id, peer.key)
            )
            shared_secret = self._private_key.exchange(X25519PublicKey.from_public_bytes(peer.key))
        except InvalidSignature, ValueError:
            raise ProtocolError("a study key is not signed by its site for this request") from None
        info = hash_fields(
            PROTOCOL, b"pair", self._request_id, hash_key_set([self.signed_key, peer])
        )
        secret = HKDF(hashes.SHA256(), 32, salt=None, info=info).derive(shared_secret)
        return HMAC(secret, hashes.SHA256()), 1 if self.signed_key.identity < peer.identity else -1

    def derive_round_keys(self, step: int, round_number: int, inputs: bytes) -> RoundKeys:
        """Return a round's keys. `round_number` must increase, so no mask is ever reused."""
        if not self.key_set_hash:
            raise ProtocolError("the study keys have not been agreed")
        if round_number <= self._last_round_number:
            raise ProtocolError(f"round number {round_number} has been used")
        self._last_round_number = round_number
        context = hash_fields(
            PROTOCOL, b"mask", self._request_id, step, round_number, self.key_set_hash, inputs
        )
        return RoundKeys(context, self._pairs)
