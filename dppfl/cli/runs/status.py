"""`dppfl status`."""

import json
from pathlib import Path

import click

from dppfl.schemas import formats


@click.command("status", short_help="Say where a run stands, and who is awaited.")
@click.argument("run")
@click.option("--json", "as_json", is_flag=True, help="Print the status as one JSON object.")
def command(run: str, as_json: bool) -> None:
    """Say where a run stands, and who is awaited. It checks far less than `dppfl audit`.

    If the run waits for silent clients, or a client has stopped it, this names the remedy.

    RUN is a run's folder, an agent's folder or an archive from `dppfl export`.
    """
    from dppfl.cli.runs._open_run import open_run
    from dppfl.report.status import read_status
    from dppfl.runtime.log_copy import up_to_date
    from dppfl.schemas.wire.topics import Topic

    with open_run(run, [Topic.LEDGER]) as folder:
        status = read_status(folder)
        if status and (phase := status.awaited_phase):
            # A broker's other topics carry vectors, so only the one that matters is fetched.
            up_to_date(Path(run), [phase.topic])
            status.find_awaited(folder, phase)
    if as_json:
        unbegun = {"format": formats.STATUS, "ending": None, "stage": None, "rounds_committed": 0}
        click.echo(json.dumps(status.json() if status else unbegun))
    elif status:
        click.echo("\n".join(status.lines()))
    else:
        click.echo("The run has not begun: its committer has put nothing on the ledger.")
