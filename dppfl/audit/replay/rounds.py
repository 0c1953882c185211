"""The audit's core: from a log's records and vectors, whatever holds them, to a verdict.

The ledger topic gives the order. Its decisions go through the contract one by one, and as each
round closes, that round's events and vectors are held against what its decisions name. So the
other topics may come in any order, and one round is in memory at a time.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from dppfl.audit.audited_round import AuditedRound, Split, TimedEvent
from dppfl.audit.caveats import add_caveats
from dppfl.audit.replay.event_index import ENTRIES, ORDERS, EventIndex, Records
from dppfl.audit.replay.ledger_walk import LedgerWalk, Step, in_place_of_entry, kind_of
from dppfl.audit.replay.misbehaviour import MisbehaviourFinder
from dppfl.audit.replay.named_events import EventMatcher, describe, named_by
from dppfl.audit.replay.recheck import Rechecker
from dppfl.audit.replay.recompute import about_vector
from dppfl.audit.trust import Trust
from dppfl.audit.verdict import FailedAuditError, Finding, Verdict
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import Round
from dppfl.protocol.secure_sum.vectors import ForEach, VectorError, VectorSource, in_order
from dppfl.schemas.wire.decisions import Order, Seal
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.phases import STAGES
from dppfl.schemas.wire.reasons import HaltReason, Refusal, SkipReason
from dppfl.schemas.wire.topics import Topic

OnRound = Callable[[AuditedRound], None]


class SourceLedger(Protocol):
    """A ledger that the ledger topic relays, and must agree with."""

    @property
    def name(self) -> str: ...

    @property
    def height(self) -> int: ...

    def difference(self, step: Step) -> str | None:
        """How its own record of this decision differs."""


def replay(
    records: Records,
    vectors: VectorSource | None,
    *,
    trust: Trust | None = None,
    on_round: OnRound | None = None,
) -> Verdict:
    """Audit a log. Without `vectors` no model is recomputed, so it cannot pass."""
    return Replay(vectors=vectors, trust=trust or Trust(), on_round=on_round).run(records)


def standing_words(state: State) -> str:
    now, standing = state.round, state.standing
    if standing.ending:
        return standing.ending.words
    stage = f"halted ({now.halt.words})" if now.halt else STAGES[now.stage].standing
    return f"round {now.number} is {stage}"


def _splits(before: State, sealed: State) -> list[Split]:
    kept, counted = set(sealed.roster.cohorts), sealed.round.uploads
    return [
        Split(
            tuple(name for name in cohort if name in counted),
            tuple(name for name in cohort if name not in counted),
        )
        for cohort in before.roster.cohorts
        if cohort not in kept
    ]


@dataclass(kw_only=True, eq=False)
class Replay:
    vectors: VectorSource | None
    trust: Trust = field(default_factory=Trust)
    on_round: OnRound | None = None  # Gets the genesis as round 0, and an open round last.
    each: ForEach = in_order
    pruned_through: int = -1  # Up to this round, the log's keeper says that vectors were pruned.
    # Called once the records are read, so that a live run's source ledger is never the older.
    open_sources: Callable[[State], Sequence[SourceLedger]] = lambda genesis: ()
    seems_cut: Callable[[State], bool] = lambda last: False  # Asked last, of a ledger with no end.
    in_memory: bool = False  # For a full disk: no temporary file, and memory grows with the log.
    verdict: Verdict = field(default_factory=Verdict)

    def run(self, records: Records) -> Verdict:
        verdict, self._verifier = self.verdict, Verifier()
        self._rechecker = Rechecker(
            vectors=self.vectors,
            each=self.each,
            trust=self.trust,
            pruned_through=self.pruned_through,
            verifier=self._verifier,
            lack=self._lack,
        )
        self._misbehaviour = MisbehaviourFinder(verdict)
        self._sources: Sequence[SourceLedger] = ()
        self._checked: Chain | None = None  # Up to the end of the last round that held.
        verdict.reads_vectors = self.vectors is not None
        with contextlib.closing(EventIndex(in_memory=self.in_memory)) as self._index:
            self._index.fill(records, verdict.events)
            self._orders = self._new_matcher()
            walk = LedgerWalk(verdict.events, self._verifier, self.trust.fingerprint)
            try:
                for step in walk.steps(self._index.of_round(ENTRIES)):
                    self._take(step)
                self._finish(walk.junk)
            except FailedAuditError as error:
                self._stop(error.finding)
            except VectorError as error:
                self._stop(about_vector(error.ref, Refusal.BAD_VECTOR, str(error)))
        add_caveats(verdict, self.trust)
        return verdict

    def _stop(self, finding: Finding) -> None:
        verdict = self.verdict
        verdict.fail(finding)
        verdict.stopped, verdict.chain = True, self._checked
        verdict.checkpoint = verdict.unfinished = None
        verdict.checked.clear()  # Fabric's blocks, for one, tell of later rounds too.

    def _new_matcher(self) -> EventMatcher:
        return EventMatcher(self._index, self.verdict.events, self._verifier, self._misbehaviour)

    def _begin_round(self, number: int, step: Step) -> None:
        state = step.chain.state
        self._audited = AuditedRound(number, step.entry.sent_ms, state, Round(number=number))
        self._matcher = self._new_matcher()
        self._rechecker.begin(self._audited)

    def _take(self, step: Step) -> None:
        before, state, decision = step.before, step.chain.state, step.decision
        if before is None:
            self._sources = self.open_sources(state)
            self._begin_round(0, step)
        self.trust.check(step)
        for source in self._sources:
            if difference := source.difference(step):
                raise FailedAuditError(step.finding("ledgers_disagree", difference))

        audited, is_order = self._audited, isinstance(decision.payload, Order)
        (self._orders if is_order else self._matcher).wanted.update(named_by(step, self._verifier))
        heading = (step.entry.sent_ms, decision.sender, kind_of(decision), decision.wave)
        audited.timeline.append(TimedEvent(*heading, "recorded", describe(decision.payload)))
        audited.bytes_sent[Topic.LEDGER] += len(step.entry.raw)
        audited.state, audited.head = state, step.chain.head
        if before and before.standing.ending:  # The time for which a run lay finished is no phase.
            audited.began_ms = step.entry.sent_ms
        if before and isinstance(decision.payload, Seal):
            audited.splits = _splits(before, state)
        self._rechecker.take(step)

        if before and before.round.number == state.round.number:
            audited.round = state.round
        else:
            audited.record = state.record
            self._close_round()
            self._checked = step.chain
            self._begin_round(state.round.number, step)
        self.verdict.chain, self.verdict.checkpoint = step.chain, step.entry.raw

    def _close_round(self) -> None:
        audited, verdict = self._audited, self.verdict
        self._matcher.read(self._index.of_round(audited.number), audited.state, audited)
        # A damaged file was read up to the damage. What follows is unread, and not missing.
        damage = verdict.failure
        if damage and (self._matcher.wanted or damage.round == audited.number):
            raise FailedAuditError(damage)
        for height, gap in self._matcher.gaps(audited.number):
            self._lack(height, gap)
            audited.missing_events += 1
        self._rechecker.close(self._matcher.evidence)
        audited.timeline.sort(key=lambda timed: timed.sent_ms)

        if self.on_round:  # It may fail the round too.
            self.on_round(audited)
        self._add_to_verdict(audited)

    def _add_to_verdict(self, audited: AuditedRound) -> None:
        """Only a round that has passed every check enters the verdict."""
        verdict = self.verdict
        record, number = audited.record, audited.number
        models = {
            "recomputed": verdict.recomputed,
            "digests": verdict.digests_only,
            "missing": verdict.lacking_vectors,
        }
        if audited.model_check in models:
            models[audited.model_check].add(number)
        elif record and record.outcome == "skipped":
            verdict.skipped.add(number)
        elif record and record.outcome == "abandoned":
            (verdict.failed_seals if record.failure else verdict.abandoned).add(number)
        if check := audited.proof_check:
            rounds = verdict.rechecked_proofs if check == "recomputed" else verdict.unchecked_proofs
            rounds.add(number)
        if check := audited.failure_check:
            sure = check == "recomputed"
            (verdict.rechecked_failures if sure else verdict.unchecked_failures).add(number)
        elif audited.round.halt not in (None, HaltReason.HOLDERS_DISAGREE):
            verdict.unchecked.append(f"Round {number} halted on the committer's word.")
        if record and record.skip_reason is SkipReason.HOLDERS_DISAGREE:
            verdict.disputed_proofs.add(number)
        verdict.unconfirmed_sums += audited.unconfirmed_sums
        self._misbehaviour.examine_round(audited)

    def _lack(self, height: int, finding: Finding) -> None:
        if self.trust.covers(height):
            detail = f"{finding.detail}, though your checkpoint covers that entry"
            raise FailedAuditError(replace(finding, detail=detail))
        self.verdict.lack(finding)
        self.verdict.lacks_named = True

    def _finish(self, junk: Finding | None) -> None:
        verdict, chain = self.verdict, self.verdict.chain
        if verdict.failure:  # A damaged file hides where the log ends.
            raise FailedAuditError(verdict.failure)
        self.trust.check_end(chain.height if chain else 0)
        if chain is None:
            verdict.unfinished = "the ledger has no entry"
            return
        state, audited = chain.state, self._audited
        if state.standing.ending:  # Members may announce keys for a round that never opens.
            self.on_round = None
        else:
            verdict.unfinished = standing_words(state)
        self._close_round()
        self._rechecker.check_spared(state, chain.height - 1)
        self._orders.read(self._index.of_round(ORDERS), state, None)
        for height, gap in self._orders.gaps(None):
            self._lack(height, gap)
        self._compare_ends(chain, junk)
        self._read_later_rounds(audited.number, state)

    def _read_later_rounds(self, last: int, state: State) -> None:
        unjudged = 0
        for stored in self._index.after(last):  # One at a time: there may be any number.
            if self.verdict.ending or parse(stored.raw).sender in state.roster.parties:
                self._new_matcher().read([stored], state, None)
            else:
                unjudged += 1
        if unjudged:
            self.verdict.unchecked.append(
                f"Events of later rounds whose senders may have enrolled since: {unjudged:,}."
            )

    def _compare_ends(self, chain: Chain, junk: Finding | None) -> None:
        verdict = self.verdict
        longer = [source for source in self._sources if source.height > chain.height]
        if longer and junk:
            raise FailedAuditError(in_place_of_entry(junk, chain.height))
        verdict.ledger_goes_on = bool(longer)
        if verdict.unfinished and not (verdict.lacks_named or self.seems_cut(chain.state)):
            verdict.is_going = True
            torn = verdict.withdraw("cut_file")
            verdict.unchecked += [f"A record that was being written to {t.place}." for t in torn]
        for source in self._sources:
            heights = f"has {source.height} decisions, and the ledger topic {chain.height}"
            if source.height == chain.height:
                verdict.checked.append(f"{source.name} holds the same {chain.height} decisions.")
            elif source in longer and verdict.is_going:  # It was read later.
                verdict.checked.append(f"{source.name} begins with the same decisions.")
                verdict.unchecked.append(f"The newest decisions: {source.name} {heights}.")
            else:
                verdict.lack(Finding("missing_entries", f"{source.name} {heights}"))
