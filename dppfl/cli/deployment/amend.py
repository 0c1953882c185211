"""`dppfl amend`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import operator_argument


@click.command("amend", short_help="Change a deployed run's rounds, deadlines or safeguards.")
@operator_argument
@click.option("--rounds", type=click.IntRange(1, 1_000_000), metavar="N", help="Rounds in all.")
@click.option("--stop", is_flag=True, help="End the run with the round that is under way.")
@click.option(
    "--deadline", "deadlines", multiple=True, metavar="NAME=SECONDS", help="Such as silence=30."
)
@click.option(
    "--outlier-ratio", metavar="X", help="An update over X medians long sits out. inf: none does."
)
@click.option("--proofs", is_flag=True, help="Turn proofs of length on for the rest of the run.")
def command(
    folder: Path,
    rounds: int | None,
    stop: bool,
    deadlines: tuple[str, ...],
    outlier_ratio: str | None,
    proofs: bool,
) -> None:
    """Set the rounds, deadlines or safeguards anew, on the ledger.

    A run that has failed goes on after any amendment but --stop, even an empty one. A run that has
    ended well goes on only with --rounds. Either does so once its agents start again.
    """
    from msgspec.structs import asdict

    from dppfl.identity.agent_folder import authority_in, operator_folder
    from dppfl.protocol.contract.state import State
    from dppfl.runtime.order_words import can_go_on
    from dppfl.runtime.orders import give_order, safeguard_for
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.settings.reading import convert_settings, parse_assignments
    from dppfl.schemas.wire.decisions import Amend, Order, Retime, Stop
    from dppfl.schemas.wire.rules import Deadlines, Rules

    if stop and rounds:
        raise click.UsageError("--stop and --rounds exclude each other")
    changes = parse_assignments(deadlines, "--deadline")
    convert_settings(changes, Deadlines)  # Before any order is given.
    ratio = convert_settings({"outlier_ratio": outlier_ratio}, Rules).outlier_ratio
    safeguards, has_failed = bool(ratio or proofs), False

    def safeguarding(state: State, number: int) -> Order | None:
        nonlocal has_failed
        has_failed = bool(state.standing.ending and state.standing.ending.failed)
        if (order := safeguard_for(state, number, ratio, proofs=proofs)) is None:
            click.echo("The ledger has these safeguards already.")
        return order

    def amending(state: State, number: int) -> Order | None:
        standing, ending = state.standing, state.standing.ending
        wanted = convert_settings(asdict(standing.deadlines) | changes, Deadlines)
        if rounds or (ending and ending.failed and not stop):
            if ending and (rounds or standing.rounds) > standing.committed:
                if not can_go_on(state):
                    raise InputError(
                        "the clients that are left cannot make a lawful seal:"
                        " add more with `dppfl enrol` first"
                    )
                click.echo("The run has ended, and goes on once its agents start again.")
            return Amend(number, rounds or standing.rounds, wanted)
        if ending and not changes:
            raise InputError(f"the run has ended ({ending.words}). To let it go on, add --rounds N")
        return Retime(number, wanted) if changes else None

    def stopping(state: State, number: int) -> Order | None:
        if ending := state.standing.ending:
            click.echo(f"The run has ended ({ending.words}), and it stays ended.")
            return None
        if not state.standing.committed:
            click.echo("No round is committed yet, so the run ends with its first.")
        return Stop(number)

    authority_in(operator := operator_folder(folder))
    if safeguards:  # First, so that no round of a reopened run goes without them.
        click.echo(give_order(operator.root, safeguarding))
    if changes or rounds or (not stop and (has_failed or not safeguards)):
        click.echo(give_order(operator.root, amending))
    if stop:
        click.echo(give_order(operator.root, stopping))
