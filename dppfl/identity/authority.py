"""The federation's certificate authority. Its key is also the operator's signing key."""

import os
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dppfl.agents.base import Entropy
from dppfl.protocol.contract.certificates import fingerprint
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import OPERATOR, Role

VALID_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)


def new_key(entropy: Entropy = os.urandom) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(entropy(32))


def subject(name: str, role: Role) -> x509.Name:
    return x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role.value),
            x509.NameAttribute(NameOID.COMMON_NAME, name),
        ]
    )


def _draft(
    name: str, role: Role, key: Ed25519PublicKey, now: datetime | None, days: float
) -> x509.CertificateBuilder:
    now = now or datetime.now(UTC)
    identifier = x509.SubjectKeyIdentifier.from_public_key(key)
    is_authority = role is Role.OPERATOR
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(subject(name, role))
        .issuer_name(subject(OPERATOR, Role.OPERATOR))
        .public_key(key)
        .serial_number(int.from_bytes(identifier.digest[:16]) + 1)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(ca=is_authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(identifier, critical=False)
    )


@dataclass(frozen=True)
class Authority:
    key: Ed25519PrivateKey = field(repr=False)
    certificate: bytes  # DER

    @classmethod
    def create(cls, key: Ed25519PrivateKey, now: datetime | None = None) -> "Authority":
        draft = _draft(OPERATOR, Role.OPERATOR, key.public_key(), now, VALID_DAYS)
        return cls(key, draft.sign(key, None).public_bytes(Encoding.DER))

    @cached_property
    def signer(self) -> Signer:
        return Signer(fingerprint(self.certificate), OPERATOR, self.key)

    def issue(
        self,
        name: str,
        role: Role,
        key: Ed25519PublicKey,
        now: datetime | None = None,
        days: float = VALID_DAYS,
    ) -> bytes:
        """A DER certificate, which also serves as a client certificate in mutual TLS."""
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            _draft(name, role, key, now, days)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, None)
            .public_bytes(Encoding.DER)
        )
