"""A model as one block of bytes, and its tensors as one flat run of coordinates."""

import bisect
import importlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from typing import Any, get_args

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppfl.protocol.secure_sum.parts import Run
from dppfl.protocol.secure_sum.vectors import Bytes
from dppfl.schemas import limits
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights
from dppfl.schemas.wire.envelope import pack
from dppfl.schemas.wire.primitives import Dtype, TensorSpec

_ALIGNMENT = 8
VARIANCE_ENDINGS = ("running_var", "moving_variance")
_BUFFER_ENDINGS = ("running_mean", "moving_mean", *VARIANCE_ENDINGS)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        # This teaches NumPy the name. At the top, it would double every command's start-up time.
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def is_whole(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biu"


class Part(StrEnum):
    """Tensors whose changes are alike enough to share a length and a scale."""

    PARAMETERS = "parameters"
    BUFFERS = "buffers"
    INTEGERS = "integers"


class Layout:
    """Where each tensor lies among a model's bytes and among a vector's coordinates."""

    def __init__(self, tensors: Sequence[TensorSpec]) -> None:
        self.tensors = tuple(tensors)
        self.dtypes = [numpy_dtype(tensor.dtype) for tensor in tensors]
        self.starts = [0, *itertools.accumulate(tensor.length for tensor in tensors)]
        sizes = (t.length * dtype.itemsize for t, dtype in zip(tensors, self.dtypes, strict=True))
        self.offsets = [0, *itertools.accumulate(size + -size % _ALIGNMENT for size in sizes)]
        self.parameters, self.model_bytes = self.starts[-1], self.offsets[-1]
        self.kinds = [
            Part.INTEGERS if is_whole(dtype) else Part.BUFFERS if t.buffer else Part.PARAMETERS
            for t, dtype in zip(tensors, self.dtypes, strict=True)
        ]
        values = dict.fromkeys(Part, 0)
        for tensor, kind in zip(tensors, self.kinds, strict=True):
            values[kind] += tensor.length
        self.parts = {part: count for part, count in values.items() if count}  # With their sizes.

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """Where each of `parts` lies among the coordinates."""
        runs: list[Run] = []
        for kind, (start, stop) in zip(self.kinds, itertools.pairwise(self.starts), strict=True):
            if start < stop:
                part = list(self.parts).index(kind)
                runs.append((runs.pop()[0] if runs and runs[-1][2] == part else start, stop, part))
        return tuple(runs)

    @classmethod
    def of(cls, weights: Weights, buffers: Collection[str] = ()) -> "Layout":
        """The layout of a task's initial weights, which must be fit to train."""
        if not isinstance(weights, Mapping) or not 0 < len(weights) <= limits.MAX_TENSORS:
            raise InputError(
                f"initial_weights() must return a dict of 1 to {limits.MAX_TENSORS:,} NumPy arrays"
            )
        layout = cls([_spec(name, tensor, name in buffers) for name, tensor in weights.items()])
        if not 0 < layout.parameters <= limits.MAX_PARAMETERS:
            raise InputError(
                f"the model has {layout.parameters:,} parameters;"
                f" it needs 1 to {limits.MAX_PARAMETERS:,}"
            )
        return layout

    def pieces(self, start: int, length: int) -> Iterator[tuple[int, slice, slice]]:
        """For each tensor in a range: its index, its part in the range, and where that lies."""
        stop = start + length
        index = bisect.bisect_right(self.starts, start) - 1
        while index < len(self.tensors) and self.starts[index] < stop:
            first = self.starts[index]
            low, high = max(start, first), min(stop, self.starts[index + 1])
            if low < high:
                yield index, slice(low - first, high - first), slice(low - start, high - start)
            index += 1


def _spec(name: object, tensor: object, buffer: bool) -> TensorSpec:
    if not isinstance(name, str) or not 0 < len(name) <= 1024 or name == "__metadata__":
        raise InputError(f"{name!r:.80} cannot name a tensor")
    if not isinstance(tensor, np.ndarray | np.generic):
        raise InputError(f"tensor {name!r} is a {type(tensor).__name__}, not a NumPy array")
    dtype: Any = tensor.dtype.name
    if dtype not in get_args(Dtype):
        raise InputError(f"tensor {name!r} has dtype {dtype}; use one of {get_args(Dtype)}")
    if not np.isfinite(tensor).all():
        raise InputError(f"tensor {name!r} of the initial model holds NaN or infinity")
    plain = buffer or is_whole(tensor.dtype) or name.endswith(_BUFFER_ENDINGS)
    return TensorSpec(str(name), dtype, tuple(tensor.shape), plain)


class Model:
    def __init__(self, layout: Layout, data: Bytes | None = None) -> None:
        self.layout = layout
        self.data = np.zeros(layout.model_bytes, np.uint8) if data is None else data
        self.flat: list[NDArray[Any]] = [
            np.frombuffer(self.data, dtype, tensor.length, offset)
            for tensor, dtype, offset in zip(
                layout.tensors, layout.dtypes, layout.offsets, strict=False
            )
        ]

    @classmethod
    def of(cls, layout: Layout, weights: Mapping[str, NDArray[Any]]) -> "Model":
        return cls(layout).filled_with(weights)

    def filled_with(self, weights: Mapping[str, NDArray[Any]]) -> "Model":
        for tensor, flat in zip(self.layout.tensors, self.flat, strict=True):
            flat.reshape(tensor.shape)[...] = weights[tensor.name]
        return self

    def weights(self) -> Weights:
        """A copy that the caller may change."""
        return {
            tensor.name: flat.reshape(tensor.shape).copy()
            for tensor, flat in zip(self.layout.tensors, self.flat, strict=True)
        }

    @cached_property
    def extremes(self) -> list[tuple[float, float]]:
        """Each tensor's least and greatest value: NaN if it holds one."""
        with np.errstate(invalid="ignore"):
            return [(float(t.min()), float(t.max())) if len(t) else (0.0, 0.0) for t in self.flat]


def frozen_digest(tensors: Mapping[str, NDArray[Any]]) -> bytes | None:
    if not tensors:
        return None
    hasher = blake3()
    for name, tensor in sorted(tensors.items()):
        hasher.update(pack((name, tensor.dtype.name, tensor.shape)))
        hasher.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return hasher.digest()
