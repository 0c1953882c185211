"""`dppfl revoke`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import operator_argument


@click.command("revoke", short_help="Remove a client from a deployed run.")
@operator_argument
@click.argument("client")
def command(folder: Path, client: str) -> None:
    """Revoke CLIENT on the ledger, for good. A round that is already sealed still counts it."""
    from dppfl.identity.agent_folder import authority_in, operator_folder
    from dppfl.protocol.contract.state import State
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.wire.decisions import Revoke
    from dppfl.schemas.wire.primitives import Role

    def draft(state: State, number: int) -> Revoke:
        parties = state.roster.parties.items()
        active = {
            name for name, party in parties if party.role is Role.CLIENT and not party.revoked
        }
        if client not in active:
            raise InputError(f"{client!r:.80} is not an enrolled client")
        if (left := len(active) - 1) < state.rules.quorum(left):
            click.echo(
                f"Only {left} clients remain: rounds are skipped until more enrol.", err=True
            )
        return Revoke(number, client)

    authority_in(operator := operator_folder(folder))
    click.echo(give_order(operator.root, draft))
