"""From sealed uploads and mask sums to the next model. Committer and audit both run this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppfl.protocol.contract.state import State
from dppfl.protocol.model import VARIANCE_ENDINGS, Model, is_whole
from dppfl.protocol.secure_sum.field import PASSING, Field, FieldSum, Words, scratch
from dppfl.protocol.secure_sum.vectors import (
    ForEach,
    VectorSource,
    VectorWriter,
    in_order,
    read_whole,
)
from dppfl.schemas.wire.primitives import VectorRef, chunk_count
from dppfl.schemas.wire.rules import ServerStep

Moments = NDArray[np.float32]  # One row for each quantity that the server optimiser remembers.
_MOMENT_ROWS = {"average": 0, "momentum": 1, "adam": 2}


class NonzeroCheckError(Exception):
    """The zero coordinates did not come out zero: some mask or share did not cancel."""


@dataclass(frozen=True)
class Pool:
    """Clients whose sum is unmasked together."""

    clients: tuple[str, ...]
    uploads: tuple[VectorRef, ...]
    mask_sums: tuple[VectorRef, ...]

    @property
    def vectors(self) -> tuple[VectorRef, ...]:
        return self.uploads + self.mask_sums

    def unmask(self, field: Field, source: VectorSource, chunk: int) -> Words:
        """One chunk of S = Z − R."""
        total = FieldSum(field, self.uploads[0].chunk_size(chunk) // field.word.itemsize)
        for upload in self.uploads:
            total.add(source.read(upload, chunk).view(field.word))
        for mask_sum in self.mask_sums:
            total.subtract(source.read(mask_sum, chunk).view(field.word))
        return total.result()


@dataclass(frozen=True)
class Aggregate:
    sums: tuple[VectorRef, ...]
    model: Model
    moments: Moments | None


def moments_bytes(state: State) -> int:
    return 4 * _MOMENT_ROWS[state.rules.server.optimizer] * state.layout.parameters


def load_moments(state: State, source: VectorSource) -> Moments | None:
    """A fresh copy of the server optimiser's state before the current round."""
    if not (size := moments_bytes(state)):
        return None
    stored = state.standing.moments
    data = read_whole(source, stored) if stored else np.zeros(size, np.uint8)
    return data.view(np.float32).reshape(-1, state.layout.parameters)


def aggregate(
    state: State,
    pools: Sequence[Pool],
    accepted: Sequence[bool],
    base: Model,
    source: VectorSource,
    *,
    owner: str,
    step: ServerStep | None = None,
    each: ForEach = in_order,
) -> Aggregate:
    """Unmask every pool, and move the model by the mean update of the accepted ones."""
    layout, encoding, field = state.layout, state.encoding, state.encoding.field
    moments = None if step else load_moments(state, source)
    step = step or state.rules.server
    counted = [
        name for pool, ok in zip(pools, accepted, strict=True) if ok for name in pool.clients
    ]
    divisor = encoding.scale * state.total_weight(tuple(counted))
    sums = [VectorWriter(state.round.number, owner, state.vector_bytes) for _ in pools]
    model = Model(layout) if counted else base

    def advance_chunk(chunk: int) -> None:
        start, length = layout.chunk_range(field, chunk)
        total = scratch("total", field.signed_word, length)
        total.fill(0)
        for pool, ok, writer in zip(pools, accepted, sums, strict=True):
            words = pool.unmask(field, source, chunk)
            writer.write(chunk, words)
            if not ok:
                continue
            if words[max(0, layout.parameters - start) :].any():
                raise NonzeroCheckError
            total += field.centred(words)
        if not counted:
            return
        mean = np.divide(total, divisor, out=scratch(PASSING, np.float64, length))
        for index, part, place in layout.pieces(start, length):
            change = mean[place]
            if not layout.tensors[index].buffer:
                span = slice(start + place.start, start + place.stop)
                _server_step(step, change, None if moments is None else moments[:, span])
            new = model.flat[index][part]
            _move(base.flat[index][part], change, new)
            if layout.tensors[index].name.endswith(VARIANCE_ENDINGS):
                new[new < 0] = 0  # Rounding can overshoot a variance that is nearly 0.

    each(advance_chunk, chunk_count(state.vector_bytes))
    return Aggregate(tuple(writer.finish() for writer in sums), model, moments)


def _server_step(step: ServerStep, change: NDArray[np.float64], moments: Moments | None) -> None:
    """Turn the mean update into the model's change, in place.

    Only +, −, ×, ÷ and the square root appear, since IEEE 754 fixes their results on every
    machine. So Adam is FedAdam (Reddi et al., 2021), which has no bias correction.
    """
    if moments is not None:
        first = moments[0].astype(np.float64) * step.momentum
        if step.optimizer == "momentum":
            change += first
            moments[0] = change
        else:
            first += (1 - step.momentum) * change
            second = moments[1].astype(np.float64) * step.second_momentum
            second += (1 - step.second_momentum) * (change * change)
            moments[0], moments[1] = first, second
            np.divide(first, np.sqrt(second) + step.epsilon, out=change)
    rate = step.learning_rate or (0.01 if step.optimizer == "adam" else 1.0)
    if rate != 1:
        change *= rate


def _move(old: NDArray[Any], change: NDArray[np.float64], new: NDArray[Any]) -> None:
    if is_whole(old.dtype):
        new[:] = old.astype(np.int64) + np.rint(change).astype(np.int64)
    else:
        change += old
        new[:] = change
