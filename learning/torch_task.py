"""A task made from a torch model and each client's data set."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from dppfl.learning.torch_batches import Collate, Data, batches, count_examples, move
from dppfl.learning.torch_objectives import Loss, Metric, batch_loss, score_batches
from dppfl.learning.torch_optimizer import (
    DEFAULT_MAX_GRADIENT_NORM,
    SCHEDULES,
    MakeOptimizer,
    Recipe,
    RoundOptimizer,
    Schedule,
    default_optimizer,
    proximal_term,
)
from dppfl.learning.torch_random import seeded
from dppfl.learning.torch_state import ModelState
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context, Weights
from dppfl.schemas.task_settings import PrivacySettings

if TYPE_CHECKING:
    from dppfl.learning.private_training import PrivateTraining

# Scoring keeps no activations for a backward pass, so more examples fit.
SCORING_BATCH_FACTOR = 4


class TorchTask:
    """Federates the model `make_model()`, which client `index` trains on `client_dataset(index)`.

    With no other argument it is a classifier: cross-entropy, one epoch of SGD a round, accuracy.

    Args:
        validation: Data that every party scores on. `test` is only reported; `holdout` is for the
            cohort gate, and clients do not hold it.
        steps: Batches a round, in place of whole `epochs`.
        loss: `loss(outputs, targets)`.
        metric: `metric(outputs, targets)` over the whole data set; higher is better.
        optimizer: `optimizer(parameters)`, made anew each round. `learning_rate` replaces its rate.
        schedule: "constant", "cosine", "linear", or a function from the run's progress (0 to 1)
            to a factor on the learning rate.
        step: `step(model, batch)` returns the loss of one batch.
        fit: `fit(model, data, context)` replaces a client's whole training loop.
        score: `score(model, data)` replaces the whole scoring loop.
        epsilon: With `delta`, each client's budget of differential privacy. `clip_norm` bounds one
            record's gradient.
        seed: Fixes what `make_model` and `client_dataset` draw from the global generators.
    """

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        client_dataset: Callable[[int], Data] | Sequence[Data],
        validation: Data | None = None,
        *,
        test: Data | None = None,
        holdout: Data | None = None,
        epochs: int = 1,
        steps: int | None = None,
        batch_size: int = 32,
        collate: Collate | None = None,
        loss: Loss | None = None,
        metric: Metric | None = None,
        optimizer: MakeOptimizer | None = None,
        learning_rate: float | None = None,
        schedule: str | Schedule = "constant",
        step: Callable[[nn.Module, Any], Tensor] | None = None,
        fit: Callable[[nn.Module, Data, Context], object] | None = None,
        score: Callable[[nn.Module, Data], float] | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        clip_norm: float | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(make_model, nn.Module):
            make_model = partial(copy.deepcopy, make_model)
        if isinstance(client_dataset, Sequence):
            client_dataset = client_dataset.__getitem__
        _require_functions(make_model=make_model, client_dataset=client_dataset, loss=loss)
        _require_functions(metric=metric, optimizer=optimizer, step=step, fit=fit, score=score)
        _require_counts(epochs=epochs, steps=steps, batch_size=batch_size)
        chosen_epochs = None if epochs == 1 else epochs
        _refuse_ignored("steps", steps, epochs=chosen_epochs)
        _refuse_ignored("step", step, loss=loss)
        _refuse_ignored("score", score, metric=metric)
        _refuse_ignored(
            "fit",
            fit,
            loss=loss,
            step=step,
            optimizer=optimizer,
            learning_rate=learning_rate,
            epochs=chosen_epochs,
            steps=steps,
            schedule=None if schedule == "constant" else schedule,
        )
        for name, data in (("validation", validation), ("test", test), ("holdout", holdout)):
            if data is not None:
                _require_examples(f"`{name}`", data)

        self._make_model, self._make_dataset = make_model, client_dataset
        self._datasets: dict[int, Data] = {}
        self._validation, self._test, self._holdout = validation, test, holdout
        self._epochs, self._steps = epochs, steps
        self._batch_size, self._collate = batch_size, collate
        self._loss, self._metric = loss, metric
        self._step, self._fit, self._own_score = step, fit, score
        self._recipe = _recipe(optimizer, learning_rate, schedule)
        self._device = _device(device)
        self._seed = seed
        self._private: PrivateTraining | None = None
        budget = {"epsilon": epsilon, "delta": delta, "clip_norm": clip_norm}
        if given := {name: float(value) for name, value in budget.items() if value is not None}:
            try:
                self.use_privacy(msgspec.convert(given, PrivacySettings))
            except msgspec.ValidationError as error:
                raise InputError(f"wrong privacy budget: {error}") from error

    def initial_weights(self) -> Weights:
        return {name: array.copy() for name, array in self._state.initial.items()}

    def train(self, weights: Weights, context: Context) -> Weights:
        state, data = self._state, self.client_dataset(context.client)
        state.load(weights)
        state.start_training()
        if self._private is not None:
            self._private.train(state, data, self._optimizer(context), context)
        else:
            with (
                seeded(context.seed, self._device),
                proximal_term(state.trainable, context.proximal_mu),
                torch.enable_grad(),
            ):
                (self._fit or self._run_epochs)(state.model, data, context)
        state.require_constants_unchanged()
        return state.read(state.federated)

    def evaluate(self, weights: Weights) -> float | None:
        return self._score(weights, self._validation)

    def test_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._test)

    def holdout_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._holdout)

    def samples(self, client: int) -> int:
        return count_examples(self.client_dataset(client))

    def buffers(self) -> list[str]:
        return self._state.buffers

    def frozen_weights(self) -> Weights:
        return self._state.read(self._state.frozen)

    def describe(self) -> str:
        model = self._state.model
        trained = sum(parameter.numel() for parameter in self._state.trainable)
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
        return (
            f"{type(model).__name__} on {self._device}: {trained:,} parameters train"
            + (f", {frozen:,} are frozen" if frozen else "")
            + self._describe_privacy()
        )

    def check_client(self, client: int) -> None:
        data = self.client_dataset(client)
        if self._private is not None:
            self._private.check(self._state, data)

    def use_privacy(self, settings: PrivacySettings) -> None:
        if self._private is not None:
            if self._private.settings == settings:
                return
            raise InputError("`privacy` differs from the task's own `epsilon` and `delta`: set one")
        _refuse_ignored("fit", self._fit, epsilon=settings.epsilon)
        try:
            from dppfl.learning.private_training import PrivateTraining
        except ModuleNotFoundError as error:
            raise InputError(
                f"differential privacy needs {error.name}: install the extra, dppfl[privacy]"
            ) from error
        private = PrivateTraining(
            settings,
            epochs=self._epochs,
            steps=self._steps,
            batch_size=self._batch_size,
            collate=self._collate,
            loss=self._loss,
            step=self._step,
        )
        private.check_model(self._state)
        self._private = private

    def privacy_spent(self, context: Context) -> tuple[float, float] | None:
        return None if self._private is None else self._private.spent(context)

    def privacy_order(self, context: Context) -> int | None:
        return None if self._private is None else self._private.order(context)

    def client_dataset(self, client: int) -> Data:
        """Asked of the user's function once, and only where that client trains."""
        if client not in self._datasets:
            with seeded(self._seed + 1 + client, self._device):
                data = self._make_dataset(client)
            _require_examples(f"`client_dataset({client})`", data)
            self._datasets[client] = data
        return self._datasets[client]

    @cached_property
    def _state(self) -> ModelState:
        with seeded(self._seed, self._device):
            model = self._make_model()
        if not isinstance(model, nn.Module):
            raise InputError(f"`make_model` returned {type(model).__name__}, not a torch module")
        return ModelState(model.to(self._device))

    def _describe_privacy(self) -> str:
        if self._private is None:
            return ""
        settings = self._private.settings
        return f"; DP-SGD with ε = {settings.epsilon:g}, δ = {settings.delta:g}"

    def _optimizer(self, context: Context) -> RoundOptimizer:
        progress = min(context.committed / context.rounds, 1)
        return RoundOptimizer(self._recipe, self._state.trainable, progress)

    def _run_epochs(self, model: nn.Module, data: Data, context: Context) -> None:
        optimizer = self._optimizer(context)
        step = self._step or partial(batch_loss, loss=self._loss)
        passes = range(self._epochs) if self._steps is None else itertools.count()
        stream = (
            each for _ in passes for each in self._batches(data, self._batch_size, shuffle=True)
        )
        for batch in itertools.islice(stream, self._steps):
            step(model, batch).backward()  # type: ignore[no-untyped-call]
            optimizer.step()

    def _score(self, weights: Weights, data: Data | None) -> float | None:
        if data is None:
            return None
        self._state.load(weights)
        model = self._state.model.eval()
        with seeded(self._seed, self._device), torch.no_grad():
            if self._own_score is not None:
                return float(self._own_score(model, data))
            size = self._batch_size * SCORING_BATCH_FACTOR
            return score_batches(model, self._batches(data, size, shuffle=False), self._metric)

    def _batches(self, data: Data, size: int, *, shuffle: bool) -> Iterator[Any]:
        device, dtype = self._state.device, self._state.dtype
        # A 16-bit model needs 16-bit inputs, but rounding the targets would change the problem.
        exact_targets = dtype in (torch.float16, torch.bfloat16) and self._step is None
        empty = True
        for batch in batches(data, size, self._collate, shuffle=shuffle):
            empty = False
            moved = move(batch, device, dtype)
            if exact_targets and isinstance(batch, tuple | list):
                moved = [*moved[:-1], move(batch[-1], device, torch.float32)]
            yield moved
        if empty:
            raise InputError("the data gave no batch: it is used up, or `drop_last` drops it all")


