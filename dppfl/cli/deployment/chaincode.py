"""`dppfl chaincode`: what an organisation runs beside its Hyperledger Fabric peer."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from dppfl.cli.deployment._shared import FILE
from dppfl.schemas.errors import InputError, RunError

_Command = TypeVar("_Command", bound=Callable[..., None])


def _tls_options(holder: str, other: str) -> Callable[[_Command], _Command]:
    def add(command: _Command) -> _Command:
        for name, text in (
            ("--tls-key", "The private key of that certificate."),
            ("--tls-certificate", f"The {holder}'s TLS certificate."),
            ("--tls-ca", f"The authority behind the {other}'s TLS certificate."),
        ):
            command = click.option(name, type=FILE, required=True, help=text)(command)
        return command

    return add


def _read_tls(authority: Path, certificate: Path, key: Path) -> tuple[bytes, bytes, bytes]:
    from dppfl.chaincode_adapter.fabric.identity import read_pem

    return (
        read_pem(authority, "--tls-ca"),
        read_pem(certificate, "--tls-certificate"),
        read_pem(key, "--tls-key"),
    )


@click.group("chaincode", short_help="Run the chaincode beside a Hyperledger Fabric peer.")
def command() -> None:
    """Package, serve and check the chaincode for Hyperledger Fabric."""
    from dppfl.chaincode_adapter.fabric.extra import require_fabric_extra

    require_fabric_extra()


@command.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--address", required=True, metavar="HOST:PORT", help="Where the peer finds it.")
@_tls_options("peer", "chaincode")
def package(file: Path, address: str, tls_ca: Path, tls_certificate: Path, tls_key: Path) -> None:
    """Write the package to install on a peer, and print its id.

    The package holds the peer's TLS key, so it stays within the organisation.
    """
    from dppfl.chaincode_adapter.fabric.package import build_package, package_id
    from dppfl.schemas.settings.fabric import check_address

    check_address(address, "--address")
    content = build_package(address, *_read_tls(tls_ca, tls_certificate, tls_key))
    try:
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as output:
            output.write(content)
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
    click.echo(package_id(content))


@command.command()
@click.argument("package_file", metavar="PACKAGE", type=FILE)
@click.option("--listen", required=True, metavar="HOST:PORT", help="Where to wait for the peer.")
@_tls_options("chaincode", "peer")
@click.option(
    "--writer",
    "writers",
    required=True,
    multiple=True,
    metavar="MSP_ID",
    help="An organisation that may record decisions. Repeat it for each.",
)
def serve(
    package_file: Path,
    listen: str,
    tls_ca: Path,
    tls_certificate: Path,
    tls_key: Path,
    writers: tuple[str, ...],
) -> None:
    """Run the contract for the peer on which PACKAGE is installed."""
    import grpc

    from dppfl.chaincode_adapter.fabric.chaincode import Chaincode
    from dppfl.chaincode_adapter.fabric.package import package_id
    from dppfl.chaincode_adapter.fabric.shim import start_server
    from dppfl.schemas.settings.fabric import check_address

    check_address(listen, "--listen")
    authority, certificate, key = _read_tls(tls_ca, tls_certificate, tls_key)
    credentials = grpc.ssl_server_credentials([(key, certificate)], authority, True)
    server = start_server(
        Chaincode(frozenset(writers)), package_id(package_file.read_bytes()), listen, credentials
    )
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: server.stop(None))
    click.echo(f"Serving the chaincode on {listen}", err=True)
    server.wait_for_termination()


@command.command()
@click.argument("settings_file", metavar="SETTINGS", type=FILE)
def ping(settings_file: Path) -> None:
    """Check that the party in the [fabric] table of SETTINGS can get a write endorsed.

    Nothing is recorded.
    """
    import asyncio

    from dppfl.chaincode_adapter.fabric.gateway import FabricError, Gateway
    from dppfl.schemas.settings.fabric_file import read_fabric_settings

    settings = read_fabric_settings(settings_file)

    async def endorse() -> None:
        gateway = Gateway(settings)
        try:
            await gateway.endorse("ping", transient={})
        except FabricError as error:
            raise RunError(str(error)) from error
        finally:
            await gateway.close()

    asyncio.run(endorse())
    click.echo(f"{settings.organisation} may write to {settings.chaincode} on {settings.channel}")
