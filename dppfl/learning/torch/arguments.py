"""Checks of TorchTask's arguments: each is used or refused."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import msgspec
import torch
from torch import nn
from torch.utils.data import DataLoader

from dppfl.learning.torch.data.batches import Data, count_examples
from dppfl.learning.torch.settings import plain_name
from dppfl.learning.torch.training.changes import outside_parameter
from dppfl.learning.torch.training.optimizer import (
    DEFAULT_MAX_GRADIENT_NORM,
    SCHEDULES,
    MakeOptimizer,
    Recipe,
    Schedule,
    default_optimizer,
)
from dppfl.schemas.errors import InputError
from dppfl.schemas.limits import MAX_SCORE_NAME_CHARACTERS
from dppfl.schemas.scores import UNNAMED
from dppfl.schemas.settings.task import PrivacySettings


def chosen_recipe(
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


def chosen_device(name: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(
            0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")
        ).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"`device` {name!r} cannot be used: {error}") from error


def require_functions(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None and not callable(value):
            raise InputError(f"`{name}` must be a function, not {type(value).__name__}")


def require_counts(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and (not isinstance(value, int) or value < 1):
            raise InputError(f"`{name}` must be a whole number above 0, not {value!r}")


def refuse_ignored(name: str, value: object, **replaced: object) -> None:
    for other, other_value in replaced.items():
        if value is not None and other_value is not None:
            raise InputError(f"`{other}` cannot be combined with `{name}`, which would ignore it")


def refuse_ignored_by_loader(client: int, data: object, **batching: object) -> None:
    if isinstance(data, DataLoader):
        own = {"batch_size": data.batch_size, "collate": data.collate_fn}
        for name, value in batching.items():
            if value is not None and value != own[name]:
                raise InputError(
                    f"`{name}` would be ignored, since `client_dataset({client})` is a DataLoader, "
                    "which makes its own batches: set it there, or return the Dataset"
                )


def require_examples(name: str, data: Any) -> None:
    if isinstance(data, tuple) and len(data) == 2 and all(hasattr(part, "shape") for part in data):
        raise InputError(f"{name} is a pair of arrays: wrap them in torch's TensorDataset")
    if not (isinstance(data, DataLoader) or hasattr(data, "__getitem__")):
        raise InputError(f"{name} must be a Dataset or a DataLoader, not {type(data).__name__}")
    if count_examples(data) == 0:
        raise InputError(f"{name} is empty")


def listed_dataset(datasets: Sequence[Data], client: int) -> Data:
    if client >= len(datasets):
        raise InputError(
            f"`client_dataset` lists {len(datasets)} data sets, and there are more clients than "
            f"that: set `clients` to {len(datasets)}"
        )
    return datasets[client]


def chosen_seed(seed: int | None) -> int | None:
    if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise InputError(f"`seed` must be a whole number from 0 to 2^63 - 1, not {seed!r}")
    return None if seed is None else int(seed)


def chosen_budget(**budget: float | None) -> PrivacySettings | None:
    given = {name: float(value) for name, value in budget.items() if value is not None}
    if given and (missing := sorted({"epsilon", "delta"} - given.keys())):
        raise InputError(f"`{next(iter(given))}` has no effect without `{missing[-1]}`: set both")
    try:
        return msgspec.convert(given, PrivacySettings) if given else None
    except msgspec.ValidationError as error:
        raise InputError(f"wrong privacy budget: {error}") from error


def chosen_score_name(name: object, function: object) -> str:
    """The name of the user's own `metric` or `score`."""
    if name is None:
        own = "" if function is None else plain_name(function)
        return own[:MAX_SCORE_NAME_CHARACTERS] if own.isidentifier() else UNNAMED
    if function is None:
        raise InputError("`score_name` names your own `metric` or `score`, and neither is given")
    if not (isinstance(name, str) and name.isprintable() and name.strip()) or (
        len(name) > MAX_SCORE_NAME_CHARACTERS
    ):
        raise InputError(
            f"`score_name` must be 1 to {MAX_SCORE_NAME_CHARACTERS} printable characters"
        )
    return name


def require_nothing_to_train(loss: object) -> None:
    if isinstance(loss, nn.Module):
        for name, parameter in loss.named_parameters("loss"):
            if parameter.requires_grad:
                raise InputError(outside_parameter(name))


def refuse_ignored_lightning(model: nn.Module, *, has_step: bool, has_optimizer: bool) -> None:
    """Lightning need not be installed, so it is known by its class's name or by its methods."""
    classes = type(model).__mro__
    own = {name for each in classes if each.__name__ != "LightningModule" for name in vars(each)}
    given = {"training_step": has_step, "configure_optimizers": has_optimizer}
    is_one = given.keys() <= own or any(each.__name__ == "LightningModule" for each in classes)
    ignored = [name for name in given if name in own and not given[name]]
    if is_one and ignored:
        raise InputError(
            f"the model is a LightningModule, and its {' and '.join(ignored)} would be "
            "ignored: pass `step=lambda model, batch: model.training_step(batch, 0)` and an "
            "`optimizer`, such as torch.optim.Adam, or pass a `fit` that runs a Trainer"
        )
