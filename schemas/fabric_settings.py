"""How one party reaches its Hyperledger Fabric peer."""

from pathlib import Path
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct

from dppfl.schemas.errors import InputError

_PATHS = ("msp", "tls_ca", "tls_certificate", "tls_key")


def check_address(address: str, name: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"{name} must be HOST:PORT with no scheme, not {address!r}")


class FabricSettings(
    Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True
):
    peer: str  # HOST:PORT
    tls_ca: str  # The authority behind the peer's TLS certificate.
    organisation: str  # The caller's MSP id.
    msp: str  # The caller's MSP folder, with signcerts/ and keystore/.
    channel: Annotated[str, Meta(min_length=1)] = "dppfl"
    chaincode: Annotated[str, Meta(min_length=1)] = "dppfl"
    peer_organisation: str | None = None  # For a caller whose organisation runs no peer.
    tls_server_name: str | None = None  # The name in the peer's certificate, if not its host.
    tls_certificate: str | None = None  # With tls_key, for a peer that asks for mutual TLS.
    tls_key: str | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 60.0  # For one call to the peer.

    def __post_init__(self) -> None:
        check_address(self.peer, "peer")
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise InputError("tls_certificate and tls_key go together")

    @property
    def trusted_organisation(self) -> str:
        """The only organisation whose word on the ledger's content is taken."""
        return self.peer_organisation or self.organisation

    def resolved(self, folder: Path) -> Self:
        """These settings, with relative paths taken from `folder`."""
        paths = {
            name: str((folder / Path(path).expanduser()).resolve())
            for name in _PATHS
            if (path := getattr(self, name)) is not None
        }
        return msgspec.structs.replace(self, **paths)


class _FabricFile(Struct):
    fabric: FabricSettings


def read_fabric_settings(path: Path) -> FabricSettings:
    """The [fabric] table of a TOML file."""
    try:
        file = msgspec.toml.decode(path.read_text(encoding="utf-8-sig"), type=_FabricFile)
    except (OSError, UnicodeDecodeError, msgspec.MsgspecError) as error:
        raise InputError(f"cannot read Fabric settings from {path}: {error}") from error
    return file.fabric.resolved(path.parent)
