"""Each party's data, which in one process may be the very objects that other parties hold."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from dppfl.learning.torch.arguments import require_examples
from dppfl.learning.torch.data.batches import Collate, Data, batches, count_examples
from dppfl.learning.torch.data.labels import Labels
from dppfl.learning.torch.seeding import ONE_AT_A_TIME, seeded
from dppfl.learning.torch.state.parts import Part
from dppfl.learning.torch.state.snapshot import Snapshot, restore
from dppfl.learning.torch.training.objectives import targets_of
from dppfl.schemas.errors import InputError

# The labels are read in batches of this size, and of an endless stream this many batches.
_LABELS_AT_ONCE, _MOST_BATCHES = 64, 10_000


class DataSets:
    """`hands_out` says that the user's own code gets the data itself, not batches of it."""

    def __init__(
        self,
        make: Callable[[int], Data],
        seed: int,
        device: torch.device,
        collate: Collate | None,
        *,
        hands_out: bool,
    ) -> None:
        self._make, self._seed, self._device = make, seed, device
        self._collate, self._hands_out = collate, hands_out
        self._clients: dict[int, Data] = {}
        self._labels: dict[int, Labels] = {}
        self._left: dict[int, list[Part]] = {}

    def of(self, client: int) -> Data:
        """Asked of the user's function once, and only where that client trains."""
        if client not in self._clients:
            with seeded(self._seed + 1 + client, self._device):
                data = self._make(client)
            with self._reading(data):
                require_examples(f"`client_dataset({client})`", data)
            self._clients[client] = data
        return self._clients[client]

    def count(self, data: Data) -> int:
        with self._reading(data):
            return count_examples(data)

    def labels(self, data: Data) -> Labels:
        if id(data) not in self._labels:
            with self._reading(data):
                stream = batches(data, _LABELS_AT_ONCE, self._collate, shuffle=False)
                self._labels[id(data)] = Labels.of(map(targets_of, islice(stream, _MOST_BATCHES)))
        return self._labels[id(data)]

    def forget_changes(self) -> None:
        self._left.clear()

    @contextmanager
    def borrowed(
        self, data: Data, client: int | None = None, seed: int | None = None, *, strict: bool = True
    ) -> Iterator[None]:
        """Undo what the block does to the data. Only that `client` finds it again, next time.

        The data's own generators follow `seed`. Unless `strict`, what cannot be undone passes.
        """
        if self._only_copies_leave(data):
            yield
            return
        with ONE_AT_A_TIME:
            _stop_workers(data)
            found = Snapshot({"": data}, brief=True)
            try:
                restore(self._left.get(client, []) if client is not None else [])
                if seed is not None:
                    found.reseed(seed)
                yield
                lasting = next((part for part in found.samples if part.overwritten()), None)
            finally:
                _stop_workers(data)
                left = found.undo()
        if lasting is not None and strict:
            raise InputError(
                f"the data was changed in place, at {lasting.name!r}, where other clients and "
                "later scores could see it: work on a clone, or prepare the data beforehand"
            )
        if client is not None:
            self._left[client] = left

    @contextmanager
    def _reading(self, data: Data) -> Iterator[None]:
        with self.borrowed(data, strict=False), seeded(self._seed, self._device):
            yield

    def _only_copies_leave(self, data: Any) -> bool:
        base = data.dataset if type(data) is Subset else data
        return type(base) is TensorDataset and self._collate is None and not self._hands_out


def _stop_workers(data: Data) -> None:
    """Persistent workers would carry their generators from one client to the next."""
    if isinstance(data, DataLoader):
        data._iterator = None
