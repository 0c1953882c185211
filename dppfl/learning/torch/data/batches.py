"""Batches from whatever a torch script keeps its data in."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, fields, is_dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from dppfl.learning.torch.state.tensors import ModelState
from dppfl.schemas.errors import InputError

Data = Dataset[Any] | DataLoader[Any]
Collate = Callable[[list[Any]], Any]


def count_examples(data: Data) -> int:
    if not isinstance(data, DataLoader):
        return len(data) if isinstance(data, Sized) else sum(1 for _ in cast(Iterable[Any], data))
    if isinstance(data.dataset, IterableDataset) or data.batch_size is None:
        return count_examples(data.dataset)
    return len(cast(Sized, data.sampler))  # A sampler may pick a part of the data set.


def batches(data: Data, size: int, collate: Collate | None, *, shuffle: bool) -> Iterable[Any]:
    """One pass over the data. A DataLoader is used as it is."""
    if isinstance(data, DataLoader):
        return data
    if isinstance(data, IterableDataset):
        return DataLoader(data, size, collate_fn=collate)
    count = count_examples(data)
    order = torch.randperm(count) if shuffle else torch.arange(count)
    # Even sizes: a short last batch is a noisy step, and BatchNorm refuses a single example.
    parts = count if size == 1 else min(-(-count // size), count // 2)
    indices = order.tensor_split(max(parts, 1))
    base, rows = (data.dataset, data.indices) if type(data) is Subset else (data, None)
    if type(base) is TensorDataset and collate is None:  # Indexed whole, which is far quicker.
        lookup = None if rows is None else torch.as_tensor(rows)
        return (base[batch if lookup is None else lookup[batch]] for batch in indices)
    sampler = (batch.tolist() for batch in indices)
    return iter(DataLoader(data, batch_sampler=sampler, collate_fn=collate))


def move(batch: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """The batch on the device, with its floating-point tensors in `dtype` if one is given."""
    if isinstance(batch, Tensor):
        return batch.to(device, dtype if batch.is_floating_point() else None)
    if isinstance(batch, PackedSequence):  # Its `batch_sizes` must stay on the CPU.
        return PackedSequence(
            move(batch.data, device, dtype), batch.batch_sizes, *move(batch[2:], device)
        )
    if is_record(batch) and not hasattr(batch, "to"):
        return with_fields(batch, lambda name: move(getattr(batch, name), device, dtype))
    if isinstance(batch, Mapping):
        return {key: move(value, device, dtype) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        moved = [move(value, device, dtype) for value in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch.to(device) if hasattr(batch, "to") else batch


def is_record(value: object) -> bool:
    return is_dataclass(value) or isinstance(value, SimpleNamespace)


def with_fields(record: Any, value_of: Callable[[str], Any]) -> Any:
    """A record's copy with other values. Its own __init__ might not take them."""
    other = copy.copy(record)
    for name in [field.name for field in fields(record)] if is_dataclass(record) else vars(record):
        value = value_of(name)
        object.__setattr__(other, name, value)
        if isinstance(other, dict) and name in other:  # As the outputs of `transformers` are.
            other[name] = value
    return other


@dataclass(frozen=True)
class Batching:
    size: int
    collate: Collate | None
    exact_targets: bool  # Rounding the targets for a 16-bit model would change the problem.

    def on_model(self, data: Data, state: ModelState, *, shuffle: bool) -> Iterator[Any]:
        """One pass over the data, on the model's device and in its type."""
        empty = True
        for batch in batches(data, self.size, self.collate, shuffle=shuffle):
            empty = False
            yield self.placed(batch, state)
        if empty:
            raise InputError("the data gave no batch: it is used up, or `drop_last` drops it all")

    def placed(self, batch: Any, state: ModelState) -> Any:
        moved = move(batch, state.device, state.dtype)
        exact = self.exact_targets and state.dtype in (torch.float16, torch.bfloat16)
        if exact and isinstance(batch, tuple | list):
            return [*moved[:-1], move(batch[-1], state.device, torch.float32)]
        return moved
