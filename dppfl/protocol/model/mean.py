"""From the sum of the encoded updates to their mean, and by the server step to the next model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppfl.protocol.model.layout import VARIANCE_ENDINGS, Model, is_whole
from dppfl.protocol.secure_sum.field import PASSING, scratch
from dppfl.protocol.secure_sum.parts import runs_within
from dppfl.protocol.secure_sum.sums import TakeSum
from dppfl.schemas.wire.rules import ServerStep

Moments = NDArray[np.float32]  # One row for each quantity that the server optimiser remembers.
MOMENT_ROWS = {"average": 0, "momentum": 1, "adam": 2}


def step_by_mean(
    base: Model, model: Model, divisors: Sequence[float], step: ServerStep, moments: Moments | None
) -> TakeSum:
    """Fills `model` with `base`, moved by each part's sum over its divisor. Updates `moments`."""
    layout = base.layout

    def take(start: int, total: NDArray[Any]) -> None:
        mean = scratch(PASSING, np.float64, len(total))
        for place, run_part in runs_within(layout.runs, start, len(total)):
            np.divide(total[place], divisors[run_part], out=mean[place])
        for index, part, place in layout.pieces(start, len(total)):
            change = mean[place]
            if not layout.tensors[index].buffer:
                span = slice(start + place.start, start + place.stop)
                _server_step(step, change, None if moments is None else moments[:, span])
            new = model.flat[index][part]
            _move(base.flat[index][part], change, new)
            if layout.tensors[index].name.endswith(VARIANCE_ENDINGS):
                new[new < 0] = 0  # Rounding can overshoot a variance that is nearly 0.

    return take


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
