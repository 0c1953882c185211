"""DP-SGD: a secret sample of records, each one's gradient clipped, and noise on their sum.

Opacus does the accounting only. Its per-record gradients rest on the model treating the rows of a
batch apart, which no test can show.
"""

import logging
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.backends import cudnn
from torch.utils.data import Dataset

from dppfl.learning.privacy import checks, secure_noise
from dppfl.learning.privacy.account import PrivacyAccount, best_order
from dppfl.learning.privacy.clipping import ClippedSum
from dppfl.learning.privacy.dry_run import DryRun
from dppfl.learning.privacy.gradients import Method, Objective, RecordGradients
from dppfl.learning.privacy.outside_state import CarriedStateError, OutsideState
from dppfl.learning.torch.data.batches import Data, count_examples
from dppfl.learning.torch.data.labels import Labels
from dppfl.learning.torch.seeding import seeded
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.learning.torch.training.optimizer import RoundOptimizer, needs_closure
from dppfl.learning.torch.training.trainer import Loop
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import Context, Weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Checked:
    data: Dataset[Any]
    method: Method
    references: list[Any]  # Examples whose gradients must not change with the records before them.


class PrivateTraining:
    """Its checks and its training take the model as `IsolatedModel.training` gives it."""

    def __init__(self, settings: PrivacySettings, loop: Loop, labels: Labels | None) -> None:
        self.settings, self._loop = settings, loop
        self._objective = Objective(loop.batching, loop.loss, loop.step, labels)
        self._checked: dict[int, _Checked] = {}  # By the data set's id.
        self._carried: CarriedStateError | None = None
        best_order(settings, 1.0, 1)  # Refuses a budget that buys nothing.

    def check_model(self, state: ModelState) -> None:
        """Refuse what can be seen without data."""
        if needs_closure(self._loop.recipe.make(list(state.trainable))):
            raise InputError(
                "with differential privacy, `optimizer` cannot be one that computes the loss "
                "again, as LBFGS does: use SGD or Adam"
            )
        checks.require_private_layers(state.model)

    def check(self, state: ModelState, data: Data) -> _Checked:
        """Refuse what cannot be trained privately, before any budget is spent."""
        if self._carried is not None:
            raise self._carried
        if id(data) not in self._checked:
            records = checks.require_records(data, self.settings.delta)
            if not self._checked:
                checks.warn_of_cancelled_weights(self._objective.loss)
            with _full_precision(state.device):
                method, examples = DryRun(state, self._objective, records).run()
            self._checked[id(data)] = _Checked(records, method, examples[:2])
        return self._checked[id(data)]

    def spent(self, context: Context) -> tuple[float, float]:
        return self._account(context).epsilon(), self.settings.delta

    def order(self, context: Context) -> int | None:
        return self._account(context).order()

    def train(self, state: ModelState, data: Data, context: Context) -> Weights:
        loop = self._loop
        optimizer = RoundOptimizer(loop.recipe, state.trainable, context)
        checked, left_out = self.check(state, data), Counter[str]()
        count = count_examples(checked.data)
        steps_an_epoch = -(-count // loop.batching.size)
        rate, steps = 1 / steps_an_epoch, loop.steps or loop.epochs * steps_an_epoch
        noise = self.settings.clip_norm * self._account(context).charge(
            sample_rate=rate, steps=steps, updates_left=max(1, context.rounds - context.committed)
        )
        # Dropout and augmentation follow a record's place in the batch, so their seed is secret.
        with (
            seeded(secrets.randbits(63), state.device),
            _full_precision(state.device),
            self._refusing_carried_state(state, checked),
        ):
            for _ in range(steps):
                indices = secure_noise.poisson_sample(count, rate).tolist()
                totals = self._clipped_sum(state, checked, indices, left_out)
                for parameter, total in zip(state.trainable, totals, strict=True):
                    noisy = secure_noise.gaussian(total.numel()).mul_(noise) + total.cpu()
                    mean = noisy.div_(count * rate).view(parameter.shape).to(parameter)
                    parameter.grad = torch.empty_like(parameter).copy_(mean)
                optimizer.step()
        if left_out.total():
            log.warning(
                "client %d left a record out of a private batch %d times, most often for %s",
                *(context.client, left_out.total(), left_out.most_common(1)[0][0]),
            )
        return state.weights()

    @contextmanager
    def _refusing_carried_state(self, state: ModelState, checked: _Checked) -> Iterator[None]:
        """Once found, it stops every update: what records left would next pass for a constant."""
        outside = OutsideState(state, self._objective)
        try:
            with outside.without_effect(checked.method, checked.references):
                yield
        except CarriedStateError as error:
            self._carried = error
            raise

    def _account(self, context: Context) -> PrivacyAccount:
        if context.private_folder is None:
            raise RunError("differential privacy needs a private folder for the client's account")
        return PrivacyAccount(context.private_folder, self.settings, context.privacy_recorded)

    def _clipped_sum(
        self, state: ModelState, checked: _Checked, indices: list[int], left_out: Counter[str]
    ) -> list[torch.Tensor]:
        gradients = RecordGradients(state, self._objective, checked.method)
        while True:
            clipped, errors = ClippedSum(state.trainable, self.settings.clip_norm), Counter[str]()
            for rows in gradients.of_batch(checked.data, indices, errors):
                clipped.add(rows)
            if gradients.settle():
                errors["a gradient that is not finite"] = clipped.not_finite
                left_out += errors
                return clipped.totals


def _full_precision(device: torch.device) -> AbstractContextManager[object]:
    """cuDNN's TF32 rounds a record's gradient differently with the number of records beside it."""
    if device.type != "cuda":
        return nullcontext()
    return cudnn.flags(enabled=cudnn.enabled, deterministic=True, allow_tf32=False)
