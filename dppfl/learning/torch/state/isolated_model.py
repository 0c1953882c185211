"""From the user's `make_model` to a model that each call finds as it was made."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from dppfl.learning.torch.seeding import seeded
from dppfl.learning.torch.state.snapshot import Snapshot
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights

MakeModel = Callable[[], nn.Module] | nn.Module

_HELPERS = ("loss", "metric", "step")


def new_model(make_model: MakeModel, seed: int, device: torch.device) -> nn.Module:
    with seeded(seed, device):
        model = make_model if isinstance(make_model, nn.Module) else make_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"`make_model` returned {type(model).__name__}, not a torch module")
    return model


class IsolatedModel:
    """The model, and the loss, metric and step among the `functions`, which hold state too."""

    def __init__(
        self,
        model: nn.Module,
        functions: Mapping[str, object],
        device: torch.device,
    ) -> None:
        self._device, outside = device, _programs_own(functions)
        as_given = Snapshot({"": model}, outside=outside, values=False)
        self.state = ModelState(model.to(device), outside)
        if model is functions["make_model"]:
            as_given.restore()
        roots = {k: v for name in _HELPERS for k, v in objects_of(name, functions[name])}
        self.helpers = Snapshot(roots, outside=[*outside, *model.modules(), *model.parameters()])
        self._loss = functions["loss"]

    @contextmanager
    def scoring(self, weights: Weights, seed: int) -> Iterator[nn.Module]:
        """In evaluation mode, and without gradients."""
        with self._as_made(weights, seed) as model, torch.no_grad():
            model.eval()
            yield model

    @contextmanager
    def training(self, weights: Weights, seed: int) -> Iterator[nn.Module]:
        with self._as_made(weights, seed) as model, torch.enable_grad():
            self.state.pristine.reseed(seed)
            self.helpers.reseed(seed)
            for _, tensor in self.state.pristine.tensors + self.helpers.tensors:
                if isinstance(tensor, torch.Tensor) and tensor.is_leaf:
                    tensor.grad = None
            if isinstance(self._loss, nn.Module):
                self._loss.to(self._device)
            self.state.start_training()
            yield model

    @contextmanager
    def _as_made(self, weights: Weights, seed: int) -> Iterator[nn.Module]:
        with (
            self.helpers.applied(),
            self.state.working(weights) as model,
            seeded(seed, self._device),
        ):
            yield model


def _programs_own(functions: Mapping[str, object]) -> list[object]:
    """The variables around `make_model`, and an object whose methods run the experiment."""
    owners = [
        function.__self__
        for name, function in functions.items()
        if isinstance(function, MethodType) and name not in ("loss", "metric")
    ]
    variables = getattr(functions["make_model"], "__closure__", None) or ()
    return [*variables, *(owner for owner in owners if not isinstance(owner, nn.Module))]


def objects_of(name: str, helper: Any) -> Iterator[tuple[str, object]]:
    """The modules that it is or names. Its other variables, such as a log, stay the user's."""
    named: dict[Any, object] = {}
    if isinstance(helper, partial):
        yield from objects_of(name, helper.func)
        named = dict(enumerate(helper.args)) | helper.keywords
    elif isinstance(helper, FunctionType):
        with suppress(ValueError):  # A variable that is not assigned yet.
            variables = inspect.getclosurevars(helper)
            named = {**variables.globals, **variables.nonlocals}
    else:
        own = helper.__self__ if isinstance(helper, MethodType) else helper
        if name != "step" or isinstance(own, nn.Module):
            yield name, own
        named = getattr(own, "__dict__", {})
    yield from ((f"{name}.{k}", v) for k, v in named.items() if isinstance(v, nn.Module))
