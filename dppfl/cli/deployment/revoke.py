"""`dppfl revoke`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import alone_option, operator_argument, refuse_idle_alone


@click.command("revoke", short_help="Remove clients from a deployed run.")
@operator_argument
@click.argument("clients", metavar="CLIENT...", nargs=-1, required=True)
@alone_option
def command(folder: Path, clients: tuple[str, ...], alone: bool) -> None:
    """Revoke these clients on the ledger, for good. A round that is sealed still counts them.

    Of each cohort, those who leave and those who stay must each number 0 or at least `crowd`.
    A client that no round has counted leaves freely.
    """
    from dppfl.identity.agent_folder import authority_in, operator_folder
    from dppfl.protocol.contract.state import State
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.wire.decisions import Revoke
    from dppfl.schemas.wire.primitives import Role

    first, *others = dict.fromkeys(clients)

    def draft(state: State, number: int) -> Revoke:
        for client in clients:
            party = state.roster.parties.get(client)
            if party is None or party.role is not Role.CLIENT:
                raise InputError(f"{client!r:.80} is not an enrolled client")
            if party.revoked:
                raise InputError(f"an earlier order revokes {client} already")
        return Revoke(number, first, tuple(others), alone)

    authority_in(operator := operator_folder(folder))
    refuse_idle_alone(alone, operator.genesis)
    click.echo(give_order(operator.root, draft))
