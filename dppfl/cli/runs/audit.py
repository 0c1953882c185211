"""`dppfl audit`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dppfl.schemas.errors import InputError

if TYPE_CHECKING:
    from dppfl.audit.audited_round import AuditedRound
    from dppfl.audit.verdict import Verdict
    from dppfl.storage.run_folder import RunFolder


@click.command("audit", short_help="Replay a run's log and recompute every model.")
@click.argument("run")
@click.option("--federation", metavar="HEX", help="The fingerprint of the federation you trust.")
@click.option("--checkpoint", metavar="FILE", help="An earlier checkpoint that the log must reach.")
@click.option("--save-checkpoint", metavar="FILE", help="Keep a checkpoint for later audits.")
@click.option("--round", "number", type=click.IntRange(0), metavar="N", help="Show its timeline.")
@click.option("--client", metavar="NAME", help="Say in which rounds this client was counted.")
@click.option("--write-model", metavar="FILE", help="Save the model after --round, or the result.")
@click.option("--fabric", metavar="FILE", help="A TOML file whose [fabric] table names your peer.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as one JSON object.")
def command(
    run: str,
    federation: str | None,
    checkpoint: str | None,
    save_checkpoint: str | None,
    number: int | None,
    client: str | None,
    write_model: str | None,
    fabric: str | None,
    as_json: bool,
) -> None:
    """Replay a run's log and recompute every model, with no secret and no training data.

    RUN is a run's folder, an agent's folder or an archive from `dppfl export`.
    The exit status is 0 for pass, 1 for fail, 2 for bad input and 3 for incomplete.
    """
    from dppfl.audit.verdict import printable
    from dppfl.cli.runs._open_run import new_file, open_audit, read_trust
    from dppfl.report import verdict_text
    from dppfl.schemas.settings.fabric_file import read_fabric_settings

    trust = read_trust(Path(run), federation, checkpoint)
    peer = read_fabric_settings(Path(fabric)) if fabric else None
    model_path = new_file(write_model) if write_model else None
    checkpoint_path = None
    if save_checkpoint:  # It may take the place of the one that this audit checks.
        checkpoint_path = (Path if save_checkpoint == checkpoint else new_file)(save_checkpoint)
    if client is not None and client.isdecimal():
        client = f"client-{client}"
    history = verdict_text.ClientHistory(client or "")
    chosen: AuditedRound | None = None
    result: AuditedRound | None = None  # Of the round whose model the run gives.

    def note(audited: "AuditedRound") -> None:
        nonlocal chosen, result
        history.note(audited)
        if audited.number == number:
            chosen = audited
        if audited.number == audited.state.standing.result.round:
            result = audited

    with open_audit(run) as audit:
        verdict = replace(audit, trust=trust, on_round=note, fabric=peer).run()
        if not verdict.failure:
            _require_known(verdict, client, number if chosen is None else None)
        if checkpoint_path:
            _save_checkpoint(verdict, checkpoint_path)
        if model_path:
            _write_model(audit.folder, verdict, chosen or result, model_path)

    if as_json:
        told = verdict_text.verdict_json(verdict)
        if chosen:
            told["round"] = verdict_text.round_json(chosen)
        elif number is not None:
            told["round"] = {"number": number, "outcome": "unchecked"}
        told |= {"client": history.json()} if client else {}
        click.echo(json.dumps(told))
    else:
        lines = list(verdict_text.verdict_lines(verdict))
        if chosen:
            lines += ["", *verdict_text.round_lines(chosen)]
        elif number is not None:
            lines += ["", f"Round {number}: not checked, since the audit did not reach its end"]
        lines += ["", *history.lines(verdict)] if client else []
        click.echo("\n".join(map(printable, lines)))
    click.get_current_context().exit(verdict.outcome.exit_code)


def _require_known(verdict: "Verdict", client: str | None, absent_round: int | None) -> None:
    from dppfl.report.summary import all_clients

    if verdict.chain is None:
        return
    state = verdict.chain.state
    clients = all_clients(state)
    if client is not None and client not in clients:
        raise InputError(
            f"--client: {client!r} is not enrolled in this log; one who is: {clients[0]}"
        )
    if absent_round is not None:
        last = state.round.number - bool(state.standing.ending)
        raise InputError(f"--round: the log's last round is {last}")


def _write_model(
    folder: "RunFolder", verdict: "Verdict", audited: "AuditedRound | None", path: Path
) -> None:
    from dppfl.audit.model_files import write_round_model

    if verdict.failure or audited is None:
        why = "the audit fails" if verdict.failure else "the ledger has no entry"
        click.echo(f"No model was written, since {why}.", err=True)
        return
    if audited.number and audited.record is None:
        raise InputError(f"--write-model: round {audited.number} has not closed")
    whole = write_round_model(folder, audited.state, path)
    lacking = "" if whole else ", without its frozen tensors, which the folder lacks"
    made_in = audited.state.standing.model.round
    click.echo(f"Wrote the model of round {made_in} to {path}{lacking}.", err=True)
    if made_in and made_in not in verdict.recomputed.numbers():
        click.echo("It is the one that the ledger names, but it was not recomputed.", err=True)


def _save_checkpoint(verdict: "Verdict", path: Path) -> None:
    """A later audit takes a checkpoint as proof that everything before it was seen whole."""
    from dppfl.storage.files import write_atomically

    if verdict.checkpoint and verdict.is_whole_so_far:
        write_atomically(path, verdict.checkpoint)
        click.echo(f"Wrote a checkpoint to {path}.", err=True)
    else:
        why = "the audit fails" if verdict.failure else "the log lacks something"
        click.echo(f"No checkpoint was written, since {why}.", err=True)
