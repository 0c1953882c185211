"""DP-SGD: a secret sample of records, each one's gradient clipped, and noise on their sum.

Opacus judges the model, computes each record's gradient and does the accounting. Its optimiser is
not used: its secure generator is the separate package torchcsprng, and it lets a record whose
gradient is NaN spoil the whole step.
"""

import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dppfl.learning import secure_noise
from dppfl.learning.privacy_account import PrivacyAccount, best_order
from dppfl.learning.torch_batches import Collate, Data, count_examples, fetch, move
from dppfl.learning.torch_objectives import Loss, batch_loss, classification_loss, forward
from dppfl.learning.torch_optimizer import RoundOptimizer, proximal_pulls
from dppfl.learning.torch_random import seeded
from dppfl.learning.torch_state import ModelState
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.task import Context
from dppfl.schemas.task_settings import PrivacySettings

# Records' gradients are held side by side, so a batch goes in parts of at most this many values.
MAX_GRADIENT_VALUES = 2**22
_REFUSAL = "this model cannot be trained with differential privacy"


class PrivateTraining:
    def __init__(
        self,
        settings: PrivacySettings,
        *,
        epochs: int,
        steps: int | None,
        batch_size: int,
        collate: Collate | None,
        loss: Loss | None,
        step: Callable[[nn.Module, Any], Tensor] | None,
    ) -> None:
        self.settings = settings
        self._epochs, self._steps = epochs, steps
        self._batch_size, self._collate = batch_size, collate
        self._loss, self._step = loss, step
        self._model_checked = False
        best_order(settings, 1.0, 1)  # Refuses a budget that buys nothing.

    def check_model(self, state: ModelState) -> None:
        """Refuse what can be seen without data."""
        state.start_training()
        errors = ModuleValidator.validate(state.model) or GradSampleModule.validate(state.model)
        if errors:
            raise InputError(f"{_REFUSAL}: {' '.join(dict.fromkeys(map(str, errors)))}")
        for name, layer in state.model.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                raise InputError(f"{_REFUSAL}: `max_norm` changes rows of {name!r} without noise")

    def check(self, state: ModelState, data: Data) -> Dataset[Any]:
        """Refuse what would break the guarantee, before any budget is spent."""
        self._state = state
        if isinstance(data, DataLoader | IterableDataset):
            raise InputError(
                "with differential privacy, `client_dataset` must return a Dataset that can be "
                f"indexed, not {type(data).__name__}: dppfl has to draw the batches itself"
            )
        if self.settings.delta * count_examples(data) >= 1:
            raise InputError(
                f"`delta` = {self.settings.delta:g} would allow a whole record to leak: it must be "
                f"well below 1 / {count_examples(data):,}, the number of this client's records"
            )
        if not self._model_checked:
            self._state.start_training()
            with self._buffers_guarded(), torch.enable_grad():
                self._require_separate_records(data)
                try:
                    with self._recording():
                        self._clipped_sum(data, torch.arange(min(3, count_examples(data))))
                except RuntimeError as error:
                    raise InputError(f"{_REFUSAL}: under Opacus, {error}") from error
            self._model_checked = True
        return data

    def spent(self, context: Context) -> tuple[float, float]:
        return self._account(context).epsilon(), self.settings.delta

    def order(self, context: Context) -> int | None:
        return self._account(context).order()

    def train(
        self, state: ModelState, data: Data, optimizer: RoundOptimizer, context: Context
    ) -> None:
        data = self.check(state, data)
        count = count_examples(data)
        steps_an_epoch = -(-count // self._batch_size)
        rate, steps = 1 / steps_an_epoch, self._steps or self._epochs * steps_an_epoch
        noise = self.settings.clip_norm * self._account(context).charge(
            sample_rate=rate, steps=steps, updates_left=max(1, context.rounds - context.committed)
        )
        parameters = self._state.trainable
        pulls = proximal_pulls(parameters, context.proximal_mu)
        # Dropout and augmentation follow a record's place in the batch, so their seed is secret.
        with (
            seeded(secrets.randbits(63), self._state.device),
            self._buffers_guarded(),
            self._recording(),
            torch.enable_grad(),
        ):
            for _ in range(steps):
                sums = self._clipped_sum(data, secure_noise.poisson_sample(count, rate))
                for parameter, total, pull in zip(parameters, sums, pulls, strict=True):
                    noisy = secure_noise.gaussian(total.numel()).mul_(noise) + total.flatten().cpu()
                    mean = noisy.div_(count * rate).view(parameter.shape).to(parameter)
                    parameter.grad = pull(torch.empty_like(parameter).copy_(mean))
                optimizer.step()

    def _account(self, context: Context) -> PrivacyAccount:
        if context.private_folder is None:
            raise RunError("differential privacy needs a private folder for the client's account")
        return PrivacyAccount(context.private_folder, self.settings, context.privacy_recorded)

    def _clipped_sum(self, data: Dataset[Any], indices: Tensor) -> list[Tensor]:
        parameters = self._state.trainable
        sums = [torch.zeros(each.numel(), device=each.device) for each in parameters]
        parts = torch.split(indices, self._records_at_once(data)) if len(indices) else ()
        for part, batch in zip(parts, self._fetch(data, parts), strict=True):
            self._summed_loss(batch, len(part)).backward()  # type: ignore[no-untyped-call]
            gradients = [_take_gradients(parameter, len(part)) for parameter in parameters]
            norms = torch.stack([each.norm(dim=1) for each in gradients]).norm(dim=0)
            # A record that gave NaN must count as nothing: a failed update would reveal it.
            if not norms.isfinite().all():
                gradients = [each.nan_to_num(0, 0, 0) for each in gradients]
            scales = (self.settings.clip_norm / (norms + 1e-6)).clamp(max=1).nan_to_num(0)
            for total, each in zip(sums, gradients, strict=True):
                total.addmv_(each.T, scales)
        return sums

    def _records_at_once(self, data: Dataset[Any]) -> int:
        """One, where the user's code sees the batch and could let its records affect each other."""
        if self._step or self._collate or isinstance(data[0], Mapping):
            return 1
        values = sum(parameter.numel() for parameter in self._state.trainable)
        return max(1, min(self._batch_size, MAX_GRADIENT_VALUES // values))

    def _summed_loss(self, batch: Any, records: int) -> Tensor:
        """The sum of each record's own loss. A weighted mean would tie one to the others."""
        model = self._state.model
        if self._step is not None:
            return self._step(model, batch)
        if isinstance(batch, Mapping):
            return batch_loss(model, batch, self._loss)
        outputs, targets, _ = forward(model, batch)
        if self._loss is None:
            return classification_loss(outputs, targets, "sum").mul(records / targets.numel())
        losses = map(self._loss, outputs.split(1), targets.split(1))
        return torch.stack(list(losses)).sum()

    def _require_separate_records(self, data: Dataset[Any]) -> None:
        """A record's output must stay the same when its neighbour in the batch changes."""
        if self._records_at_once(data) == 1:
            return
        last = count_examples(data) - 1
        outputs = []
        for neighbour in (0, last // 2, last):
            with seeded(0, self._state.device):
                (batch,) = self._fetch(data, (torch.tensor([0, neighbour]),))
            with seeded(0, self._state.device), torch.no_grad():
                outputs.append(forward(self._state.model, batch)[0][0])
        if not all(torch.allclose(outputs[0], each, atol=1e-6, equal_nan=True) for each in outputs):
            raise InputError(
                f"{_REFUSAL}: its output for one record depends on the others in the batch"
            )

    def _fetch(self, data: Dataset[Any], parts: tuple[Tensor, ...]) -> Iterator[Any]:
        for batch in fetch(data, parts, self._collate):
            yield move(batch, self._state.device, self._state.dtype)

    @contextmanager
    def _recording(self) -> Iterator[None]:
        recorder = GradSampleModule(self._state.model, loss_reduction="sum")
        try:
            with warnings.catch_warnings():
                # torch remarks on Opacus's hook whenever a first layer's input needs no gradient.
                warnings.filterwarnings("ignore", "Full backward hook is firing")
                yield
        finally:
            recorder.to_standard_module()
            for layer in self._state.model.modules():  # What a failed step may have left.
                vars(layer).pop("activations", None)
                vars(layer).pop("max_batch_len", None)

    @contextmanager
    def _buffers_guarded(self) -> Iterator[None]:
        """Noise covers gradients only, so a buffer must not learn anything from the data."""
        before = self._state.read(self._state.buffers)
        yield
        for name, after in self._state.read(self._state.buffers).items():
            if after.tobytes() != before[name].tobytes():
                raise InputError(f"{_REFUSAL}: training changes its buffer {name!r}, without noise")


def _take_gradients(parameter: Any, records: int) -> Tensor:
    """One row for each record."""
    recorded, whole = parameter.grad_sample, parameter.grad
    parameter.grad_sample = parameter.grad = None
    if records == 1 and whole is not None:
        return torch.reshape(whole, (1, -1)).float()
    if whole is None:
        return torch.zeros(records, parameter.numel(), device=parameter.device)
    if not isinstance(recorded, Tensor) or len(recorded) != records:
        raise InputError(
            f"{_REFUSAL}: Opacus cannot tell the records' gradients apart. Each layer must be "
            "called as a module, on inputs whose first dimension is the batch"
        )
    return recorded.reshape(records, -1).float()
