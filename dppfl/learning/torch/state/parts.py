"""The kinds of changeable state that a snapshot records. A part reads its target when made."""

import operator
import random
from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import torch
from blake3 import blake3
from numpy.typing import NDArray
from torch import Tensor

WATCHED_VALUES = 4096


class Part:
    def __init__(self, target: Any, name: str) -> None:
        self.target, self.name = target, name
        self.saved = self._read()

    def changed(self) -> bool:
        now = self._read()
        return len(now) != len(self.saved) or any(map(operator.is_not, now, self.saved))

    def overwritten(self) -> bool:
        """Whether it has lost something, as a cache that was only filled has not."""
        return self.changed()

    def restore(self) -> None:
        raise NotImplementedError

    def _read(self) -> Any:
        raise NotImplementedError


class Entries(Part):
    """A dict, such as an object's attributes or a module's hooks."""

    def _read(self) -> tuple[Any, ...]:
        return (*self.target, *self.target.values())

    def overwritten(self) -> bool:
        return any(old is not None and self.target.get(key) is not old for key, old in self._old())

    def restore(self) -> None:
        self.target.clear()
        for key, value in self._old():
            self.target[key] = value

    def _old(self) -> Iterable[tuple[Any, Any]]:
        half = len(self.saved) // 2
        return zip(self.saved[:half], self.saved[half:], strict=True)


class Items(Part):
    """A list, a deque or a set."""

    def _read(self) -> tuple[Any, ...]:
        return tuple(self.target)

    def restore(self) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(self.saved)


class ClassAndDict(Part):
    """An object's class, which a parametrization swaps, and the dict of its attributes."""

    def _read(self) -> tuple[Any, ...]:
        return type(self.target), vars(self.target)

    def restore(self) -> None:
        object.__setattr__(self.target, "__class__", self.saved[0])
        object.__setattr__(self.target, "__dict__", self.saved[1])


class Parametrizations(Part):
    """The class of a parametrized layer, which is that layer's alone."""

    def _read(self) -> tuple[Any, ...]:
        found = vars(self.target).items()
        return tuple(each for pair in found if isinstance(pair[1], property) for each in pair)

    def restore(self) -> None:
        for name in self._read()[::2]:
            delattr(self.target, name)
        for name, value in zip(self.saved[::2], self.saved[1::2], strict=True):
            setattr(self.target, name, value)


class Variable(Part):
    """A variable that a hook closes over."""

    def _read(self) -> tuple[Any, ...]:
        try:
            return (self.target.cell_contents,)
        except ValueError:  # Not assigned yet.
            return ()

    def restore(self) -> None:
        for value in self.saved:
            self.target.cell_contents = value


class ScriptAttributes(Part):
    """TorchScript keeps a module's attributes outside Python."""

    def _read(self) -> dict[str, Any]:
        found = torch._C._jit_debug_module_iterators(self.target._c)  # type: ignore[attr-defined]
        return {name: value for name, value in found["named_attributes"] if "." not in name}

    def changed(self) -> bool:
        now = self._read()
        return any(
            now[name] != old if isinstance(old, int | float | str) else now[name] is not old
            for name, old in self.saved.items()
        )

    def restore(self) -> None:
        for name, value in self.saved.items():
            self.target._c.setattr(name, value)


class Metadata(Part):
    """All of a tensor but its values."""

    def __init__(self, target: Tensor, name: str) -> None:
        super().__init__(target, name)
        self._memory = target.data

    def _read(self) -> tuple[Any, ...]:
        tensor = self.target
        hooks = (tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {})
        gradient = tensor.grad if tensor.is_leaf else None
        return tensor.is_leaf, tensor.requires_grad, gradient, *hooks[0], *hooks[1]

    def changed(self) -> bool:
        return self.moved() or super().changed()

    def moved(self) -> bool:
        """Whether it was cast, resized or given other `.data`."""
        return _place(self.target) != _place(self._memory)

    def restore(self) -> None:
        tensor, (leaf, requires_grad, gradient, *kept) = self.target, self.saved
        if leaf and not tensor.is_leaf:
            tensor.detach_()
        if self.moved():
            tensor.data = self._memory
        if leaf:
            tensor.grad = gradient
            tensor.requires_grad_(requires_grad)
        for hooks in (tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}):
            for key in hooks.keys() - kept:
                del hooks[key]


class Values(Part):
    """A tensor's or an array's numbers. They are compared, since `.data` leaves no other trace."""

    def __init__(self, target: Tensor | NDArray[Any], name: str) -> None:
        # The memory itself, which the tensor may leave for another when it is cast or resized.
        self._memory = target.data if isinstance(target, Tensor) else target
        super().__init__(target, name)

    def _read(self) -> Any:
        if isinstance(self._memory, Tensor):
            return self._memory.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return self._memory.copy()

    def changed(self) -> bool:
        return not same_values(self._memory, self.saved)

    def restore(self) -> None:
        self._memory[...] = self.saved


class WatchedValues(Part):
    """A spread of the numbers of something too large to copy. They cannot be put back."""

    def _read(self) -> Any:
        shape = self.target.shape
        count = int(np.prod(shape))
        places = np.random.default_rng(0).integers(count, size=min(count, WATCHED_VALUES))
        return self.target[np.unravel_index(places, shape)]

    def changed(self) -> bool:
        return not same_values(self._read(), self.saved)

    def restore(self) -> None:
        pass


class GeneratorState(Part):
    """A random generator of torch, NumPy or Python."""

    KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

    def _read(self) -> Any:
        if isinstance(self.target, np.random.Generator):
            return self.target.bit_generator.state
        own = self.target
        return own.getstate() if isinstance(own, random.Random) else own.get_state()

    def changed(self) -> bool:
        return _state_bytes(self._read()) != _state_bytes(self.saved)

    def restore(self) -> None:
        own = self.target
        if isinstance(own, np.random.Generator):
            own.bit_generator.state = self.saved
        else:
            (own.setstate if isinstance(own, random.Random) else own.set_state)(self.saved)

    def reseed(self, seed: int) -> None:
        """Start a stream that follows from both the saved state and `seed`."""
        own = self.target
        seed = int.from_bytes(blake3(b"%d " % seed + _state_bytes(self.saved)).digest(4))
        if isinstance(own, np.random.Generator):
            own.bit_generator.state = type(own.bit_generator)(seed).state
        else:
            (own.manual_seed if isinstance(own, torch.Generator) else own.seed)(seed)


def same_values(first: Any, second: Any) -> bool:
    """Equality of two tensors or two arrays, in which NaN equals itself."""
    if not isinstance(first, Tensor):
        return bool(first.tobytes() == second.tobytes())
    second = second.to(first.device)
    if torch.equal(first, second):
        return True
    gaps = second.isnan()
    return (
        bool(gaps.any())
        and torch.equal(first.isnan(), gaps)
        and torch.equal(first[~gaps], second[~gaps])
    )


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _state_bytes(state: Any) -> bytes:
    return msgspec.json.encode(state, enc_hook=lambda array: array.tolist())
