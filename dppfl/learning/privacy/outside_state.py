"""State that the user's code keeps outside its objects: in globals, closures and classes.

It is not undone after each record, since it is the program's own, such as a log of losses. But it
must not affect a gradient.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from dppfl.learning.privacy.clipping import GradientRows
from dppfl.learning.privacy.gradients import Method, Objective, RecordGradients, agree
from dppfl.learning.privacy.rewind import discarding_changes
from dppfl.learning.torch.seeding import seeded
from dppfl.learning.torch.state.parts import Part
from dppfl.learning.torch.state.snapshot import Snapshot, is_library
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.schemas.errors import InputError


class CarriedStateError(InputError):
    """Earlier records have changed a record's gradient."""


class OutsideState:
    def __init__(self, state: ModelState, objective: Objective) -> None:
        self._state, self._objective = state, objective

    @contextmanager
    def without_effect(self, method: Method, references: list[Any]) -> Iterator[None]:
        """The gradients of these examples must be the same after the block as before it."""
        weights = [parameter.detach().clone() for parameter in self._state.trainable]
        before = [self._gradient(method, example, weights) for example in references]
        yield
        for example, expected in zip(references, before, strict=True):
            if not agree(expected, self._gradient(method, example, weights), self._state.dtype):
                raise CarriedStateError(
                    "with differential privacy, a record's gradient must not depend on the records "
                    "before it. The model, `loss`, `step` or `collate` keeps state in an outside "
                    "variable, such as a running statistic, a counter or a random generator: use "
                    "constants, and the global generators of torch, NumPy or Python"
                )

    @contextmanager
    def undone(self) -> Iterator[None]:
        """A running maximum that a dry run had filled would look like a constant afterwards."""
        objective, names = self._objective, []
        held: list[object] = []
        code = (objective.loss, objective.step, objective.batching.collate)
        kinds = {base for layer in self._state.model.modules() for base in type(layer).__mro__}
        waiting, seen = [*code, *kinds], set[object]()
        while waiting:
            for owner, variables in _variables(waiting.pop()):
                names += [_Name(owner, name) for name in variables]
                held += variables.values()
                called = {each for each in variables.values() if isinstance(each, FunctionType)}
                waiting += called - seen
                seen |= called
        snapshot = Snapshot({"": held}, brief=True)
        snapshot.parts += names
        try:
            yield
        finally:
            snapshot.restore()

    def _gradient(self, method: Method, example: Any, weights: list[Tensor]) -> GradientRows:
        state = self._state
        with discarding_changes(state.model), self.undone(), seeded(0, state.device):
            for parameter, values in zip(state.trainable, weights, strict=True):
                parameter.detach().copy_(values)
            with RecordGradients(state, self._objective, method) as gradients, suppress(Exception):
                return gradients.of_examples(example)
        return [each.new_full((1, 1), torch.nan) for each in weights]


class _Name(Part):
    """An entry in a dict of variables, or an attribute of a class or a closure's cell."""

    def _read(self) -> tuple[Any, ...]:
        owner = self.target
        return (owner.get(self.name) if isinstance(owner, dict) else getattr(owner, self.name),)

    def restore(self) -> None:
        if isinstance(self.target, dict):
            self.target[self.name] = self.saved[0]
        else:
            setattr(self.target, self.name, self.saved[0])


def _variables(code: Any) -> Iterator[tuple[object, dict[str, Any]]]:
    """The variables that a function, a class or an object names, and what holds them."""
    if isinstance(code, partial):
        yield from _variables(code.func)
    elif inspect.ismethod(code):
        yield from _attributes(code.__self__, code.__name__)
    elif not isinstance(code, FunctionType | type):
        yield from _attributes(code, "__call__")
    elif is_library(code.__module__ or ""):
        return
    elif isinstance(code, type):
        own = vars(code).items()
        yield code, {k: v for k, v in own if not (k.startswith("__") or hasattr(v, "__get__"))}
        for _, member in own:
            if isinstance(member, FunctionType):
                yield from _variables(member)
    else:
        scope = code.__globals__
        yield scope, {name: scope[name] for name in code.__code__.co_names if name in scope}
        yield code, {"__defaults__": code.__defaults__}
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # Not assigned yet.
                yield cell, {"cell_contents": cell.cell_contents}


def _attributes(owner: object, method: str) -> Iterator[tuple[object, dict[str, Any]]]:
    """Only those that the method may use: the program may change the others meanwhile."""
    names = [method]
    for name in names:  # It grows by what each method names.
        if isinstance(function := getattr(type(owner), name, None), FunctionType):
            names += set(function.__code__.co_names).difference(names)
    if isinstance(own := getattr(owner, "__dict__", None), dict):
        yield own, {name: own[name] for name in names if name in own}
    yield from _variables(type(owner))
