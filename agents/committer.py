"""The ledger committer: submits decisions, relays the ledger, and turns each seal into a model."""

from typing import Any

from dppfl.agents.base import Agent, Job, Note, Publish, Recorded, Submit
from dppfl.agents.jobs.proof_jobs import CheckFindings
from dppfl.agents.jobs.task_jobs import GateCohorts, ScoreModel, Scores
from dppfl.agents.jobs.vector_jobs import CheckVector, Unmask, Unmasked
from dppfl.agents.liveness import Pulse
from dppfl.agents.recovery import Recovery
from dppfl.agents.second_opinion import SecondOpinion
from dppfl.protocol.contract import closing_rules, statements
from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
from dppfl.protocol.judging import EVIDENCE
from dppfl.schemas.task import Evaluates, GatesCohorts, ReportsTestScore, Task, offers
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.events import Entry, Heartbeat, MaskSum, NewModel, NewMoments, Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import HaltReason, Refusal, RefusedError


def first_to_relay(chain: Chain) -> int:
    """The height from which a committer is given `Recorded`. The bus may lack even the genesis."""
    return 0 if chain.height == 1 else chain.height


class Committer(Agent):
    listens_to = (
        Heartbeat, Upload, MaskSum, *EVIDENCE,
        decisions.Open, decisions.Group, decisions.Regroup, decisions.Seal, decisions.Skip,
        decisions.Fix, decisions.Challenge, decisions.Judge, decisions.Trace,
        decisions.Abandon, decisions.Amend, decisions.Retime, decisions.Stop,
        decisions.Safeguard, decisions.Enrol, decisions.Revoke,
    )  # fmt: skip

    def __init__(self, signer: Signer, chain: Chain, task: Task | None) -> None:
        """The task is needed only to score models."""
        super().__init__(signer, chain)
        self._task = task
        self._relayed = first_to_relay(chain)
        self._head = chain.head if self._relayed else NO_HEAD
        # By number, then by digest. A refused order leaves its number free for another.
        self._orders: dict[int, dict[bytes, Event[decisions.Order]]] = {}
        if not self._relayed:  # Before anything is submitted, so that no round opens without it.
            initial = signer.sign(NewModel(chain.state.standing.model), round=0, sent_ms=0)
            self._effects.append(Publish(initial))

    def _begin_round(self) -> None:
        self._pulse = Pulse(self.now.seconds, self.state.standing.deadlines.silence)
        self._recovery: Recovery | None = None
        self._early: list[Event[MaskSum]] = []
        self._evidence: list[Event[MaskSum]] | None = None
        self._gate: decisions.Gate | None = None
        self._unmasked: Unmasked | None = None
        self._second_opinion = SecondOpinion()

    def _ledger_moved(self, chain: Chain) -> None:
        self._pulse.silence = self.state.standing.deadlines.silence
        if self.state.round.stage is Stage.OPENING:  # Nobody beats while the run lies ended.
            self._pulse.since = self.now.seconds
        self._submit_next_order()
        if self.state.round.stage is Stage.SEALED and self._recovery is None:
            self._recovery = Recovery(self.state, self._pulse, self.now.seconds)
            for mask_sum in self._early:
                self._take_mask_sum(mask_sum)

    def _receive(self, given: Event[Any] | Recorded) -> None:
        if isinstance(given, Recorded):
            self._relay(given)
        elif isinstance(given.payload, decisions.Order):
            self._orders.setdefault(given.payload.sequence, {})[given.digest] = given
            self._submit_next_order()
        elif isinstance(given.payload, (decisions.Findings, *EVIDENCE)):
            self._second_opinion.take(given)
        elif isinstance(given.payload, decisions.Decision):
            self._effects.append(Submit(given))
        elif given.sender in self.state.charter.members:  # Uploads are read for their vectors.
            self._pulse.hear(given, self.now.seconds)
            if isinstance(given.payload, MaskSum):
                self._take_mask_sum(given)

    def _submit_next_order(self) -> None:
        self._effects += map(Submit, self._orders.pop(self.state.standing.orders + 1, {}).values())

    def _relay(self, recorded: Recorded) -> None:
        assert recorded.height == self._relayed, "the ledger skipped or repeated a decision"
        self._publish(Entry(recorded.height, self._head, recorded.decision), wave=0)
        self._head = link(self._head, recorded.height, recorded.decision)
        self._relayed += 1

    def _take_mask_sum(self, mask_sum: Event[MaskSum]) -> None:
        if self._recovery is None:  # A member's view of the ledger may be ahead of this one.
            self._early.append(mask_sum)
            return
        try:
            statements.check_mask_sum(self.state, mask_sum)
        except RefusedError as refusal:
            self.refused[refusal.reason] += 1
            return
        self._recovery.hear(mask_sum)
        if mask_sum.payload.published:
            self.start(CheckVector(self.state, mask_sum))

    def _advance(self) -> None:
        self._effects += self._second_opinion.checks_due(self.state)
        recovery = self._recovery
        if recovery is None or self._evidence is not None or self.state.round.halt:
            return
        if recovery.conflict:
            self._evidence = recovery.conflict
            self._halt(HaltReason.HOLDERS_DISAGREE)
            return
        requests, settled = recovery.review(self.now.seconds)
        for request in requests:
            self._publish(request)
        if not settled:
            self.wake_at(recovery.deadline)
            return
        self._evidence = recovery.evidence()
        if self.state.rules.cohort_size:
            assert offers(self._task, GatesCohorts), "cohorts need a hold-out score"
            self.start(GateCohorts(self.state, self._task, self.name, self._pools()))
        else:
            self._unmask()

    def _pools(self) -> tuple[Any, ...]:
        return tuple(closing_rules.pools_of(self.state, self._evidence or ()))

    def _unmask(self) -> None:
        accepted = tuple(closing_rules.verdicts(self.state, self._gate))
        self.start(Unmask(self.state, self.name, self._pools(), accepted))

    def _finish(self, job: Job, result: Any) -> None:
        if isinstance(job, CheckVector):
            assert self._recovery is not None
            self._recovery.checked(job.event, result)  # type: ignore[arg-type]
        elif isinstance(job, CheckFindings):
            if result:
                self._effects.append(Submit(job.findings))
            else:
                self.refused[Refusal.WRONG_FINDING] += 1
        elif isinstance(job, GateCohorts):
            self._gate = result
            self._unmask()
        elif isinstance(job, ScoreModel):
            self._commit(result)
        elif isinstance(result, HaltReason):
            self._halt(result)
        else:
            self._send_model(result)

    def _send_model(self, unmasked: Unmasked) -> None:
        # The vectors go first, so that no recorded commit names one that the log lacks.
        self._unmasked = unmasked
        self._publish(NewModel(unmasked.model_ref))
        if unmasked.moments_ref:
            self._publish(NewMoments(unmasked.moments_ref))
        if offers(self._task, Evaluates) or offers(self._task, ReportsTestScore):
            self.start(ScoreModel(self.state, self._task, unmasked.model))
        else:
            self._commit(Scores())

    def _commit(self, scores: Scores) -> None:
        unmasked, seal, self._unmasked = self._unmasked, self.state.round.seal, None
        assert unmasked is not None and seal is not None
        if scores.error:
            self._effects.append(Note("unable to score the model", {"detail": scores.error}))
        commit = decisions.Commit(
            seal=seal,
            mask_sums=self._signed_evidence(),
            sums=unmasked.sums,
            gate=self._gate,
            model=unmasked.model_ref,
            moments=unmasked.moments_ref,
            reputations=closing_rules.new_reputations(self.state),
            score=scores.score,
            test_score=scores.test_score,
        )
        self._effects.append(Submit(self._sign(commit)))

    def _halt(self, reason: HaltReason) -> None:
        self._effects.append(Submit(self._sign(decisions.Halt(reason, self._signed_evidence()))))

    def _signed_evidence(self) -> tuple[bytes, ...]:
        return tuple(mask_sum.raw for mask_sum in self._evidence or ())