def _recipe(
    optimizer: MakeOptimizer | None, learning_rate: float | None, schedule: str | Schedule
) -> Recipe:
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise InputError(f"`learning_rate` must be above 0, not {learning_rate!r}")
    if not callable(schedule) and schedule not in SCHEDULES:
        raise InputError(
            f"`schedule` must be a function or one of {', '.join(SCHEDULES)}, not {schedule!r}"
        )
    return Recipe(
        optimizer or default_optimizer,
        learning_rate,
        schedule if callable(schedule) else SCHEDULES[schedule],
        DEFAULT_MAX_GRADIENT_NORM if optimizer is None else None,
    )


def _device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"`device` {name!r} cannot be used: {error}") from error


def _require_functions(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not callable(value):
            raise InputError(f"`{name}` must be a function, not {type(value).__name__}")


def _require_counts(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"`{name}` must be a whole number above 0, not {value!r}")


def _refuse_ignored(name: str, value: object, **replaced: object) -> None:
    for other, other_value in replaced.items():
        if value is not None and other_value is not None:
            raise InputError(f"`{other}` cannot be combined with `{name}`, which would ignore it")


def _require_examples(name: str, data: Any) -> None:
    if isinstance(data, tuple) and len(data) == 2 and all(hasattr(part, "shape") for part in data):
        raise InputError(f"{name} is a pair of arrays: wrap them in torch's TensorDataset")
    if not (isinstance(data, DataLoader) or hasattr(data, "__getitem__")):
        raise InputError(f"{name} must be a Dataset or a DataLoader, not {type(data).__name__}")
    if count_examples(data) == 0:
        raise InputError(f"{name} is empty")
