"""Undoing what one record leaves behind, so that the next cannot see it."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from dppfl.learning.torch.state.parts import Entries, GeneratorState, Items, Part, Values
from dppfl.learning.torch.state.snapshot import Snapshot, restore

# Going through more than this after every record would take longer than the record itself.
LARGE_BYTES, LARGE_ITEMS = 4 * 2**20, 2000


class Rewind:
    """After each `with` block, objects are as they are now: attributes, tensors and all they hold.

    Large things, such as a frozen table of word vectors, are looked at only by `settle`.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        snapshot = Snapshot(roots, values=False)
        self._generators = [part for part in snapshot.parts if isinstance(part, GeneratorState)]
        self._compared: list[Part] = []
        self._copied: list[Part] = []  # Copying numbers back is quicker than comparing them.
        self._large: list[Part] = []
        for part in snapshot.parts:
            large = isinstance(part, Entries | Items) and len(part.target) > LARGE_ITEMS
            (self._large if large else self._compared).append(part)
        for name, tensor in snapshot.tensors:
            if isinstance(tensor, Tensor) or tensor.flags.writeable:
                large = tensor.nbytes > LARGE_BYTES
                (self._large if large else self._copied).append(_ValuesOnDevice(tensor, name))

    def __enter__(self) -> None:
        # Put back as it was, an object's own generator would give each record the same numbers.
        for generator in self._generators:
            generator.reseed(random.getrandbits(63))

    def __exit__(self, *error: object) -> None:
        restore([part for part in self._compared if part.changed()])
        restore(self._copied)

    def settle(self) -> bool:
        """Whether nothing large had changed. What had is put back, now and after every block."""
        changed = [part for part in self._large if part.changed()]
        restore(changed)
        self._large = [part for part in self._large if part not in changed]
        self._compared += changed
        return not changed


@contextmanager
def discarding_changes(target: object) -> Iterator[None]:
    """Nothing that the block does to it lasts."""
    rewind = Rewind({"": target})
    try:
        with rewind:
            yield
    finally:
        rewind.settle()


class _ValuesOnDevice(Values):
    """The copy stays beside the tensor, since it is written back after every record."""

    def __init__(self, target: Any, name: str) -> None:
        if isinstance(target, Tensor):
            target = target.data
            for axis, stride in enumerate(target.stride()):
                if stride == 0 and target.numel():  # An expanded tensor cannot be written to.
                    target = target.narrow(axis, 0, 1)
        super().__init__(target, name)

    def _read(self) -> Any:
        return self.target.clone() if isinstance(self.target, Tensor) else self.target.copy()
