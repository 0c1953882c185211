"""The jobs that call a user's task."""

import math
import traceback
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppfl.agents.base import Job, Workspace
from dppfl.agents.jobs.vector_jobs import vectors_for
from dppfl.protocol.aggregation import aggregate
from dppfl.protocol.cohort_gate import Bar, contenders
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import UNPROTECTED
from dppfl.protocol.model.layout import Model, is_whole
from dppfl.protocol.model.sizes import sizes_of
from dppfl.protocol.model.update import BadUpdateError, check_update
from dppfl.protocol.secure_sum.sums import FailedSumError, Pool
from dppfl.schemas import limits
from dppfl.schemas import task as tasks
from dppfl.schemas.errors import DppflError, RunError
from dppfl.schemas.task import offers
from dppfl.schemas.wire.decisions import Gate
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.events import PrivacySpent, RenyiOrder, Sizes
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.rules import ServerStep


def training_seed(run_seed: int, client: int, round: int) -> int:
    return int.from_bytes(blake3(pack(("dppfl training", run_seed, client, round))).digest(4))


def context_for(state: State, client: str, private_folder: Any = None) -> tasks.Context:
    index, spent = state.roster.parties[client].index, state.standing.privacy_spent.get(client)
    return tasks.Context(
        client=index,
        clients=state.client_places,
        round=state.round.number,
        committed=state.standing.committed,
        rounds=state.standing.rounds,
        seed=training_seed(state.rules.seed, index, state.round.number),
        proximal_mu=state.rules.proximal_mu,
        private_folder=private_folder,
        privacy_recorded=spent and tasks.PrivacyRecord(*spent, state.privacy_order(client) or None),
    )


@dataclass(frozen=True, repr=False)
class TaskJob(Job):
    """A job that calls users' code. A driver runs these one at a time."""

    task: Any


@dataclass(frozen=True, repr=False)
class Trained:
    local: Model
    accuracy: float | None
    samples: int
    privacy_spent: PrivacySpent | None
    privacy_order: int | None
    sizes: Sizes


@dataclass(frozen=True)
class SatOut:
    reason: DropReason
    detail: str  # For the client's own log.
    error: BaseException | None = None


@dataclass(frozen=True, repr=False)
class Train(TaskJob):
    client: str
    context: tasks.Context

    def needs(self) -> tuple[VectorRef, ...]:
        return (self.state.standing.model,)

    def run(self, workspace: Workspace) -> Trained | SatOut:
        task, base = self.task, workspace.model(self.state)
        try:
            trained = task.train(base.weights(), self.context)
            local = check_update(trained, base, self.state.encoding, workspace.blank(base.layout))
            del trained  # It may be large, and scoring makes another copy.
            spent, order = self._spending()
            # An announcement may never be grouped, and then the ledger would not learn its cost.
            accuracy = None if spent else self._accuracy(local)
            return Trained(local, accuracy, self._samples(), spent, order, self._sizes(local, base))
        except BadUpdateError as error:
            return SatOut(error.reason, str(error))
        except tasks.BudgetSpentError as error:
            return SatOut(DropReason.BUDGET_SPENT, str(error))
        except DppflError as error:
            return SatOut(DropReason.TASK_ERROR, str(error), error)
        except (Exception, SystemExit) as error:
            return SatOut(DropReason.TASK_ERROR, traceback.format_exc(), error)

    def _sizes(self, local: Model, base: Model) -> Sizes:
        rules = self.state.rules
        if not rules.announces_lengths:
            return ()
        is_unequal = rules.weighting == "samples" or rules.clip_ratio is not None
        return sizes_of(local, base, may_be_blurred=is_unequal)

    def _accuracy(self, local: Model) -> float | None:
        if not offers(self.task, tasks.Evaluates):
            return None
        score = _score(self.task.evaluate(local.weights()))
        return score if score is not None and 0 <= score <= 1 else None

    def _spending(self) -> tuple[PrivacySpent | None, int | None]:
        """The ε on the ledger covers all of a client's updates, so all are private or none."""
        task, context = self.task, self.context
        spent = task.privacy_spent(context) if offers(task, tasks.SpendsPrivacy) else None
        if spent is None:
            if context.privacy_recorded:
                raise RunError(
                    f"the ledger says that this client has spent ε = "
                    f"{context.privacy_recorded.epsilon:.4g}, and an update without differential"
                    " privacy would void that guarantee. Give the task its `epsilon` again"
                )
            return None, None
        if self.state.privacy_order(self.client) == UNPROTECTED:
            raise RunError(
                "this client has sent updates without differential privacy, which no ε would"
                " cover. Take `epsilon` away, or start a new run"
            )
        order = None
        if self.state.charter.terms.records_accounts and offers(task, tasks.KeepsPrivacyAccount):
            order = task.privacy_order(context)
        try:
            given = (tuple(map(float, spent)), order)
            return msgspec.convert(given, tuple[PrivacySpent, RenyiOrder | None])
        except msgspec.ValidationError as error:
            raise RunError(
                f"privacy_spent() gave {spent!r:.80}, not a finite ε and a δ from 0 to 1 ({error})"
            ) from None

    def _samples(self) -> int:
        # The count is public, so it leaves the client only where the weighting needs it.
        if self.state.rules.weighting != "samples":
            return 1
        if not offers(self.task, tasks.CountsSamples):
            raise TypeError("weighting by samples needs a task with a samples(client) method")
        count = int(self.task.samples(self.context.client))
        if not 1 <= count <= limits.MAX_SAMPLES:
            raise ValueError(f"samples() must be from 1 to {limits.MAX_SAMPLES:,}, not {count}")
        return count


