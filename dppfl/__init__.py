"""Federated learning with private updates and a log that anyone can recompute."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dppfl.api import run
    from dppfl.learning.torch.task import TorchTask
    from dppfl.results import Result, RoundResult
    from dppfl.schemas.errors import DppflError, InputError, RunError
    from dppfl.schemas.task import Context, Task

__all__ = [
    "Context",
    "DppflError",
    "InputError",
    "Result",
    "RoundResult",
    "RunError",
    "Task",
    "TorchTask",
    "run",
]

# Imported on first use, so that the command line starts at once and torch loads only to train.
_HOMES = {
    "api": ("run",),
    "learning.torch.task": ("TorchTask",),
    "results": ("Result", "RoundResult"),
    "schemas.errors": ("DppflError", "InputError", "RunError"),
    "schemas.task": ("Context", "Task"),
}


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"dppfl.{module}"), name)
    raise AttributeError(f"module 'dppfl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
