"""A record of an object and of all that it holds, which can be put back in place.

A copy would not do. Hooks and optimisers close over the original, weight_norm and locks cannot be
copied, and a frozen base is too large to copy for each client.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from dppfl.learning.task_files import is_dppfls_own
from dppfl.learning.torch.seeding import ONE_AT_A_TIME
from dppfl.learning.torch.state import parts
from dppfl.learning.torch.state.parts import Part

# What a brief snapshot copies at most. Beyond that it watches a sample.
BRIEF_ITEMS, BRIEF_BYTES = 256, 32 * 2**20

_ATOMS = (str, bytes, int, float, type(None), type, ModuleType)
_ALWAYS_ENTERED = (nn.Module, Optimizer, Dataset, Sampler, DataLoader, SimpleNamespace)
_ENTERED_LIBRARIES = (
    *("torch.nn.", "torch.ao.", "torch.optim.", "torch.amp.", "torch.cuda.amp."),
    *("transformers.", "sklearn.", "argparse"),
)
_REGISTERS = ("_modules", "_parameters", "_buffers")


class Snapshot:
    """Covers the `roots`, by name, but for the objects in `outside`.

    A `brief` one is cheap enough to take of a data set at every use. Without `values`, the numbers
    in tensors and arrays are left out.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        *,
        outside: Iterable[object] = (),
        brief: bool = False,
        values: bool = True,
    ) -> None:
        self.parts: list[Part] = []
        self.samples: set[Part] = set()  # These stand for more than can be put back.
        self.tensors: list[tuple[str, Any]] = []  # And arrays.
        self.sparse: list[tuple[str, Tensor]] = []
        self._brief, self._values, self._copied = brief, values, 0
        self._roots = {id(root) for root in roots.values()}
        self._seen = {id(each): each for each in outside}
        waiting = deque((name, root, False) for name, root in roots.items())
        while waiting:
            name, target, sampled = waiting.popleft()
            if isinstance(target, _ATOMS) or id(target) in self._seen:
                continue
            self._seen[id(target)] = target
            first = len(self.parts)
            held = list(islice(self._record(target, name), BRIEF_ITEMS + 1 if brief else None))
            if sampled:
                self.samples.update(self.parts[first:])
            sampled = sampled or (brief and len(held) > BRIEF_ITEMS)
            waiting.extend((_joined(name, key), value, sampled) for key, value in held)

    def changed(self, but_for: Iterable[object] = ()) -> list[Part]:
        skipped = {id(each) for each in but_for}
        return [part for part in self.parts if id(part.target) not in skipped and part.changed()]

    def restore(self) -> None:
        restore(self.changed())

    def undo(self) -> list[Part]:
        """Restore, and return the parts that would make the changes again."""
        changed = self.changed()
        redo = [type(part)(part.target, part.name) for part in changed]
        restore(changed)
        return redo

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The recorded state for the length of the block, and then the state that was found."""
        with ONE_AT_A_TIME:
            found = self.undo()
            try:
                yield
            finally:
                self.restore()
                restore(found)

    def reseed(self, seed: int) -> None:
        """Without this, every client and every round would draw the same numbers."""
        for part in self.parts:
            if isinstance(part, parts.GeneratorState):
                part.reseed(seed)

    def changed_tensors(self, changed: list[Part]) -> list[tuple[str, Any]]:
        """The tensors and arrays that were written to, or that are new."""
        found = []
        holders: dict[str, object] = {}
        for part in changed:
            moved = isinstance(part, parts.Metadata) and part.moved()
            if moved or isinstance(part, parts.Values):
                found.append((part.name, part.target))
            elif not isinstance(part, parts.Metadata):
                holders |= {_joined(part.name, key): each for key, each in _held(part.target)}
        return found + Snapshot(holders, outside=self._seen.values(), values=False).tensors

    def _record(self, target: Any, name: str) -> Iterable[tuple[object, object]]:
        """Note the target's own state, and return what it holds."""
        if isinstance(target, Tensor | np.ndarray):
            self._record_numbers(target, name)
            return [("", vars(target))] if isinstance(target, nn.Parameter) else []
        if type(target) in parts.GeneratorState.KINDS:
            self.parts.append(parts.GeneratorState(target, name))
        elif isinstance(target, dict):
            self.parts.append(parts.Entries(target, name))
        elif isinstance(target, list | set | deque):
            self.parts.append(parts.Items(target, name))
        elif isinstance(target, CellType):
            self.parts.append(parts.Variable(target, name))
        elif isinstance(target, FunctionType | MethodType | partial):
            return [] if self._brief else [("", each) for each in _bound_to(target)]
        elif self._enters(target):
            self.parts.append(parts.ClassAndDict(target, name))
            if isinstance(target, torch.jit.ScriptModule):
                self.parts.append(parts.ScriptAttributes(target, name))
            elif isinstance(target, nn.Module) and parametrize.is_parametrized(target):
                self.parts.append(parts.Parametrizations(type(target), name))
            return [("", vars(target)), *_held(target), *_class_tensors(target)]
        return _held(target)

    def _enters(self, target: Any) -> bool:
        if not hasattr(target, "__dict__") or _is_ours(target.__class__):
            return False
        if self._brief and isinstance(target, nn.Module):  # A transform, but not a model.
            return next(target.parameters(), None) is None
        return id(target) in self._roots or _entered(target.__class__)

    def _record_numbers(self, target: Any, name: str) -> None:
        if isinstance(target, Tensor):
            if target.is_sparse or target.is_sparse_csr:
                self.sparse.append((name, target))
            if not is_dense(target):
                return
            self.parts.append(parts.Metadata(target, name))
        elif target.dtype.hasobject or isinstance(target, np.memmap):
            return
        self.tensors.append((name, target))
        if self._brief and self._copied + target.nbytes > BRIEF_BYTES and target.ndim:
            self.parts.append(parts.WatchedValues(target, name))
            self.samples.add(self.parts[-1])
        elif self._values:
            self._copied += target.nbytes
            self.parts.append(parts.Values(target, name))


