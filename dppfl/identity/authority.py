"""The federation's certificate authority. Its key is also the operator's signing key."""

import ipaddress
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from dppfl.agents.base import Entropy
from dppfl.protocol.contract.certificates import fingerprint
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import OPERATOR, Role

VALID_DAYS = 3650
_CLOCK_SKEW = timedelta(days=1)

PublicKey = Ed25519PublicKey | EllipticCurvePublicKey


def new_key(entropy: Entropy = os.urandom) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(entropy(32))


def subject(name: str, role: str) -> x509.Name:
    unit = x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, str(role))
    return x509.Name([unit, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def host_names(hosts: Sequence[str]) -> x509.SubjectAlternativeName:
    return x509.SubjectAlternativeName([_host_name(host) for host in hosts])


def _host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9_.-]{1,253}", host):
            raise InputError(f"{host!r:.80} is not a host's name or address") from None
        return x509.DNSName(host)


def _draft(
    name: str, role: str, key: PublicKey, now: datetime | None, days: float
) -> x509.CertificateBuilder:
    now = now or datetime.now(UTC)
    draft = (
        x509.CertificateBuilder()
        .subject_name(subject(name, role))
        .issuer_name(subject(OPERATOR, Role.OPERATOR))
        .public_key(key)
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
    )
    if not isinstance(key, Ed25519PublicKey):  # A broker's or a bridge's, for TLS alone.
        return draft.serial_number(x509.random_serial_number())
    identifier = x509.SubjectKeyIdentifier.from_public_key(key)
    is_authority = role == Role.OPERATOR
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
    return (
        draft.serial_number(int.from_bytes(identifier.digest[:16]) + 1)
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
        role: str,
        key: PublicKey,
        now: datetime | None = None,
        days: float = VALID_DAYS,
        hosts: Sequence[str] = (),
    ) -> bytes:
        """A DER certificate, which also serves as a client certificate in mutual TLS."""
        draft = _draft(name, role, key, now, days)
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH]  # Kafka's brokers are one another's clients.
        if hosts:
            usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
            draft = draft.add_extension(host_names(hosts), critical=False)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key())
        return (
            draft.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(issuer, critical=False)
            .sign(self.key, None)
            .public_bytes(Encoding.DER)
        )
