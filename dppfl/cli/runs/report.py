"""`dppfl report`."""

from dataclasses import replace
from pathlib import Path

import click

from dppfl.schemas.errors import InputError, RunError

# How each format begins. Only a file that begins so is an earlier report, and may be replaced.
_OPENINGS = {
    ".html": b"<!doctype html>\n<!-- dppfl report -->",
    ".csv": b"round,outcome,skip_reason,began,",
    ".json": b'{"format":"dppfl report",',
}


@click.command("report", short_help="Write a run's HTML page, and its table of rounds.")
@click.argument("run")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="A folder for all three files, or one file that ends in .html, .csv or .json.",
)
@click.option("--csv", "print_csv", is_flag=True, help="Print the table of rounds as CSV.")
@click.option("--json", "print_json", is_flag=True, help="Print the table as one JSON object.")
@click.option(
    "--recompute/--no-recompute",
    default=True,
    help="Whether the audit reads the vectors, as it does by default. Without them it cannot pass.",
)
@click.option("--federation", metavar="HEX", help="As for `dppfl audit`.")
@click.option("--checkpoint", metavar="FILE", help="As for `dppfl audit`.")
def command(
    run: str,
    out: Path | None,
    print_csv: bool,
    print_json: bool,
    recompute: bool,
    federation: str | None,
    checkpoint: str | None,
) -> None:
    """Audit a run, finished or still going, and write report.html, report.csv and report.json.

    RUN is a run's folder, an agent's folder or an archive from `dppfl export`. The files go into
    RUN, or into a folder beside an archive. With --csv or --json, only --out writes any.
    The exit status is 1 if the audit fails; the report is still written, and says why.
    """
    from dppfl.audit.verdict import printable
    from dppfl.cli.runs._open_run import open_audit, read_trust
    from dppfl.report.page import as_page
    from dppfl.report.rounds import RunHistory
    from dppfl.report.table import as_csv, as_json
    from dppfl.report.verdict_text import opening_lines

    if print_csv and print_json:
        raise InputError("give --csv or --json, not both")
    source, history = Path(run), RunHistory()
    with open_audit(run) as audit:
        if out is None and not (print_csv or print_json):
            out = source
            if source.is_file():
                out = source.with_name(f"{source.name.replace('.', '-')}-report")
        targets = _targets(out) if out else []
        trust = read_trust(source, federation, checkpoint)
        verdict = replace(audit, trust=trust, on_round=history.add, recompute=recompute).run()

    formats = {
        ".html": lambda: as_page(printable(source.resolve().name), history, verdict),
        ".csv": lambda: as_csv(history, verdict),
        ".json": lambda: as_json(history, verdict),
    }
    click.echo("\n".join(map(printable, opening_lines(verdict))), err=True)
    for path in targets:
        _write(path, formats[path.suffix.lower()]())
        click.echo(f"Wrote {printable(str(path))}", err=True)
    if print_csv or print_json:
        click.echo(formats[".csv" if print_csv else ".json"]().encode(), nl=False)
    click.get_current_context().exit(1 if verdict.failure else 0)


def _targets(out: Path) -> list[Path]:
    """Refuses before the audit, which may be long, what would destroy a file of the user's."""
    if out.suffix.lower() in _OPENINGS and not out.is_dir():
        paths = [out]
    elif out.is_dir() or not (out.suffix or out.exists()):
        paths = [out / f"report{suffix}" for suffix in _OPENINGS]
    else:
        raise InputError(f"--out: {out} is no folder, and does not end in .html, .csv or .json")
    for path in filter(Path.exists, paths):
        opening = _OPENINGS[path.suffix.lower()]
        with path.open("rb") as file:
            if file.read(len(opening)) not in (opening, b""):
                raise InputError(f"{path} exists and is not a report; name another with --out")
    return paths


def _write(path: Path, text: str) -> None:
    from dppfl.storage.files import write_atomically

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}; name another with --out") from None
