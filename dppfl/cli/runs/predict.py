"""`dppfl predict`: apply a model that was trained on a table to new rows."""

import io
import re
import sys
from pathlib import Path
from typing import Any

import click

from dppfl.schemas.errors import InputError, RunError

_READING = (
    "encoding|separator|decimal|missing|header_row|subheader_rows|footer_rows|repeated_header"
    "|multiline_cells"
)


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
@click.option(
    "--header-row",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="The row with the columns' names, from 1.",
)
@click.option(
    "--subheader-rows",
    type=click.IntRange(0, 10**6),
    metavar="N",
    help="Units and the like to leave out under the header.",
)
@click.option(
    "--footer-rows",
    type=click.IntRange(0, 10**6),
    metavar="N",
    help="Totals and notes to leave out at the end.",
)
@click.option(
    "--repeated-header",
    type=click.Choice(["skip", "keep"]),
    help="For a row that is the same as the header, if it could be data.",
)
@click.option(
    "--multiline-cells", is_flag=True, help="Quoted lines that look like rows are one cell."
)
def command(run: Path, file: Path, out: Path | None, **reading: Any) -> None:
    """Apply a table's trained model to the rows of a CSV file.

    RUN is a run's or an agent's folder, or a model.safetensors. The output is FILE's rows with a
    column `prediction`, and for classes the probability of each.
    """
    from dppfl.learning.table.predict import predict_file, write_csv
    from dppfl.schemas.settings.table import TableSettings

    separator = reading["separator"]
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise InputError("--separator takes one character, and no quote or line end.")
    if out is not None and out.exists():
        raise InputError(f"{out} exists already, and is left as it is. Name a new file.")
    try:
        predictions = predict_file(run, file, TableSettings(**reading))
    except InputError as error:
        raise InputError(_with_options(str(error))) from None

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
    for line in predictions.table.losses():
        click.echo(line, err=True)
    for doubt in predictions.doubts:
        click.echo(f"Warning: {file}: {_with_options(doubt)}", err=True)
    if predictions.score:
        click.echo(_with_options(predictions.score), err=True)


def _with_options(message: str) -> str:
    """The reader's messages name settings, which are options here."""
    message = message.replace(
        "Set table.day_first to true or false", "Give --day-first or --month-first"
    )
    setting = rf"(?<= )table\.({_READING})\b(?: = true| =)?"
    return re.sub(setting, lambda match: "--" + match[1].replace("_", "-"), message)
