"""Where a run stands, from its ledger and the open round's events. It proves nothing."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from dppfl.audit.log_files import read_log
from dppfl.audit.replay.event_index import LogRecord
from dppfl.audit.replay.ledger_walk import LedgerWalk, Step
from dppfl.audit.replay.rounds import standing_words
from dppfl.audit.verdict import FailedAuditError, RoundSet, Verdict, printable
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import RoundRecord
from dppfl.report import crowds, round_words
from dppfl.report.summary import RoundSummary, RunSummary
from dppfl.report.verdict_text import without_epsilon
from dppfl.report.words import Measure, some_names, some_of
from dppfl.schemas import formats
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import events
from dppfl.schemas.wire.envelope import Event, parse
from dppfl.schemas.wire.phases import STAGES, Phase, Stage, phases_of
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import CHEATED, RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.run_folder import RunFolder

MOST_NAMES_SHOWN = 12
MOST_WAITS_SHOWN = 8


class _OuterSignatureOnly(Verifier):
    """Takes the committer's signature on an entry for the many signatures inside it."""

    def authenticate(self, state: State, event: Event[Any], *, remember: bool = True) -> None:
        return


@dataclass
class Status:
    state: State
    is_trial: bool  # All its agents run in one process, so it takes no deployment's commands.
    last_event_ms: int = 0
    last_committed: RoundRecord | None = None
    result: RoundRecord | None = None  # Of the round whose model the run gives, if it ends now.
    skipped: RoundSet = field(default_factory=RoundSet)
    abandoned: RoundSet = field(default_factory=RoundSet)  # By the operator.
    failed_seals: RoundSet = field(default_factory=RoundSet)
    cheats: dict[str, RoundSet] = field(default_factory=dict)
    awaited: list[str] | None = None

    def follow(self, step: Step) -> None:
        self.state, self.last_event_ms = step.chain.state, step.entry.sent_ms
        record = self.state.record
        if record is None or (step.before and step.before.record is record):
            return
        if record.outcome == "committed":
            self.last_committed = record
        elif record.outcome == "skipped":
            self.skipped.add(record.number)
        else:
            (self.failed_seals if record.failure else self.abandoned).add(record.number)
        for name, reason in record.dropped.items():
            if reason in CHEATED:
                self.cheats.setdefault(name, RoundSet()).add(record.number)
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
        unheard = (name for name in _due(state) if name not in heard)
        self.awaited = [*crowds.silent_clients(state), *unheard]

    def json(self) -> dict[str, Any]:
        state, standing, last = self.state, self.state.standing, self.last_committed
        summary = RunSummary.of(state, [RoundSummary.of(self.result, state)] if self.result else [])
        is_going, result = summary.ending is None, summary.result
        latest = state.record and RoundSummary.of(state.record, state)
        return {
            "format": formats.STATUS,
            "federation": summary.federation,
            "ending": summary.ending,
            "round": state.round.number if is_going else None,
            "stage": state.round.stage if is_going else None,
            "wave": state.round.wave if is_going else None,
            "halt": state.round.halt,
            "awaited": self.awaited,
            "silent": crowds.silent_clients(state),
            "blocking": crowds.blocking_clients(state),
            "advice": " ".join(self._advice()) or None,
            "rounds": standing.rounds,
            "rounds_committed": summary.rounds_committed,
            "rounds_skipped": self.skipped.numbers(),
            "abandoned_seals": self.abandoned.numbers(),
            "failed_seals": self.failed_seals.numbers(),
            "cheats": {name: rounds.numbers() for name, rounds in self.cheats.items()},
            "clients": len(state.clients),
            "crowd": state.partition.crowd,
            "cohorts": state.roster.cohorts,
            "exposed": state.roster.exposed,
            "proofs_on": standing.proofs_on,
            "outlier_ratio": self._outlier_ratio(),
            "left_out": latest.dropped if latest else {},
            "waits": msgspec.to_builtins(latest.waits) if latest else [],
            "long": latest.long if latest else {},
            "shortened": latest.shortened if latest else (),
            "field_bits": latest and latest.field_bits,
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
        others += [f"; the seal of {self.failed_seals} failed"] * bool(self.failed_seals)
        yield f"Run         {standing_words(state)}"
        yield from _under("", self._advice())
        if self.awaited is not None:
            awaited = some_of(self.awaited, MOST_NAMES_SHOWN)
            yield f"Awaited     {awaited or STAGES[state.round.stage].last_awaited}"
        yield f"Rounds      {standing.committed} of {standing.rounds} committed{''.join(others)}"
        if last:
            yield f"Last model  {self._describe(last)}"
        if self.result and self.result is not last:
            yield f"Best model  {self._describe(self.result)}"
        if state.record:
            yield from self._last_round(state.record)
        yield from self._safeguards()
        if standing.privacy_spent:
            epsilon, delta = map(max, zip(*standing.privacy_spent.values(), strict=True))
            others_spent = f"; {without}" if (without := without_epsilon(state)) else ""
            yield f"Privacy     at most ε = {epsilon:.3g} spent, at δ = {delta:g}{others_spent}"
        yield f"Last event  {_ago(time.time() - self.last_event_ms / 1e3)}"
        yield f"Federation  {state.charter.federation.hex()}"

    def _advice(self) -> Iterator[str]:
        state = self.state
        if state.round.halt:
            yield "Only the operator can go on from here: see `dppfl abandon --help`."
        # A trial's clients are silent only for a round, or because its one process is gone.
        if not self.is_trial and (waiting := crowds.why_it_waits(state)):
            yield waiting
        going_on = crowds.how_to_go_on(state, is_trial=self.is_trial)
        yield from filter(None, (crowds.why_it_stopped(state), going_on))

    def _outlier_ratio(self) -> float | None:
        """JSON has no infinity."""
        ratio = self.state.standing.outlier_ratio
        return ratio if ratio and math.isfinite(ratio) else None

    def _last_round(self, record: RoundRecord) -> Iterator[str]:
        summary, rules = RoundSummary.of(record, self.state), self.state.rules
        if record is not self.last_committed:
            yield f"Last round  {record.number}: {record.outcome} ({summary.cause})"
        left_out = [
            f"{name} ({round_words.BRIEFLY.get(reason, reason.words)})"
            for name, reason in record.dropped.items()
            if name not in summary.sat_out_for
        ]
        if left_out:
            yield f"Left out    {some_of(left_out, MOST_NAMES_SHOWN)}"
        yield from _under("Sat out", round_words.sat_out(summary, rules, MOST_WAITS_SHOWN))
        yield from _under("Lengths", round_words.lengths(summary, rules))

    def _safeguards(self) -> Iterator[str]:
        state = self.state
        yield f"Cohorts     {crowds.cohorts_in(state)}"
        if exposed := state.roster.exposed:
            yield f"Exposed     {some_names(exposed, MOST_NAMES_SHOWN)}, by an order with --alone"
        off = "off until a seal fails" if state.rules.may_prove else "off for good"
        yield f"Proofs      {'on' if state.standing.proofs_on else off}"
        if named := [f"{name} ({rounds.briefly(3)})" for name, rounds in self.cheats.items()]:
            yield f"Cheats      {some_of(named, MOST_NAMES_SHOWN)}"

    def _describe(self, record: RoundRecord) -> str:
        summary = RoundSummary.of(record, self.state)
        counted = f"round {summary.round}: {summary.turnout} clients counted"
        return printable(", ".join([counted, *summary.scores(Measure.of(self.state.charter))]))


def _due(state: State) -> Names:
    """Whose answers the first phase of the round's stage waits for."""
    match state.round.stage:
        case Stage.OPENING:
            return state.charter.members
        case Stage.READY:
            return state.clients
        case Stage.UPLOAD:
            return tuple(state.group_of)
        case Stage.FIXED:
            return state.proving.members
        case Stage.PROVING:
            return tuple(state.proving.uploads)
        case Stage.TRACING:
            return state.proving.barred_clients
        case Stage.SEALED:
            return state.round.members
    return ()


def _under(heading: str, lines: Iterable[str]) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield f"{'' if index else heading:12}{line}"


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
            status = status or Status(step.chain.state, is_trial=folder.settings.is_file())
            status.follow(step)
    except FailedAuditError as error:
        verdict.fail(error.finding)
    if verdict.failure:
        raise RunError(f"the ledger does not hold: {printable(str(verdict.failure))}")
    return status
