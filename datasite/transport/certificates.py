"""A site's TLS certificates, endorsed by its identity key so that renewals can be verified.

gRPC trusts only the exact certificate that it is given, and rejects Ed25519 in a chain. The
certificate is therefore self-signed P-256, with the endorsement in a subject alternative name.
"""

import hashlib
import re
import struct
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes

from datasite.core.errors import InvalidMessageError
from datasite.core.text import check_name
from datasite.transport import TLS_NAME
from datasite_proto.v1.site_pb2 import Card

_VALIDITY = timedelta(days=3650)
_CLOCK_SKEW = timedelta(days=1)
_ENDORSEMENT = re.compile(r"datasite:endorsed:([0-9]{1,18}):([0-9a-f]{128})")
PARSE_ERRORS = (
    ValueError,
    UnsupportedAlgorithm,
    x509.InvalidVersion,
    x509.DuplicateExtension,
    x509.UnsupportedGeneralNameType,
)


def issue_certificate(
    key: ec.EllipticCurvePrivateKey, identity: ed25519.Ed25519PrivateKey, after: int = 0
) -> x509.Certificate:
    """Return a certificate endorsed by `identity`, with an edition greater than `after`."""
    now = time.time()
    edition = max(int(now * 1e6), after + 1)  # a counter would be reset by restoring a backup
    issued_at = datetime.fromtimestamp(int(now), UTC)
    signature = identity.sign(_encode_statement(key.public_key(), edition, issued_at + _VALIDITY))
    names = [
        x509.DNSName(TLS_NAME),
        x509.UniformResourceIdentifier(f"datasite:endorsed:{edition}:{signature.hex()}"),
    ]
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, TLS_NAME)])
    signature_only_usage = x509.KeyUsage(True, *[False] * 8)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(issued_at - _CLOCK_SKEW)
        .not_valid_after(issued_at + _VALIDITY)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(signature_only_usage, critical=True)
        .sign(key, hashes.SHA256())
    )


def get_edition(certificate: x509.Certificate, identity: bytes) -> int:
    """Return the certificate's version number, or 0 unless `identity` endorsed it."""
    try:
        key = certificate.public_key()
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        [uri] = names.get_values_for_type(x509.UniformResourceIdentifier)
        if not (match := _ENDORSEMENT.fullmatch(uri)):
            return 0
        ed25519.Ed25519PublicKey.from_public_bytes(identity).verify(
            bytes.fromhex(match[2]),
            _encode_statement(key, int(match[1]), certificate.not_valid_after_utc),
        )
        # Otherwise anyone could embed the endorsed key in a certificate that gRPC rejects.
        certificate.verify_directly_issued_by(certificate)
    except (*PARSE_ERRORS, TypeError, InvalidSignature, x509.ExtensionNotFound):
        return 0
    return int(match[1])


def _encode_statement(key: CertificatePublicKeyTypes, edition: int, expires_at: datetime) -> bytes:
    public_bytes = key.public_bytes(
        serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return (
        b"datasite certificate 1\n"
        + struct.pack(">qq", edition, int(expires_at.timestamp()))
        + public_bytes
    )


def format_fingerprint(identity: bytes) -> str:
    """Return a short hash of `identity`, for owners to compare out of band."""
    return hashlib.sha256(identity).digest()[:12].hex("-", 2)


def check_card(card: Card) -> None:
    check_name(card.name, "site")
    if len(card.identity) != 32:
        raise InvalidMessageError("That card holds no key. Ask the site's owner for it again.")
