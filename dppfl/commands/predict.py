"""`dppfl predict`: apply a model that was trained on a table to new rows."""

import io
import re
import sys
from pathlib import Path
from typing import Literal

import click

from dppfl.schemas.errors import InputError, RunError

_AS_OPTIONS = {
    "table.encoding": "--encoding",
    "table.decimal": "--decimal",
    "table.missing": "--missing",
    "Set table.day_first to true or false": "Give --day-first or --month-first",
}


@click.command("predict")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("file", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A new file to write, in place of standard output.",
)
@click.option("--encoding", default="utf-8", show_default=True, help="FILE's text encoding.")
@click.option("--separator", metavar="CHARACTER", help="If it is not one of , ; | or a tab.")
@click.option("--decimal", type=click.Choice([".", ","]), help="If FILE leaves it open.")
@click.option("--day-first/--month-first", default=None, help="If FILE's dates leave it open.")
@click.option("--missing", multiple=True, metavar="TEXT", help="One more way to say missing.")
def command(
    run: Path,
    file: Path,
    out: Path | None,
    encoding: str,
    separator: str | None,
    decimal: Literal[".", ","] | None,
    day_first: bool | None,
    missing: tuple[str, ...],
) -> None:
    """Apply a table's trained model to the rows of a CSV file.

    RUN is a run's or an agent's folder, or a model.safetensors. The output is FILE's rows with a
    column `prediction`, and for classes the probability of each.
    """
    from dppfl.learning.table_predict import predict_file, write_csv
    from dppfl.schemas.table_settings import TableSettings

    if separator is not None and len(separator) != 1:
        raise InputError("--separator takes one character.")
    if out is not None and out.exists():
        raise InputError(f"{out} exists already, and is left as it is. Name a new file.")
    settings = TableSettings(
        encoding=encoding,
        separator=separator,
        decimal=decimal,
        day_first=day_first,
        missing=missing,
    )
    try:
        predictions = predict_file(run, file, settings)
    except InputError as error:
        message = re.sub("|".join(_AS_OPTIONS), lambda m: _AS_OPTIONS.get(m[0], m[0]), str(error))
        raise InputError(message) from None

    if out is None:
        stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", newline="")
        write_csv(predictions, stdout)
        stdout.detach()  # Flushes, and leaves standard output open.
    else:
        try:
            output = out.open("x", encoding="utf-8", newline="")
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}.") from None
        try:
            with output:
                write_csv(predictions, output)
        except OSError as error:
            out.unlink()
            raise RunError(f"Cannot write {out}: {error.strerror}.") from None
    for doubt in predictions.doubts:
        click.echo(f"Warning: {file}: {doubt}", err=True)
    if predictions.score:
        click.echo(predictions.score, err=True)
