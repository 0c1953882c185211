"""`dppfl export`."""

import json
from pathlib import Path

import click


@click.command("export", short_help="Pack a run into one archive that can be audited as it is.")
@click.argument("run")
@click.option("--out", metavar="FILE", help="The archive.  [default: RUN's name with .dppfl.tar]")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def command(run: str, out: str | None, as_json: bool) -> None:
    """Pack a run's log, ledger and model into one archive. It holds no secret.

    RUN is a run's folder or an agent's folder, and may still be going.
    """
    from dppfl.audit.archive import write_archive
    from dppfl.cli.runs._open_run import new_file, open_run
    from dppfl.report.words import megabytes

    with open_run(run) as folder:
        target = new_file(out or f"{Path(run).resolve().name}.dppfl.tar")
        files = write_archive(folder, target)
    size = target.stat().st_size
    if as_json:
        click.echo(json.dumps({"archive": str(target), "files": files, "bytes": size}))
    else:
        click.echo(f"Wrote {target}: {files:,} files, {megabytes(size)}.")
