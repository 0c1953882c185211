"""How one party reaches its Hyperledger Fabric peer."""

from typing import Annotated

from msgspec import Meta, Struct

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.paths import PathSetting


def check_address(address: str, name: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"{name} must be HOST:PORT with no scheme, not {address!r}")


class FabricSettings(
    Struct, kw_only=True, frozen=True, forbid_unknown_fields=True, omit_defaults=True
):
    peer: str  # HOST:PORT
    tls_ca: PathSetting  # The authority behind the peer's TLS certificate.
    organisation: str  # The caller's MSP id.
    msp: PathSetting  # The caller's MSP folder, with signcerts/ and keystore/.
    channel: Annotated[str, Meta(min_length=1)] = "dppfl"
    chaincode: Annotated[str, Meta(min_length=1)] = "dppfl"
    peer_organisation: str | None = None  # For a caller whose organisation runs no peer.
    tls_server_name: str | None = None  # The name in the peer's certificate, if not its host.
    tls_certificate: PathSetting | None = None  # With tls_key, for a peer that asks for mutual TLS.
    tls_key: PathSetting | None = None
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 60.0  # For one call to the peer.

    def __post_init__(self) -> None:
        check_address(self.peer, "peer")
        if (self.tls_certificate is None) != (self.tls_key is None):
            raise InputError("tls_certificate and tls_key go together")

    @property
    def trusted_organisation(self) -> str:
        """The only organisation whose word on the ledger's content is taken."""
        return self.peer_organisation or self.organisation
