"""`dppfl amend`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import operator_argument


@click.command("amend", short_help="Change a deployed run's rounds or deadlines.")
@operator_argument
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
    from msgspec.structs import asdict

    from dppfl.identity.agent_folder import authority_in, operator_folder
    from dppfl.protocol.contract.state import State
    from dppfl.runtime.orders import give_order
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.settings.reading import convert_settings, parse_assignments
    from dppfl.schemas.wire.decisions import Amend, Order, Retime, Stop
    from dppfl.schemas.wire.rules import Deadlines

    if stop and rounds:
        raise click.UsageError("--stop and --rounds exclude each other")
    changes = parse_assignments(deadlines, "--deadline")

    def amending(state: State, number: int) -> Order | None:
        standing, ending = state.standing, state.standing.ending
        wanted = convert_settings(asdict(standing.deadlines) | changes, Deadlines)
        if rounds or (ending and ending.failed and not stop):
            if ending and (rounds or standing.rounds) > standing.committed:
                click.echo("The run has ended, and goes on once its agents start again.")
            return Amend(number, rounds or standing.rounds, wanted)
        if ending and not changes:
            raise InputError(f"the run has ended ({ending.words}). To let it go on, add --rounds N")
        return Retime(number, wanted) if changes else None

    def stopping(state: State, number: int) -> Order | None:
        if ending := state.standing.ending:
            click.echo(f"The run has ended ({ending.words}), and it stays ended.")
            return None
        return Stop(number)

    authority_in(operator := operator_folder(folder))
    if changes or not stop:
        click.echo(give_order(operator.root, amending))
    if stop:
        click.echo(give_order(operator.root, stopping))
