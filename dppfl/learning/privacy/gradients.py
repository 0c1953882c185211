"""Each record's own gradient.

A record goes through `collate`, the model and the loss in a batch that holds no other, and what it
leaves in them is undone. So whatever they compute, its gradient cannot depend on other records.
"""

import random
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.data import Dataset, default_collate

from dppfl.learning.privacy.clipping import GradientRows, as_rows, norms_of
from dppfl.learning.privacy.rewind import Rewind
from dppfl.learning.privacy.vmap import CannotMapError, mapped_gradients, stackable_groups
from dppfl.learning.torch.data.batches import Batching
from dppfl.learning.torch.data.labels import Labels
from dppfl.learning.torch.state.isolated_model import objects_of
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.learning.torch.training.objectives import Loss, batch_loss
from dppfl.learning.torch.training.trainer import Step

# The most values that gradients side by side may hold. A CPU is quickest while they fit its cache.
CPU_VALUES, ACCELERATOR_VALUES = 2**21, 2**26


@dataclass(frozen=True)
class Objective:
    """The user's arguments that turn records into a loss."""

    batching: Batching
    loss: Loss | None
    step: Step | None
    labels: Labels | None  # As the common data has them: one record must not decide for all.


@dataclass(frozen=True)
class Method:
    side_by_side: bool = False  # Under torch.func.vmap, which is quicker.
    twice: bool = False  # A model that calls squeeze() needs a batch of two: a record and its copy.


class RecordGradients:
    """At the weights that the model has when this is made."""

    def __init__(self, state: ModelState, objective: Objective, method: Method) -> None:
        self._state, self._objective, self._method = state, objective, method
        self._model = Rewind({"": state.model, **dict(objects_of("step", objective.step))})
        self._loss = Rewind(dict(objects_of("loss", objective.loss)))
        self._collate = Rewind(dict(objects_of("collate", objective.batching.collate)))
        values = CPU_VALUES if state.device.type == "cpu" else ACCELERATOR_VALUES
        fitting = values // sum(parameter.numel() for parameter in state.trainable)
        self.at_once = max(1, min(objective.batching.size, fitting))
        self.reached_model = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.settle()

    def of_batch(
        self, data: Dataset[Any], indices: Sequence[int], errors: Counter[str]
    ) -> Iterator[GradientRows]:
        """A record that raises an error is left out: a failed update would reveal it."""
        size = self.at_once if self._method.side_by_side else 1
        for start in range(0, len(indices), size):
            batches = []
            for index in indices[start : start + size]:
                try:
                    batches.append(self.collated(data[index]))
                except Exception as error:
                    errors[describe(error)] += 1
            for group in stackable_groups(batches):
                yield from self._of_group(group, errors)

    def of_examples(self, *examples: Any) -> GradientRows:
        return self.alone(self.collated(*examples))

    def collated(self, *examples: Any) -> Any:
        """A record as a batch of its own. It is a copy, which may be changed in place."""
        if (collate := self._objective.batching.collate) is None:
            return default_collate([*examples] * (1 + self._method.twice))
        with self._collate:
            return _copied(collate(_copied([*examples])))

    def alone(self, batch: Any) -> GradientRows:
        with self.passing(batch) as rows:
            return rows

    @contextmanager
    def passing(self, batch: Any) -> Iterator[GradientRows]:
        """Its gradient by plain autograd. Within the block, the model is as the record left it."""
        with self._model, self._loss:
            yield self._by_autograd(batch)

    def side_by_side(
        self, batches: list[Any], randomness: Literal["different", "same"] = "different"
    ) -> GradientRows:
        """The same as `alone` gives for each, or an error."""
        state, objective = self._state, self._objective
        stacked = pytree.tree_map(lambda *leaves: torch.stack(leaves), *batches)
        stacked = objective.batching.placed(stacked, state)
        with self._model, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            draws = _draws_outside_torch()
            gradients = mapped_gradients(
                state.model, stacked, self._loss_of, objective.loss is None, randomness
            )
            if _draws_outside_torch() != draws:
                raise CannotMapError("all records got the same random numbers")
        return [as_rows(gradients[parameter], len(batches)) for parameter in state.trainable]

    def settle(self) -> bool:
        """Call it after a batch. If it says no, records may have seen each other's traces."""
        settled = [each.settle() for each in (self._model, self._loss, self._collate)]
        return all(settled)

    def _of_group(self, batches: list[Any], errors: Counter[str]) -> Iterator[GradientRows]:
        if len(batches) > 1:
            with suppress(Exception):
                yield self.side_by_side(batches)
                return
        for batch in batches:
            try:
                yield self.alone(batch)
            except Exception as error:
                errors[describe(error)] += 1

    def _by_autograd(self, batch: Any) -> GradientRows:
        state, step = self._state, self._objective.step or self._batch_loss
        batch = self._objective.batching.placed(batch, state)
        loss = step(state.model, batch)
        if not isinstance(loss, int | float) and loss.requires_grad:
            loss.backward()  # type: ignore[no-untyped-call]
        self.reached_model |= any(each.grad is not None for each in state.trainable)
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in state.trainable)
        return [as_rows(gradient, 1) for gradient in gradients]

    def _batch_loss(self, model: Any, batch: Any) -> Tensor:
        loss = self._objective.loss
        if loss is not None and self._method.twice:
            model = partial(_first_half_of_outputs, model)
            batch = [*batch[:-1], _first_half(batch[-1])]
        return batch_loss(model, batch, loss, self._objective.labels)

    def _loss_of(self, outputs: Any, targets: Any) -> Tensor:
        with self._loss:
            loss = self._batch_loss(lambda _: outputs, (None, targets))
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
        return loss


def agree(first: GradientRows, second: GradientRows, dtype: torch.dtype | None) -> bool:
    """Whether each record's gradients differ by rounding at most, or are both not finite."""
    tolerance = max(1e-3, torch.finfo(dtype or torch.float32).eps ** 0.5)
    gaps = norms_of([one - other for one, other in zip(first, second, strict=True)])
    sizes, other_sizes = norms_of(first), norms_of(second)
    close = gaps <= tolerance * sizes + 1e-7
    return bool(close.where(sizes.isfinite(), ~other_sizes.isfinite()).all())


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _first_half(value: Any) -> Any:
    """So that a loss which sums does not count the copy."""
    return pytree.tree_map_only(Tensor, lambda x: x[: len(x) // 2] if x.ndim else x, value)


def _first_half_of_outputs(model: nn.Module, /, *inputs: Any, **named: Any) -> Any:
    return _first_half(model(*inputs, **named))


def _copied(value: Any) -> Any:
    def copy(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.clone()
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return pytree.tree_map(copy, value)


def _draws_outside_torch() -> object:
    _, keys, *place = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), place
