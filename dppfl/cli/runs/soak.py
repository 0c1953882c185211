"""`dppfl soak`."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from dppfl.schemas.settings.scenario import Scenario
    from dppfl.soak.report import Report

DRAWN_SEEDS = 100
SHOWN = 5  # Of the failures, and of the stalls.


@click.command("soak", short_help="Test the protocol, or your set-up, under delays and faults.")
@click.argument("file", metavar="[SCENARIO]", required=False, type=click.Path(dir_okay=False))
@click.option(
    "--seeds",
    type=click.IntRange(1, 10**9),
    metavar="N",
    help=f"Runs to simulate.  [default: {DRAWN_SEEDS}, or 1 of a scenario]",
)
@click.option("--first-seed", type=click.IntRange(0, 2**62), metavar="K", help="[default: 0]")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="A scenario's key.")
@click.option("--timeline", is_flag=True, help="Print all that happens, to standard error.")
@click.option("--jobs", type=click.IntRange(1, 256), metavar="N", help="[default: one a core]")
@click.option("--bus", metavar="URL", help="Soak real processes on this broker instead.")
@click.option(
    "--broker-command",
    metavar="COMMAND",
    help="Runs the --bus broker, so that the soak can kill it too.",
)
@click.option(
    "--duration",
    type=click.FloatRange(1, 30 * 86400),
    metavar="SECONDS",
    help="How long faults last with --bus.  [default: 60]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def command(
    file: str | None,
    seeds: int | None,
    first_seed: int | None,
    assignments: tuple[str, ...],
    timeline: bool,
    jobs: int | None,
    bus: str | None,
    broker_command: str | None,
    duration: float | None,
    as_json: bool,
) -> None:
    """Run the real agents under delays and faults, and check the protocol's invariants.

    Each seed draws a world of its own. SCENARIO, a TOML file, fixes the federation, its deadlines
    and its faults instead. Exits 1 if an invariant breaks.
    """
    from rich.console import Console

    if timeline and jobs not in (None, 1):
        raise click.UsageError("--timeline runs one seed at a time, so it takes no --jobs")
    scenario = None
    if file is not None or assignments:
        scenario = _read_scenario(file, assignments, first_seed, simulated=bus is None)
    if first_seed is None:
        first_seed = scenario.rules.seed if scenario else 0

    if bus is None:
        if duration or broker_command:
            raise click.UsageError("--duration and --broker-command need --bus")
        count = seeds or (1 if scenario else DRAWN_SEEDS)
        report = _simulate(scenario, range(first_seed, first_seed + count), jobs, timeline)
    elif seeds or jobs or timeline:
        raise click.UsageError("--seeds, --jobs and --timeline are for the simulator, not --bus")
    else:
        from dppfl.soak.processes.run import soak_processes

        report = soak_processes(
            scenario,
            bus=bus,
            duration=duration or 60.0,
            seed=first_seed,
            broker_command=broker_command,
        )

    if as_json:
        click.echo(json.dumps(report.as_json()))
    else:
        Console().print(report.as_table())
        _print_verdict(report, None if bus else _command_up_to_seed(file, assignments))
    if report.failures:
        raise SystemExit(1)


def _read_scenario(
    file: str | None, assignments: tuple[str, ...], first_seed: int | None, *, simulated: bool
) -> "Scenario":
    from dppfl.schemas.settings.reading import agreed, merged, parse_assignments, read_toml
    from dppfl.schemas.settings.scenario import OF_A_RUN_ONLY, parse_scenario
    from dppfl.schemas.settings.unused import in_a_soak, refuse_unused

    written = {} if file is None else read_toml(Path(file))
    given = agreed(
        parse_assignments(assignments), {} if first_seed is None else {"seed": first_seed}
    )
    scenario = parse_scenario(merged(written, given) if written or assignments else {})
    # Real processes run for --duration, whatever becomes of their rounds.
    idle = OF_A_RUN_ONLY | (set() if simulated else {"rounds", "max_skips"})
    refuse_unused(given, [(" ".join(idle), "this soak does not use it. Remove it")])
    refuse_unused(merged(written, given), in_a_soak(scenario, simulated=simulated))
    if passed_over := sorted(written.keys() & idle - {"fabric"}):
        click.echo(f"This soak does not use the file's {', '.join(passed_over)}.", err=True)
    return scenario


def _simulate(
    scenario: "Scenario | None", seeds: range, jobs: int | None, timeline: bool
) -> "Report":
    from rich.console import Console
    from rich.progress import track

    from dppfl.soak.batch import simulate_many
    from dppfl.soak.report import Report

    total, console = Report(), Console(stderr=True)
    show = (lambda line: click.echo(line, err=True)) if timeline else None
    for report in track(
        simulate_many(scenario, seeds, jobs=jobs, show=show),
        "Simulating",
        total=len(seeds),
        console=console,
        transient=True,
        disable=timeline or not console.is_terminal,
    ):
        total.add(report)
        for failure in report.failures:
            click.echo(f"Seed {failure.seed} fails: {failure.invariant}", err=True)
    return total


def _command_up_to_seed(file: str | None, assignments: tuple[str, ...]) -> str:
    others = [each for each in assignments if each.partition("=")[0].strip().lower() != "seed"]
    words = ["dppfl", "soak", *([file] if file else []), *(f"--set={each}" for each in others)]
    return shlex.join(words) + (
        " --set=seed=" if len(others) < len(assignments) else " --first-seed "
    )


def _print_verdict(report: "Report", invocation: str | None) -> None:
    for stall in report.stalls[:SHOWN]:
        click.echo(f"Stalled: {stall}")
    for failure in report.failures[:SHOWN]:
        click.echo("\n".join(("", *failure.timeline)))
        click.echo(f"Seed {failure.seed} breaks '{failure.invariant}': {failure.detail}")
        if invocation:
            click.echo(f"Again: {invocation}{failure.seed} --seeds 1 --timeline")
    passed = report.seeds - len({failure.seed for failure in report.failures})
    click.echo(
        f"{'FAIL' if report.failures else 'PASS'}: {passed:,} of {report.seeds:,} seeds held"
    )
