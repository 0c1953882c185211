"""`dppfl amend`."""

from pathlib import Path

import click

from dppfl.commands._deployment import FOLDER


@click.command("amend", short_help="Change a deployed run's rounds or deadlines.")
@click.argument("folder", metavar="DIR/operator", type=FOLDER)
@click.option("--rounds", type=click.IntRange(1, 1_000_000), metavar="N", help="Rounds in all.")
@click.option("--stop", is_flag=True, help="End the run with the round that is under way.")
@click.option(
    "--deadline", "deadlines", multiple=True, metavar="NAME=SECONDS", help="Such as silence=30."
)
def command(folder: Path, rounds: int | None, stop: bool, deadlines: tuple[str, ...]) -> None:
    """Set the rounds and deadlines anew, on the ledger.

    A run that has ended, or has stopped after too many skips, goes on once its agents start again.
    """
    import msgspec

    from dppfl.protocol.state import State
    from dppfl.runtime.agent_folder import operator_folder
    from dppfl.runtime.enrolment import authority_in
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.decisions import Amend
    from dppfl.schemas.rules import Deadlines
    from dppfl.schemas.settings import convert_settings, parse_assignments

    if stop and rounds:
        raise click.UsageError("--stop and --rounds exclude each other")

    def draft(state: State, number: int) -> Amend:
        standing = state.standing
        changed = msgspec.structs.asdict(standing.deadlines) | parse_assignments(deadlines)
        wanted = rounds or standing.rounds
        if stop:
            wanted = min(wanted, standing.committed + 1)
        return Amend(number, wanted, convert_settings(changed, Deadlines))

    authority_in(operator := operator_folder(folder))
    click.echo(give_order(operator.root, draft))
