"""The line-based ASCII handshake that precedes relaying.

    researcher  CONNECT NAME:443 HTTP/1.1, as to any HTTP proxy
    site        HELLO > nonce > signed claim > ACCEPTED, or REFUSED and a reason
                PING > PING, while the connection is idle
    relay       CALL > CALL, followed by the researcher's bytes

A site's host name is its public key, which each connection authenticates. No registry is needed.
"""

import base64

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

HELLO, ACCEPTED, PING, CALL = b"DATASITE-RELAY 1\n", b"accepted\n", b"ping\n", b"call\n"
REFUSED = b"refused: "
NONCE_BYTES = 32

HANDSHAKE_TIMEOUT_SECONDS = 15.0
PING_SECONDS = 15.0
IDLE_SECONDS = 120.0  # a live gRPC connection carries a ping every 30 s


def get_site_hostname(identity: bytes) -> str:
    """Return a host name for the site, in a domain that never resolves."""
    return f"{base64.b32encode(identity).decode().rstrip('=').lower()}.invalid:443"


def sign_claim(identity: Ed25519PrivateKey, nonce: bytes, relay: str) -> bytes:
    """Sign `nonce` and `relay`. The address stops one relay from forwarding another's nonce."""
    public_key, address = identity.public_key().public_bytes_raw(), relay.lower().encode()
    signature = identity.sign(_encode_statement(nonce, address))
    return b" ".join([public_key.hex().encode(), signature.hex().encode(), address]) + b"\n"


def verify_claim(line: bytes, nonce: bytes) -> tuple[bytes, str]:
    """Return the signer's identity and the signed relay address, or raise ValueError."""
    public_key, signature, address = line.split()
    identity = bytes.fromhex(public_key.decode())
    try:
        Ed25519PublicKey.from_public_bytes(identity).verify(
            bytes.fromhex(signature.decode()), _encode_statement(nonce, address)
        )
    except InvalidSignature:
        raise ValueError("invalid signature") from None
    return identity, address.decode()


def _encode_statement(nonce: bytes, address: bytes) -> bytes:
    # The length and prefix separate this from every other message that an identity signs.
    return b"datasite relay claim 1, for this nonce and relay\n" + nonce + address
