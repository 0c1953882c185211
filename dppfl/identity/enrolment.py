"""Signing requests: a party makes its own key, and the operator only ever sees the public half."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from dppfl.identity.agent_folder import AgentFolder
from dppfl.identity.authority import VALID_DAYS, Authority, PublicKey, host_names, new_key, subject
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import NAME_PATTERN
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.storage.files import make_private_folder

BROKER, BRIDGE = "broker", "bridge"  # They have certificates for TLS, but no voice in the protocol.
AGENT_ROLES = tuple(role.value for role in Role if role is not Role.OPERATOR)
_MAX_REQUEST_BYTES = 64 * 1024

_Key = Ed25519PrivateKey | ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Applicant:
    name: str
    role: str
    public_key: PublicKey
    hosts: tuple[str, ...] = ()
    key: _Key | None = field(default=None, repr=False)  # Known only where it was made.

    def __post_init__(self) -> None:
        if not re.match(NAME_PATTERN, self.name) or self.name.lower() == OPERATOR:
            raise InputError(
                f"{self.name!r:.80} cannot be a party's name: use up to 64 letters, digits and ._-"
            )
        if self.role not in (*AGENT_ROLES, BROKER, BRIDGE):
            raise InputError(f"{self.name} asks for the unknown role {self.role!r:.40}")
        if bool(self.hosts) != (self.role == BROKER):
            raise InputError(
                f"{self.name}: a broker's certificate, and no other, names hosts (--host)"
            )
        if isinstance(self.public_key, Ed25519PublicKey) != (self.role in AGENT_ROLES):
            raise InputError(f"{self.name}: agents need Ed25519 keys, brokers and bridges ECDSA")

    @classmethod
    def new(
        cls, name: str, role: str, hosts: Sequence[str] = (), key: _Key | None = None
    ) -> "Applicant":
        # Kafka cannot read an Ed25519 key from PEM.
        key = key or (new_key() if role in AGENT_ROLES else ec.generate_private_key(ec.SECP256R1()))
        return cls(name, role, key.public_key(), tuple(hosts), key)

    @classmethod
    def read(cls, path: Path) -> "Applicant":
        try:
            with path.open("rb") as file:
                request = x509.load_pem_x509_csr(file.read(_MAX_REQUEST_BYTES))
            key = request.public_key()
            if not isinstance(key, PublicKey):
                raise ValueError("its key is neither Ed25519 nor ECDSA")
            if not request.is_signature_valid:
                raise ValueError("its own key did not sign it")
            names = request.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
            roles = request.subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
            if len(names) != 1 or len(roles) != 1:
                raise ValueError("its subject needs one name (CN) and one role (OU)")
            hosts = tuple(
                str(host.value)
                for extension in request.extensions
                if isinstance(extension.value, x509.SubjectAlternativeName)
                for host in extension.value
            )
            return cls(str(names[0].value), str(roles[0].value), key, hosts)
        except (OSError, ValueError, UnsupportedAlgorithm, x509.InvalidVersion) as error:
            raise InputError(f"cannot use {path} as a signing request: {error}") from None

    def __str__(self) -> str:
        return f"{self.name} ({', '.join((self.role, *self.hosts))})"

    def request(self) -> bytes:
        assert self.key is not None
        builder = x509.CertificateSigningRequestBuilder(subject(self.name, self.role))
        if self.hosts:
            builder = builder.add_extension(host_names(self.hosts), critical=False)
        digest = None if isinstance(self.key, Ed25519PrivateKey) else hashes.SHA256()
        return builder.sign(self.key, digest).public_bytes(Encoding.PEM)

    def certificate(self, authority: Authority, days: float = VALID_DAYS) -> bytes:
        return authority.issue(self.name, self.role, self.public_key, days=days, hosts=self.hosts)


def make_request(root: Path, name: str, role: str, hosts: Sequence[str]) -> Path:
    """A folder that has a key already keeps it, so that the request renews its certificate."""
    folder = AgentFolder(root)
    key = folder.read_key() if folder.key_file.exists() else None
    if key is not None and not isinstance(key, _Key):
        raise InputError(f"{folder.key_file} is neither an Ed25519 nor an ECDSA key")
    applicant = Applicant.new(name, role, hosts, key)
    request, path = applicant.request(), root / f"{name}.csr"
    make_private_folder(root)
    if key is None:
        assert applicant.key is not None
        folder.write_key(applicant.key)
    path.write_bytes(request)
    return path