def restore(changed: Iterable[Part]) -> None:
    for part in changed:
        part.restore()


def is_dense(tensor: Tensor) -> bool:
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout == torch.strided and not (special or nn.parameter.is_lazy(tensor))


def _held(target: Any) -> Iterable[tuple[object, object]]:
    if isinstance(target, dict):
        return target.items()
    if isinstance(target, list | tuple | set | deque):
        return enumerate(target)
    if isinstance(target, CellType):
        return [("", value) for value in parts.Variable(target, "").saved]
    if isinstance(target, torch.jit.ScriptModule):
        return [*parts.ScriptAttributes(target, "").saved.items(), *target.named_children()]
    return []


def _class_tensors(target: object) -> Iterable[tuple[object, object]]:
    return [(k, v) for k, v in vars(type(target)).items() if isinstance(v, Tensor | np.ndarray)]


def _bound_to(function: Any) -> Iterable[object]:
    if isinstance(function, partial):
        return function.func, function.args, function.keywords
    if isinstance(function, MethodType):
        return function.__self__, function.__func__
    if is_library(function.__globals__.get("__name__", "")):
        return ()
    return *(function.__closure__ or ()), function.__defaults__


@cache
def _entered(kind: type) -> bool:
    """A library's own objects, such as loggers and open files, are no part of a model."""
    if issubclass(kind, _ALWAYS_ENTERED) or kind.__module__.startswith(_ENTERED_LIBRARIES):
        return True
    return not is_library(kind.__module__)


def _is_ours(kind: type) -> bool:
    """A task may pass its own methods as hooks, and is no part of its model."""
    ours = any(is_dppfls_own(base.__module__) for base in kind.__mro__)
    return ours and not issubclass(kind, _ALWAYS_ENTERED)


def is_library(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages" in file


def _joined(name: str, key: object) -> str:
    if not isinstance(key, str | int) or key == "" or key in _REGISTERS:
        return name
    return f"{name}.{key}" if name else str(key)
