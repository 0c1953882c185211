"""A torch task's arguments as plain values, the same in every process, for a resumed run."""

import dis
import inspect
import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from blake3 import blake3
from torch import Tensor, nn
from torch.optim import Optimizer

from dppfl.learning.torch.state.snapshot import is_library
from dppfl.learning.torch.training.optimizer import Schedule
from dppfl.learning.torch.training.proximal import parameters_of

Plain = str | float | bool | None

# These choose how or where the same result is computed.
_NOT_SETTINGS = {
    *("params", "param_names", "foreach", "fused", "capturable", "differentiable"),
    *("training", "device", "device_ids", "output_device", "src_device_obj"),
}
_LONGEST_LIST = 32
_LARGEST_RATE = 100  # Larger floats are mostly readings of a clock.


def plain_name(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def function_settings(name: str, function: object) -> dict[str, Plain]:
    """Its name, and the plain values that a partial, a module or a closure was made with."""
    if function is None:
        return {name: None}
    arguments: dict[Any, Any] = {}
    if isinstance(function, partial):
        arguments = dict(enumerate(function.args)) | function.keywords
    elif isinstance(function, nn.Module):
        arguments = vars(function) | dict(function.named_buffers())
    elif isinstance(function, FunctionType) and not is_library(function.__module__ or ""):
        arguments = _rates_of(function)
    return {name: plain_name(function)} | {f"{name}.{k}": v for k, v in _plain_items(arguments)}


def _rates_of(function: FunctionType) -> dict[str, float]:
    """The floats among its defaults and the variables that it reads but never sets.

    Whole numbers are left out, since so many are counters, ports or a limit for one sitting.
    """
    found = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    with suppress(ValueError):  # A variable that is not assigned yet.
        found |= inspect.getclosurevars(function).nonlocals
    code = list(dis.get_instructions(function))
    found |= {
        each.argval: function.__globals__.get(each.argval)
        for each in code
        if each.opname == "LOAD_GLOBAL"
    }
    written = {each.argval for each in code if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, float) and abs(value) <= _LARGEST_RATE and name not in written
    }


def schedule_settings(schedule: str | Schedule) -> dict[str, Plain]:
    """A function is known by some of its values, since a lambda has no name."""
    if isinstance(schedule, str):
        return {"schedule": schedule}
    return {"schedule": " ".join(f"{float(schedule(eighths / 8)):.5g}" for eighths in range(8))}


def optimizer_settings(optimizer: Optimizer, learning_rate: float | None) -> dict[str, Plain]:
    """Defaults are left out, since each release of torch adds some."""
    usual = {n: p.default for n, p in inspect.signature(type(optimizer)).parameters.items()}
    found: dict[str, Plain] = {"optimizer": type(optimizer).__name__}
    torchs_own = type(optimizer).__module__.startswith("torch.")
    several = len(optimizer.param_groups) > 1
    for index, group in enumerate(optimizer.param_groups):
        prefix = f"optimizer.{index}" if several else "optimizer"
        for key, value in _plain_items(group):
            if key == "lr":
                found[f"{prefix}.lr" if several else "learning_rate"] = (
                    _plain(learning_rate) or value
                )
            elif value != _plain(usual[key]) if key in usual else not torchs_own:
                found[f"{prefix}.{key}"] = value
    return found | {"optimizer.tensors": len(parameters_of(optimizer))}


def structure_digest(model: nn.Module) -> str:
    """Of the layers' kinds and numbers. Only torch's own layers are trusted to hold no path."""
    hasher = blake3()
    for name, layer in model.named_modules():
        own = type(layer).__module__.startswith("torch.nn.")
        attributes = {k: v for k, v in vars(layer).items() if not isinstance(v, Tensor)}
        kept = [(k, v) for k, v in _plain_items(attributes) if own or _is_numeric(attributes[k])]
        kind = getattr(layer, "original_name", type(layer).__name__)  # TorchScript's own name.
        hasher.update(repr((name, kind, sorted(kept))).encode())
    return hasher.hexdigest(8)


def _plain_items(values: dict[Any, Any]) -> Iterator[tuple[Any, Plain]]:
    for key, value in values.items():
        public = key not in _NOT_SETTINGS and not str(key).startswith("_")
        if public and (plain := _plain(value)) is not None:
            yield key, plain


def _plain(value: Any) -> Plain:
    if isinstance(value, Tensor) and value.numel() <= _LONGEST_LIST:
        # Rounded, since a computed weight may differ in its last digit between processors.
        return " ".join(f"{each:.5g}" for each in value.flatten().tolist())
    if isinstance(value, tuple | list):
        return repr(list(value)) if _is_numeric(value) else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int) else None


def _is_numeric(value: object) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= _LONGEST_LIST and all(map(_is_numeric, value))
    return isinstance(value, int | float)
