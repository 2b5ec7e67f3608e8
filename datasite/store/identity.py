"""A site's keys: the long-term identity key that partners pin, and the renewable TLS key."""

import contextlib
import re
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from datasite.core.errors import DatasiteError
from datasite.core.files import write_private_file
from datasite.store import audit_log
from datasite.transport import certificates
lazy from datasite.store.home import Home

IDENTITY_KEY, TLS_KEY, TLS_CERTIFICATE = "identity.key", "tls.key", "tls.crt"
_KEY_START = re.compile(rb"(?=-----BEGIN )")


def generate_key_files() -> dict[str, bytes]:
    identity = ed25519.Ed25519PrivateKey.generate()
    key = ec.generate_private_key(ec.SECP256R1())
    return {
        IDENTITY_KEY: _encode_pem(identity),
        TLS_KEY: _encode_pem(key),
        TLS_CERTIFICATE: certificates.issue_certificate(key, identity).public_bytes(
            serialization.Encoding.PEM
        ),
    }


def read_identity(directory: Path) -> ed25519.Ed25519PrivateKey:
    path = directory / IDENTITY_KEY
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError, UnsupportedAlgorithm):
        key = serialization.load_pem_private_key(path.read_bytes(), None)
        if isinstance(key, ed25519.Ed25519PrivateKey):
            return key
    raise DatasiteError(f"{path} is missing or damaged. Copy it back from a backup.")


def read_tls(directory: Path) -> tuple[bytes, x509.Certificate]:
    """Return the certificate's key, in PEM, and the certificate."""
    with contextlib.suppress(FileNotFoundError, TypeError, *certificates.PARSE_ERRORS):
        certificate = x509.load_pem_x509_certificate((directory / TLS_CERTIFICATE).read_bytes())
        for key in _KEY_START.split((directory / TLS_KEY).read_bytes())[1:]:
            public_key = serialization.load_pem_private_key(key, None).public_key()
            if public_key == certificate.public_key():
                return key, certificate
    raise DatasiteError(
        f"{TLS_KEY} or {TLS_CERTIFICATE} in {directory} is missing or damaged. "
        "Run `datasite renew`."
    )


def renew_certificate(home: Home) -> x509.Certificate:
    """Replace the TLS key and certificate. The files hold a matching pair at every step."""
    with home.write() as db:  # the write lock also serializes renewals
        old_key, last_edition = b"", 0
        with contextlib.suppress(DatasiteError):
            old_key, old_certificate = read_tls(home.path)
            last_edition = certificates.get_edition(old_certificate, home.card.identity)
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = certificates.issue_certificate(key, home.identity, after=last_edition)
        write_private_file(home.path / TLS_KEY, _encode_pem(key) + old_key)
        write_private_file(
            home.path / TLS_CERTIFICATE, certificate.public_bytes(serialization.Encoding.PEM)
        )
        write_private_file(home.path / TLS_KEY, _encode_pem(key))
        until = str(certificate.not_valid_after_utc.date())
        audit_log.append_entry(db, "certificate renewed", until=until)
    return certificate


def _encode_pem(key: ed25519.Ed25519PrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
