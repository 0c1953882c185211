"""The audit's core: from a log's records and vectors, whatever holds them, to a verdict.

The ledger topic gives the order. Its decisions go through the contract one by one, and as each
round closes, that round's events and vectors are held against what its decisions name. So the
other topics may come in any order, and one round is in memory at a time.
"""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from dppfl.audit.audited_round import AuditedRound, TimedEvent
from dppfl.audit.caveats import add_caveats
from dppfl.audit.replay.event_index import ENTRIES, ORDERS, EventIndex, Records
from dppfl.audit.replay.ledger_walk import LedgerWalk, Step, in_place_of_entry, kind_of
from dppfl.audit.replay.misbehaviour import MisbehaviourFinder
from dppfl.audit.replay.named_events import EventMatcher, describe, named_by
from dppfl.audit.replay.recompute import Recomputer, about_vector
from dppfl.audit.trust import Trust
from dppfl.audit.verdict import FailedAuditError, Finding, Verdict
from dppfl.protocol.contract import closing_rules
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import Round, State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.secure_sum.vectors import ForEach, VectorError, VectorSource, in_order
from dppfl.schemas.wire.decisions import Commit, Findings, Halt, Order
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.phases import STAGES
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import HaltReason, Refusal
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
        self._recomputer = Recomputer(self.vectors, self.each) if self.vectors else None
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
        self._vectors_named: dict[VectorRef, int] = {}  # With the height that names each.
        self._unconfirmed: list[Finding] = []
        self._findings: list[Step] = []

    def _take(self, step: Step) -> None:
        before, state, decision = step.before, step.chain.state, step.decision
        height = step.entry.payload.height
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
        if before is None:
            self._vectors_named[state.standing.model] = height
        elif before.standing.ending:  # The time for which a run lay finished is no phase.
            audited.began_ms = step.entry.sent_ms
        fixed = state.round.proving.uploads if state.round.proving else {}
        for upload in (*state.round.uploads.values(), *fixed.values()):
            self._vectors_named.setdefault(upload, height)
        if isinstance(decision.payload, Findings):
            self._findings.append(step)

        if before and before.round.number == state.round.number:
            audited.round = state.round
        else:
            audited.record = state.record
            summed = self._check_commit(step, before) if before else set()
            self._close_round(summed)
            self._checked = step.chain
            self._begin_round(state.round.number, step)
        self.verdict.chain, self.verdict.checkpoint = step.chain, step.entry.raw

    def _check_commit(self, step: Step, state: State) -> set[VectorRef]:
        """Recompute the round if it committed. Returns the vectors that this has read."""
        commit, number = step.decision.payload, state.round.number
        if isinstance(commit, Halt):
            self._check_failed_seal(step, state)
        if not isinstance(commit, Commit):
            return set()
        self._audited.gate, self._audited.pools = commit.gate, state.pools
        mask_sums = closing_rules.mask_sums_in(state, self._verifier, commit.mask_sums)
        for (pool, holder_set), said in closing_rules.by_piece(mask_sums).items():
            if len({mask_sum.sender for mask_sum in said}) < 2:
                detail = f"no second holder confirmed holder set {holder_set} of pool {pool}"
                finding = Finding("unconfirmed_sum", detail, number, "MaskSum", said[0].sender)
                self._unconfirmed.append(finding)
        pools = closing_rules.pools_of(state, mask_sums)
        summed = [ref for pool in pools for ref in pool.vectors]
        for ref in filter(None, (*summed, commit.model, commit.moments)):
            self._vectors_named.setdefault(ref, step.entry.payload.height)

        if not (self.vectors and self._recomputer):
            self._audited.model_check = "unread"
            return set()
        lost = [ref for ref in (*summed, *state.standing.carried) if not self.vectors.has(ref)]
        if not lost:
            self._recomputer.check_commit(step, state, pools)
            self._audited.model_check = "recomputed"
            return set(summed)
        if number > self.pruned_through:
            self._audited.model_check = "missing"
            for ref in lost:
                if ref.round <= self.pruned_through:  # Pruning keeps what the next round needs.
                    self._lack_vector(ref, step.entry.payload.height)
            return set()
        self._audited.model_check = "digests"
        if self.trust.doubts_pruning and not self.trust.covers(step.chain.height - 1):
            detail = "its vectors were pruned, and no checkpoint of yours covers it"
            self._lack(step.entry.payload.height, Finding("pruned", detail, number))
        return set()

    def _check_failed_seal(self, step: Step, state: State) -> None:
        mask_sums = closing_rules.mask_sums_in(
            state, self._verifier, step.decision.payload.mask_sums
        )
        pools = closing_rules.pools_of(state, mask_sums)
        summed = [ref for pool in pools for ref in pool.vectors]
        for ref in summed:
            self._vectors_named.setdefault(ref, step.entry.payload.height)
        if self._recomputer and self._has_all([*summed, *state.standing.carried]):
            self._recomputer.check_failure(step, state, pools)
        else:
            self.verdict.unchecked.append(f"That the seal of round {state.round.number} failed.")

    def _check_findings(self, step: Step) -> None:
        """A lack of evidence or vectors is reported by itself."""
        assert step.before is not None
        digests, found = step.decision.payload.evidence, self._matcher.evidence
        has_uploads = self._has_all(step.before.proving.uploads.values())
        if self._recomputer and has_uploads and all(digest in found for digest in digests):
            self._recomputer.check_findings(step, [found[digest] for digest in digests])
        else:
            self.verdict.unchecked_proofs.add(self._audited.number)

    def _has_all(self, refs: Iterable[VectorRef]) -> bool:
        return self.vectors is not None and all(map(self.vectors.has, refs))

    def _close_round(self, summed: set[VectorRef]) -> None:
        audited, verdict = self._audited, self.verdict
        self._matcher.read(self._index.of_round(audited.number), audited.state, audited)
        # A damaged file was read up to the damage. What follows is unread, and not missing.
        damage = verdict.failure
        if damage and (self._matcher.wanted or damage.round == audited.number):
            raise FailedAuditError(damage)
        for height, gap in self._matcher.gaps(audited.number):
            self._lack(height, gap)
            audited.missing_events += 1
        for step in self._findings:
            self._check_findings(step)
        audited.timeline.sort(key=lambda timed: timed.sent_ms)
        audited.vectors = list(self._vectors_named)
        if self.vectors and self._recomputer:
            for ref, height in self._vectors_named.items():
                if ref in summed:
                    continue
                if self.vectors.has(ref):
                    self._recomputer.read_through(ref)
                elif ref.round > self.pruned_through:
                    self._lack_vector(ref, height)

        if self.on_round:  # It may fail the round too.
            self.on_round(audited)
        self._add_to_verdict(audited)

    def _add_to_verdict(self, audited: AuditedRound) -> None:
        """Only a round that has passed every check enters the verdict."""
        verdict = self.verdict
        kinds = {
            "recomputed": verdict.recomputed,
            "digests": verdict.digests_only,
            "missing": verdict.lacking_vectors,
            "skipped": verdict.skipped,
            "abandoned": verdict.abandoned,
        }
        if audited.record and (kind := audited.model_check or audited.record.outcome) in kinds:
            kinds[kind].add(audited.number)
        verdict.unconfirmed_sums += self._unconfirmed
        self._misbehaviour.examine_round(audited)
        if audited.round.halt not in (None, HaltReason.HOLDERS_DISAGREE):
            verdict.unchecked.append(f"Round {audited.number} halted on the committer's word.")

    def _lack_vector(self, ref: VectorRef, height: int) -> None:
        detail = f"ledger entry {height} rests on it, but it is missing or cut short"
        self._lack(height, about_vector(ref, "missing_vector", detail))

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
        self._close_round(set())
        for ref in dict.fromkeys(state.standing.kept):
            was_spared = ref.round <= self.pruned_through < state.round.number
            if was_spared and self.vectors and not self.vectors.has(ref):
                self._lack_vector(ref, chain.height - 1)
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
