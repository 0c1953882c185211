"""What the auditor knows from elsewhere than the log."""

from dataclasses import dataclass

from dppfl.audit.replay.ledger_walk import Step
from dppfl.audit.verdict import FailedAuditError, Finding
from dppfl.protocol.contract.chain import link
from dppfl.protocol.contract.statements import Verifier
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire.envelope import Event, parse
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require


@dataclass(frozen=True)
class Trust:
    federation: bytes | None = None  # The SHA-256 fingerprint of the CA's certificate.
    checkpoint: Event[Entry] | None = None
    own_copy: bool = False  # The auditor made this copy of the log, and did any pruning of it.

    def __post_init__(self) -> None:
        if self.checkpoint and self.federation not in (None, self.checkpoint.federation):
            raise InputError("the checkpoint is not of the federation that the fingerprint names")

    @property
    def fingerprint(self) -> bytes | None:
        return self.checkpoint.federation if self.checkpoint else self.federation

    @property
    def doubts_pruning(self) -> bool:
        """Anyone can delete vectors and call it pruning, which would hide a wrong model."""
        return self.fingerprint is not None and not self.own_copy

    def covers(self, height: int) -> bool:
        return self.checkpoint is not None and height <= self.checkpoint.payload.height

    def check(self, step: Step) -> None:
        if self.checkpoint is None:
            return
        if step.before is None:
            try:
                Verifier().authenticate(step.chain.state, self.checkpoint)
            except RefusedError as refusal:
                problem = refusal.reason.words
                raise InputError(f"the checkpoint is not the committer's: {problem}") from None
        known = self.checkpoint.payload
        reached = known.height == step.entry.payload.height
        if reached and link(known.previous, known.height, known.decision) != step.chain.head:
            detail = "the committer signed another history up to here in your checkpoint"
            raise FailedAuditError(step.finding("fork", detail))

    def check_end(self, height: int) -> None:
        if self.checkpoint and self.covers(height):
            detail = (
                f"the log has {height} ledger entries, and the committer signed"
                f" {self.checkpoint.payload.height + 1} in your checkpoint"
            )
            raise FailedAuditError(Finding("cut_short", detail, place="the ledger topic"))

    def assumptions(self) -> list[str]:
        lines = []
        if self.fingerprint is None:
            lines.append(
                "The log is of the federation that you mean: its fingerprint came from the log"
                " itself (give --federation)."
            )
        since = "since your checkpoint" if self.checkpoint else "(give --checkpoint)"
        return [*lines, f"The committer has shown nobody another or a longer ledger {since}."]


def read_checkpoint(raw: bytes) -> Event[Entry]:
    try:
        event = parse(raw)
        require(isinstance(event.payload, Entry), Refusal.MALFORMED, "another kind of event")
    except RefusedError as refusal:
        raise InputError(f"the checkpoint is not a signed ledger entry ({refusal})") from None
    return event
