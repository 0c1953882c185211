"""Reading the federation's X.509 certificates: common name is the party, unit is its role."""

import re
from dataclasses import dataclass
from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.x509.oid import NameOID

from dppfl.schemas.limits import NAME_PATTERN
from dppfl.schemas.wire.primitives import Role
from dppfl.schemas.wire.reasons import Refusal, RefusedError

_UNREADABLE = (ValueError, TypeError, KeyError, UnsupportedAlgorithm, x509.InvalidVersion)


@dataclass(frozen=True)
class Subject:
    name: str
    role: Role
    public_key: bytes
    expires: datetime


def fingerprint(authority: bytes) -> bytes:
    """The federation's identity: SHA-256 of its CA certificate, as OpenSSL prints it."""
    return hashes.Hash.hash(hashes.SHA256(), authority)


def read_certificate(certificate: bytes, authority: bytes) -> Subject:
    """The subject of a DER certificate that the authority issued."""
    name = "?"
    try:
        parsed = x509.load_der_x509_certificate(certificate)
        name = _attribute(parsed, NameOID.COMMON_NAME)
        parsed.verify_directly_issued_by(x509.load_der_x509_certificate(authority))
        key = parsed.public_key()
        if not isinstance(key, Ed25519PublicKey) or not re.match(NAME_PATTERN, name):
            raise ValueError("it needs an Ed25519 key and a plain name")
        role = Role(_attribute(parsed, NameOID.ORGANIZATIONAL_UNIT_NAME))
        return Subject(name, role, key.public_bytes_raw(), parsed.not_valid_after_utc)
    except InvalidSignature:
        detail = "this federation's CA did not issue it"
    except _UNREADABLE as error:
        detail = str(error)
    raise RefusedError(Refusal.BAD_CERTIFICATE, f"certificate of {name!r:.70}: {detail}")


def _attribute(certificate: x509.Certificate, oid: x509.ObjectIdentifier) -> str:
    [attribute] = certificate.subject.get_attributes_for_oid(oid)
    return str(attribute.value)
