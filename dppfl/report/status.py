"""Where a run stands, from its ledger and the open round's events. It proves nothing."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dppfl.audit.log_files import read_log
from dppfl.audit.replay.event_index import LogRecord
from dppfl.audit.replay.ledger_walk import LedgerWalk, Step
from dppfl.audit.replay.rounds import standing_words
from dppfl.audit.verdict import FailedAuditError, RoundSet, Verdict, printable
from dppfl.protocol.contract.state import RoundRecord, State
from dppfl.protocol.contract.statements import Verifier
from dppfl.report.summary import RoundSummary, RunSummary
from dppfl.report.verdict_text import without_epsilon
from dppfl.report.words import Measure, some_of
from dppfl.schemas import formats
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import events
from dppfl.schemas.wire.envelope import Event, parse
from dppfl.schemas.wire.phases import STAGES, Phase, phases_of
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.run_folder import RunFolder

MOST_NAMES_SHOWN = 12


class _OuterSignatureOnly(Verifier):
    """Takes the committer's signature on an entry for the many signatures inside it."""

    def authenticate(self, state: State, event: Event[Any], *, remember: bool = True) -> None:
        return


@dataclass
class Status:
    state: State
    last_event_ms: int = 0
    last_committed: RoundRecord | None = None
    result: RoundRecord | None = None  # Of the round whose model the run gives, if it ends now.
    skipped: RoundSet = field(default_factory=RoundSet)
    abandoned: RoundSet = field(default_factory=RoundSet)
    awaited: list[str] | None = None

    def follow(self, step: Step) -> None:
        self.state, self.last_event_ms = step.chain.state, step.entry.sent_ms
        if (record := self.state.record) is None:
            return
        if record.outcome == "committed":
            self.last_committed = record
        else:
            (self.skipped if record.outcome == "skipped" else self.abandoned).add(record.number)
        if record.number == self.state.standing.result.round:
            self.result = record

    @property
    def awaited_phase(self) -> Phase | None:
        """The first of the open round's stage."""
        phases = phases_of(self.state.round.stage)
        return phases[0] if phases and not self.state.standing.ending else None

    def find_awaited(self, folder: RunFolder, phase: Phase) -> None:
        """Who has not yet sent what the phase needs of them."""
        state, verifier = self.state, Verifier()
        heard = set()
        for _, raw in read_log(folder, Verdict(), [phase.topic]):
            try:
                event = parse(raw)
                is_current = (event.round, event.wave) == (state.round.number, state.round.wave)
                if is_current and isinstance(event.payload, (phase.answer, events.Decline)):
                    verifier.authenticate(state, event, remember=False)
                    heard.add(event.sender)
                    self.last_event_ms = max(self.last_event_ms, event.sent_ms)
            except RefusedError:
                continue
        due = {
            Topic.OPEN: state.charter.members,
            Topic.READY: state.clients,
            Topic.UPLOAD: tuple(state.group_of),
            Topic.RECOVER: state.round.members,
        }
        self.awaited = [name for name in due[phase.topic] if name not in heard]

    def json(self) -> dict[str, Any]:
        state, standing, last = self.state, self.state.standing, self.last_committed
        summary = RunSummary.of(state, [RoundSummary.of(self.result, state)] if self.result else [])
        is_going, result = summary.ending is None, summary.result
        return {
            "format": formats.STATUS,
            "federation": summary.federation,
            "ending": summary.ending,
            "round": state.round.number if is_going else None,
            "stage": state.round.stage if is_going else None,
            "wave": state.round.wave if is_going else None,
            "halt": state.round.halt,
            "awaited": self.awaited,
            "rounds": standing.rounds,
            "rounds_committed": summary.rounds_committed,
            "rounds_skipped": self.skipped.numbers(),
            "abandoned_seals": self.abandoned.numbers(),
            "clients": len(state.clients),
            "counted": last.counted if last else (),
            "score_name": summary.measure.name,
            "accuracy": result and result.headline_score,
            "validation_accuracy": result and result.validation_score,
            "test_accuracy": result and result.test_score,
            "model_round": summary.model_round,
            "model_digest": standing.result.digest.hex(),
            "privacy_spent": standing.privacy_spent,
            "last_event_ms": self.last_event_ms,
        }

    def lines(self) -> Iterator[str]:
        state, standing, last = self.state, self.state.standing, self.last_committed
        others = [f"; {self.skipped} skipped"] * bool(self.skipped)
        others += [f"; {self.abandoned} abandoned"] * bool(self.abandoned)
        yield f"Run         {standing_words(state)}"
        if state.round.halt:
            yield "            Only the operator can go on from here: see `dppfl abandon --help`."
        if self.awaited is not None:
            awaited = some_of(self.awaited, MOST_NAMES_SHOWN)
            yield f"Awaited     {awaited or STAGES[state.round.stage].last_awaited}"
        yield f"Rounds      {standing.committed} of {standing.rounds} committed{''.join(others)}"
        if last:
            yield f"Last model  {self._describe(last)}"
        if self.result and self.result is not last:
            yield f"Best model  {self._describe(self.result)}"
        if record := state.record:
            why = f" ({record.skip_reason.words})" if record.skip_reason else ""
            if record is not last:
                yield f"Last round  {record.number}: {record.outcome}{why}"
            if left_out := [f"{name} ({reason.words})" for name, reason in record.dropped.items()]:
                yield f"Left out    {some_of(left_out, MOST_NAMES_SHOWN)}"
        if standing.privacy_spent:
            epsilon, delta = map(max, zip(*standing.privacy_spent.values(), strict=True))
            others_spent = f"; {without}" if (without := without_epsilon(state)) else ""
            yield f"Privacy     at most ε = {epsilon:.3g} spent, at δ = {delta:g}{others_spent}"
        yield f"Last event  {_ago(time.time() - self.last_event_ms / 1e3)}"
        yield f"Federation  {state.charter.federation.hex()}"

    def _describe(self, record: RoundRecord) -> str:
        summary = RoundSummary.of(record, self.state)
        counted = f"round {summary.round}: {summary.turnout} clients counted"
        return printable(", ".join([counted, *summary.scores(Measure.of(self.state.charter))]))


def _ago(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit} ago"
    return f"{max(0.0, seconds):.0f} s ago"


def read_status(folder: RunFolder) -> Status | None:
    """None while the ledger has no entry."""
    verdict, status = Verdict(), None
    records = enumerate(read_log(folder, verdict, [Topic.LEDGER]), 1)
    try:
        walk = LedgerWalk(verdict.events, _OuterSignatureOnly())
        for step in walk.steps(LogRecord(topic, number, raw) for number, (topic, raw) in records):
            status = status or Status(step.chain.state)
            status.follow(step)
    except FailedAuditError as error:
        verdict.fail(error.finding)
    if verdict.failure:
        raise RunError(f"the ledger does not hold: {printable(str(verdict.failure))}")
    return status
