"""`dppfl prune`."""

import json
from pathlib import Path

import click


@click.command("prune", short_help="Audit a run, then delete its old rounds' vectors.")
@click.argument("run")
@click.option(
    "--keep",
    type=click.IntRange(0, 10**6),
    default=1,
    metavar="N",
    help="How many of the last committed rounds stay whole.  [default: 1]",
)
@click.option("--keep-models", is_flag=True, help="Keep every round's model.")
@click.option("--dry-run", is_flag=True, help="Say what would go, and delete nothing.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
def command(run: str, keep: int, keep_models: bool, dry_run: bool, as_json: bool) -> None:
    """Audit a run, then delete its old rounds' vectors for good. Events and the ledger stay.

    Those rounds can never be recomputed again: `dppfl export` first keeps a whole copy.
    RUN is a run's folder or an agent's folder, and may still be going.
    """
    from dppfl.audit.pruning import plan_pruning
    from dppfl.cli.runs._open_run import open_audit
    from dppfl.report.words import megabytes
    from dppfl.schemas.errors import InputError

    if Path(run).is_file():
        raise InputError(f"{run} is a file; prune a run's folder, and then export it again")
    with open_audit(run) as audit:
        plan = plan_pruning(audit, keep, keep_models=keep_models)
        files, size = len(plan.files), plan.size
        if not dry_run:
            plan.carry_out()
    if as_json:
        through = plan.through_round if files else None
        told = {"through_round": through, "files": files, "bytes": size, "deleted": not dry_run}
        click.echo(json.dumps(told))
    elif files:
        click.echo(
            f"The audit found nothing wrong. {'Would delete' if dry_run else 'Deleted'} {files:,}"
            f" vectors ({megabytes(size)}) of the rounds up to {plan.through_round}."
        )
    else:
        click.echo("The audit found nothing wrong. There is nothing old enough to prune.")
