"""Reading and checking one deployed party's folder: its settings, key, certificate and genesis."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes

from dppfl.identity.authority import Authority
from dppfl.protocol.contract.certificates import Subject, fingerprint, read_certificate
from dppfl.protocol.contract.chain import Chain
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.settings.reading import convert_settings, errors_in, merged, read_toml
from dppfl.schemas.settings.unused import refuse_unused
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.storage.agent_layout import AgentLayout, is_agent_folder
from dppfl.storage.files import make_private_folder, require_private, write_atomically

_COMMAND_WAIT_S = 15


class AgentFolder(AgentLayout):
    def written_settings(self) -> dict[str, Any]:
        if not self.settings_file.is_file():
            found = sorted(path.parent for path in self.root.glob(f"*/{self.settings_file.name}"))
            hint = f"name one such as {found[0]}" if found else "`dppfl init` makes them"
            raise InputError(f"{self.root} is no agent's folder, as it has no agent.toml: {hint}")
        given = read_toml(self.settings_file)
        if (version := given.pop("agent_format", None)) != formats.AGENT_FOLDER:
            raise InputError(
                f"{self.settings_file} has agent_format {version}, not {formats.AGENT_FOLDER}"
            )
        return given

    def settings(self, overrides: Mapping[str, Any] | None = None) -> AgentSettings:
        given = self.written_settings()
        with errors_in(self.settings_file):
            return convert_settings(merged(given, overrides or {}), AgentSettings)

    def refuse_unused(self, unused: Iterable[tuple[str, str]]) -> None:
        given = self.written_settings()
        with errors_in(self.settings_file):
            refuse_unused(given, unused)

    def command_settings(self) -> AgentSettings:
        """For a command that someone waits on, which must not wait for the broker for ever."""
        return self.settings(
            {"broker": {"wait_s": self.settings().broker.wait_s or _COMMAND_WAIT_S}}
        )

    @cached_property
    def authority(self) -> bytes:
        return _read_certificate(self.authority_file)

    @cached_property
    def federation(self) -> bytes:
        return fingerprint(self.authority)

    @cached_property
    def genesis(self) -> bytes:
        path = self.run.genesis
        try:
            genesis = path.read_bytes()
            federation = Chain.begin(genesis).state.charter.federation
        except (OSError, RefusedError) as error:
            raise InputError(f"cannot read the genesis {path}: {error}") from None
        if federation != self.federation:
            raise InputError(f"{path} and {self.authority_file} are of different federations")
        return genesis

    @cached_property
    def subject(self) -> Subject:
        path = self.certificate_file
        try:
            subject = read_certificate(_read_certificate(path), self.authority)
        except RefusedError as refusal:
            raise InputError(f"{path}: {refusal}") from None
        if subject.expires < datetime.now(UTC):
            raise InputError(
                f"the certificate {path} expired on {subject.expires:%Y-%m-%d %H:%M} UTC: "
                "the operator renews it with `dppfl issue`"
            )
        return subject

    @cached_property
    def signer(self) -> Signer:
        key, wanted = self.read_key(), self.subject.public_key
        if not isinstance(key, Ed25519PrivateKey) or key.public_key().public_bytes_raw() != wanted:
            raise InputError(f"{self.key_file} is not the key of {self.certificate_file}")
        return Signer(self.federation, self.subject.name, key)

    def read_key(self) -> PrivateKeyTypes:
        path = self.key_file
        if not path.exists():
            raise InputError(f"{path} is missing: it is the key that `dppfl request` made")
        require_private(path)
        try:
            return serialization.load_pem_private_key(path.read_bytes(), None)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise InputError(f"cannot read {path} as an unencrypted key in PEM: {error}") from None

    def write_key(self, key: PrivateKeyTypes) -> None:
        pem = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        write_atomically(self.key_file, pem, 0o600)

    def write_identity(
        self, authority: Authority, certificate: bytes, key: PrivateKeyTypes | None
    ) -> None:
        """There is no key to write if the party made its own."""
        make_private_folder(self.root)
        if key is not None:
            self.write_key(key)
        write_certificate(self.certificate_file, certificate)
        write_certificate(self.authority_file, authority.certificate)


def operator_folder(path: Path) -> AgentFolder:
    """The folder that `dppfl init` made stands for the operator's folder within it."""
    return AgentFolder(path / OPERATOR if is_agent_folder(path / OPERATOR) else path)


def authority_in(folder: AgentFolder) -> Authority:
    folder.settings()
    if folder.subject.role is not Role.OPERATOR:
        raise InputError(f"{folder.root} is a {folder.subject.role}'s folder, not the operator's")
    return Authority(folder.signer.key, folder.authority)


def write_certificate(path: Path, certificate: bytes) -> None:
    pem = x509.load_der_x509_certificate(certificate).public_bytes(serialization.Encoding.PEM)
    write_atomically(path, pem)


def _read_certificate(path: Path) -> bytes:
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError, x509.InvalidVersion) as error:
        raise InputError(f"cannot read {path} as a certificate in PEM: {error}") from None
    return certificate.public_bytes(serialization.Encoding.DER)
