"""`dppfl abandon`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import FOLDER


@click.command("abandon", short_help="Give up a seal that cannot be finished.")
@click.argument("folder", metavar="RUN", type=FOLDER)
@click.option("--private", metavar="DIR", help="The keys of a `dppfl run`.  [default: RUN.private]")
def command(folder: Path, private: str | None) -> None:
    """Give up the current round's seal, so that the run can go on.

    RUN is a run's folder, or the operator's. This has a price: the same model is trained again, and
    if the abandoned sum is ever unmasked, two sums that differ by one client give that client's
    update. The audit lists every abandonment.
    """
    from dppfl.protocol.contract.state import State
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.wire.decisions import Abandon

    def draft(state: State, number: int) -> Abandon:
        if state.round.seal is None:
            raise InputError(f"round {state.round.number} has no seal, so there is none to abandon")
        click.echo(f"Abandoning the seal of round {state.round.number}.")
        return Abandon(number, state.round.seal)

    click.echo(give_order(folder, draft, private=private and str(Path(private).resolve())))
