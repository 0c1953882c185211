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
    """Set the rounds or deadlines anew, on the ledger.

    A run that has failed goes on after any amendment but --stop, even an empty one. A run that has
    ended well goes on only with --rounds. Either does so once its agents start again.
    """
    from dppfl.protocol.state import State
    from dppfl.runtime.agent_folder import operator_folder
    from dppfl.runtime.amendment import AlreadySoError, amending, stopping
    from dppfl.runtime.enrolment import authority_in
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.decisions import Order
    from dppfl.schemas.settings import parse_assignments

    if stop and rounds:
        raise click.UsageError("--stop and --rounds exclude each other")
    changes = parse_assignments(deadlines, "--deadline")
    reopens = False

    def draft(state: State, number: int) -> Order | list[Order]:
        nonlocal reopens
        if stop:
            return stopping(state, number, changes)
        standing = state.standing
        reopens = bool(standing.ending) and (rounds or standing.rounds) > standing.committed
        return amending(state, number, rounds, changes)

    authority_in(operator := operator_folder(folder))
    try:
        click.echo(give_order(operator.root, draft))
    except AlreadySoError as reason:
        click.echo(f"Nothing was ordered: {reason}.")
        return
    if reopens:
        click.echo("The run had ended, and goes on once its agents start again.")