def _score(value: Any) -> float | None:
    if isinstance(value, tuple | list | dict | str):
        raise TypeError(f"a score must be one number, not a {type(value).__name__}")
    return float(value) if value is not None and math.fabs(value) <= 1e300 else None


@dataclass(frozen=True)
class Scores:
    score: float | None = None
    test_score: float | None = None
    error: str | None = None


@dataclass(frozen=True, repr=False)
class ScoreModel(TaskJob):
    model: Model

    def run(self, workspace: Workspace) -> Scores:
        task, weights = self.task, self.model.weights
        score = test_score = None
        try:
            if offers(task, tasks.Evaluates):
                score = _score(task.evaluate(weights()))
            if offers(task, tasks.ReportsTestScore):
                test_score = _score(task.test_score(weights()))
        except Exception:  # Its failure must cost neither the round nor the other score.
            return Scores(score, error=traceback.format_exc())
        return Scores(score, test_score)


@dataclass(frozen=True, repr=False)
class GateCohorts(TaskJob):
    task: tasks.GatesCohorts
    committer: str
    pools: tuple[Pool, ...]

    def needs(self) -> tuple[VectorRef, ...]:
        return vectors_for(self.state, self.pools)

    def run(self, workspace: Workspace) -> Gate:
        baseline = self.task.holdout_score(workspace.model(self.state).weights())
        if baseline is None:
            raise RunError(
                "the committer's task has no hold-out data to judge cohorts by."
                " Give it some and start it again: the seal waits"
            )
        known = _score(baseline)
        baseline, tolerance = -1e300 if known is None else known, self.state.rules.cohort_tolerance
        alone, sizes = zip(*(self._measure(pool, workspace) for pool in self.pools), strict=True)
        joined: list[float | None] = [None] * len(alone)
        bar, mean = Bar(tolerance), _MeanModel()
        # Each pool is unmasked a second time, so that memory does not grow with the cohorts.
        for index in contenders(baseline, alone, sizes, tolerance):
            pool = self.pools[index]
            model = self._model_of(pool, workspace)
            assert model is not None
            trial = mean.including(model, self.state.total_weight(pool.clients))
            joined[index] = self._score(trial.like(model)) if mean.weight else alone[index]
            if bar.admits(joined[index]):
                mean = trial
        return Gate(baseline, alone, tuple(joined), sizes)

    def _measure(self, pool: Pool, workspace: Workspace) -> tuple[float | None, float]:
        """The score of the pool's model, and its distance from the old one."""
        model, base = self._model_of(pool, workspace), workspace.model(self.state)
        if model is None:
            return None, 0.0
        moves = (
            np.linalg.norm(np.subtract(new, old, dtype=np.float64))
            for tensor, new, old in zip(base.layout.tensors, model.flat, base.flat, strict=True)
            if not tensor.buffer
        )
        return self._score(model), math.hypot(*moves)

    def _model_of(self, pool: Pool, workspace: Workspace) -> Model | None:
        try:
            model = aggregate(
                self.state,
                [pool],
                [True],
                workspace.model(self.state),
                workspace.vectors,
                owner=self.committer,
                step=ServerStep(),
                each=workspace.each,
            ).model
        except FailedSumError:
            return None
        return model if np.isfinite(model.extremes).all() else None

    def _score(self, model: Model | None) -> float | None:
        try:
            return None if model is None else _score(self.task.holdout_score(model.weights()))
        except Exception:  # A poisoned model may break the metric, and must not stop the run.
            return None


@dataclass(frozen=True, repr=False)
class _MeanModel:
    weight: float = 0.0
    totals: tuple[NDArray[np.float64], ...] = ()

    def including(self, model: Model, weight: float) -> "_MeanModel":
        totals = tuple(tensor.astype(np.float64) * weight for tensor in model.flat)
        for total, earlier in zip(totals, self.totals, strict=False):
            total += earlier
        return _MeanModel(self.weight + weight, totals)

    def like(self, model: Model) -> Model:
        result = Model(model.layout)
        for tensor, total in zip(result.flat, self.totals, strict=True):
            mean = total / self.weight
            tensor[:] = np.rint(mean) if is_whole(tensor.dtype) else mean
        return result
