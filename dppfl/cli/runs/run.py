"""`dppfl run`."""

import json
from pathlib import Path
from typing import Any

import click


@click.command("run", short_help="Train with a whole federation in this process.")
@click.argument("config", required=False, type=click.Path(dir_okay=False))
@click.option("--out", metavar="DIR", help="The run's folder. An unfinished run in it resumes.")
@click.option("--clients", type=int, metavar="N", help="Clients to enrol.  [default: 20]")
@click.option("--rounds", type=int, metavar="N", help="Rounds to commit.  [default: 10]")
@click.option("--seed", type=int, metavar="N", help="Fixes data, training and dropouts; no key.")
@click.option("--dropout", type=float, metavar="P", help="A client's chance to vanish in a round.")
@click.option("--member-dropout", type=float, metavar="P", help="The same for committee members.")
@click.option("--data", metavar="DIR", help="MNIST's IDX files.  [default: a bundled sample]")
@click.option("--download", is_flag=True, default=None, help="Fetch MNIST into the --data folder.")
@click.option("--task", metavar="FILE.py:NAME", help="Your own task.")
@click.option("--csv", metavar="FILE", help="A table to split among the clients.")
@click.option("--label", metavar="COLUMN", help="The table's column to predict.")
@click.option("--initial-model", metavar="FILE", help="A safetensors file to start from.")
@click.option(
    "--extend", is_flag=True, default=None, help="Take the run in --out to more --rounds."
)
@click.option("--private", metavar="DIR", help="The folder for keys.  [default: OUT.private]")
@click.option("--bus", metavar="URL", help="A broker, such as kafka://HOST:PORT.")
@click.option("--fabric", metavar="FILE", help="A TOML file whose [fabric] table names a peer.")
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any other setting.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def command(
    config: str | None,
    fabric: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Train with a whole federation in this process.

    CONFIG is a TOML file of settings, which the options override. With no task, MNIST is trained.
    """
    import contextlib
    import dataclasses
    import sys

    from dppfl.api import run
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.scores import score_words
    from dppfl.schemas.settings.fabric_file import read_fabric_table
    from dppfl.schemas.settings.reading import from_options, merged

    peer = read_fabric_table(Path(fabric), Path(config) if config else None) if fabric else {}
    settings = merged(peer, from_options(assignments, options))
    for reserved in {"config", "progress"} & settings.keys():
        raise InputError(f"unknown setting `{reserved}`")
    with contextlib.redirect_stdout(sys.stderr):  # A task may print.
        result = run(config=config, **settings)

    if as_json:
        summary = {key: value for key, value in vars(result).items() if key != "weights"}
        summary["rounds"] = [dataclasses.asdict(each) for each in result.rounds]
        click.echo(json.dumps(summary, default=str))
        return
    early = "" if result.ending == "finished" else f" ({result.ending.replace('_', ' ')})"
    click.echo(f"Rounds committed: {result.rounds_committed}{early}")
    last = max(each.number for each in result.rounds if each.committed)
    best = "" if result.model_round == last else f", from round {result.model_round}, the best"
    if scores := score_words(result.score_name, result.validation_accuracy, result.test_accuracy):
        click.echo(f"Result: {', '.join(scores)}{best}")
    click.echo(f"Model: {result.model}")
