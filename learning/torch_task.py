"""A task made from a torch model and each client's data set."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dppfl.learning.torch_batches import Collate, Data, batches, count_examples, move
from dppfl.learning.torch_objectives import classification_loss, default_score, predictions
from dppfl.learning.torch_state import ModelState
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context, Weights

Schedule = Callable[[float], float]

_SCHEDULES: dict[str, Schedule] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}
_HALF_PRECISION = (torch.float16, torch.bfloat16)


class TorchTask:
    """Federates `make_model()`, where client `index` trains on `client_dataset(index)`."""

    def __init__(
        self,
        make_model: Callable[[], nn.Module],
        client_dataset: Callable[[int], Data],
        validation: Data | None = None,
        *,
        test: Data | None = None,
        holdout: Data | None = None,
        epochs: int = 1,
        batch_size: int = 32,
        loss: Callable[[Any, Any], Tensor] | None = None,
        optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        schedule: Literal["constant", "cosine", "linear"] | Schedule = "constant",
        metric: Callable[[Tensor, Tensor], float | Tensor] | None = None,
        step: Callable[[nn.Module, Any], Tensor] | None = None,
        collate: Collate | None = None,
        device: str | torch.device | None = None,
        seed: int = 0,
    ) -> None:
        self._make_model = make_model
        self._client_dataset = client_dataset
        self._validation, self._test, self._holdout = validation, test, holdout
        self._epochs, self._batch_size = epochs, batch_size
        self._loss, self._metric, self._step = loss, metric, step
        self._make_optimizer = optimizer or partial(torch.optim.SGD, lr=0.05, momentum=0.9)
        self._schedule = _SCHEDULES[schedule] if isinstance(schedule, str) else schedule
        self._collate = collate
        self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self._seed = seed

    def initial_weights(self) -> Weights:
        return {name: array.copy() for name, array in self._initial.items()}

    def buffers(self) -> list[str]:
        return self._state.buffers

    def frozen_weights(self) -> Weights:
        return self._state.read(self._state.frozen)

    def samples(self, client: int) -> int:
        return count_examples(self._client_dataset(client))

    def evaluate(self, weights: Weights) -> float | None:
        return self._score(weights, self._validation)

    def test_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._test)

    def holdout_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._holdout)

    def train(self, weights: Weights, context: Context) -> Weights:
        state = self._state
        state.load(weights)
        state.start_training()
        data = self._client_dataset(context.client)
        with _seeded(context.seed, self._device):
            optimizer = self._make_optimizer(state.trainable)
            for group in optimizer.param_groups:
                group["lr"] *= self._schedule(context.committed / context.rounds)
            for _ in range(self._epochs):
                for batch in batches(data, self._batch_size, self._collate, shuffle=True):
                    optimizer.zero_grad()
                    self._batch_loss(move(batch, self._device)).backward()
                    optimizer.step()
        state.require_constants_unchanged()
        return state.read(state.federated)

    @cached_property
    def _state(self) -> ModelState:
        with _seeded(self._seed, self._device):
            state = ModelState(self._make_model().to(self._device))
        self.__dict__["_initial"] = state.read(state.federated)
        return state

    @cached_property
    def _initial(self) -> Weights:
        return self._state.read(self._state.federated)

    def _batch_loss(self, batch: Any) -> Tensor:
        if self._step is not None:
            return self._step(self._state.model, batch)
        return (self._loss or classification_loss)(self._state.model(batch[0]), batch[1])

    def _score(self, weights: Weights, data: Data | None) -> float | None:
        if data is None:
            return None
        self._state.load(weights)
        model = self._state.model.eval()
        with torch.no_grad():
            pairs = [
                (predictions(model(x), y), y) for x, y in batches(data, 256, None, shuffle=False)
            ]
        return default_score(*map(torch.cat, zip(*pairs, strict=True)))


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed every generator that a model or a transform may draw from, and restore them after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        (torch.manual_seed if devices else torch.default_generator.manual_seed)(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
