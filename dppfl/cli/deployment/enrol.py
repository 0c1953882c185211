"""`dppfl enrol`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import (
    FILE,
    FOLDER,
    alone_option,
    operator_argument,
    refuse_idle_alone,
    writing,
)


@click.command("enrol", short_help="Add clients to a deployed run.")
@operator_argument
@click.argument("requests", nargs=-1, type=FILE)
@click.option("--name", "names", multiple=True, help="Enrol this client with a key made here.")
@click.option("--out", type=FOLDER, help="Where the new folders go.  [default: DIR]")
@click.option("--bus", metavar="URL", help="The new clients' broker.  [default: the operator's]")
@click.option("--fabric", type=FILE, help="A file whose [fabric] table names their peer.")
@alone_option
def command(
    folder: Path,
    requests: tuple[Path, ...],
    names: tuple[str, ...],
    out: Path | None,
    bus: str | None,
    fabric: Path | None,
    alone: bool,
) -> None:
    """Put the clients of these signing requests on the ledger, and make a folder for each.

    They take part from the round after the current one, as a new cohort, so they must number at
    least `crowd`.
    """
    from msgspec.structs import replace

    from dppfl.bus.address import parse_address
    from dppfl.identity.agent_folder import AgentFolder, authority_in, operator_folder
    from dppfl.identity.enrolment import Applicant
    from dppfl.runtime.deployed.founding import furnish
    from dppfl.runtime.orders import give_order
    from dppfl.runtime.task.frozen_weights import copy_if_small
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.settings.fabric_file import read_fabric_settings
    from dppfl.schemas.wire.decisions import Enrol
    from dppfl.schemas.wire.primitives import Role

    operator = operator_folder(folder)
    authority, settings = authority_in(operator), operator.settings()
    refuse_idle_alone(alone, operator.genesis)
    settings = replace(settings, bus=bus or settings.bus, metrics=None)
    parse_address(settings.bus, settings.broker)
    if fabric is not None:
        if settings.fabric is None:
            raise InputError("--fabric: this federation's ledger is not on Fabric")
        settings = replace(settings, fabric=read_fabric_settings(fabric))
    clients = [
        *map(Applicant.read, requests),
        *(Applicant.new(name, Role.CLIENT) for name in names),
    ]
    if not clients:
        raise InputError("name a signing request, or a new client with --name")
    parent = out or operator.root.resolve().parent
    for client in clients:
        if client.role != Role.CLIENT:
            raise InputError(f"{client} is not a client, and only clients can join a run")
        if (parent / client.name).exists():
            raise InputError(f"{parent / client.name} exists: name another place with --out")
    certificates = tuple(client.certificate(authority) for client in clients)

    def make_folders() -> None:
        for client, certificate in zip(clients, certificates, strict=True):
            own = AgentFolder(parent / client.name)
            own.write_identity(authority, certificate, client.key)
            furnish(own, Role.CLIENT, settings, operator.genesis)
            copy_if_small(operator.frozen_weights, own.frozen_weights)
            click.echo(f"Hand {own.root} to {client.name}.")

    with writing(parent):
        outcome = give_order(
            operator.root,
            lambda _, number: Enrol(number, certificates, alone),
            before_sending=make_folders,
        )
    click.echo(outcome)
