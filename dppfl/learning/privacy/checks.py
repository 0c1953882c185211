"""Layers, losses and data sets whose faults in private training can be seen on sight."""

import logging
from bisect import bisect_right
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset

from dppfl.learning.torch.data.batches import Data, count_examples
from dppfl.schemas.errors import InputError

REFUSAL = "this model cannot be trained with differential privacy"

log = logging.getLogger(__name__)


def require_private_layers(model: nn.Module) -> None:
    """Call it in training mode."""
    for name, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{REFUSAL}: in the BatchNorm layer {name!r}, the output for one record depends "
                "on the others in the batch. Use GroupNorm or LayerNorm, or freeze a layer that "
                "has running statistics"
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"{REFUSAL}: `max_norm` changes rows of {name!r} without noise. Set it to None"
            )


def warn_of_cancelled_weights(loss: object) -> None:
    """They still count among a record's own labels, such as its pixels', so it is no refusal."""
    if not isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
        return
    if loss.weight is not None and loss.reduction == "mean":
        log.warning(
            "with differential privacy `loss` sees one record at a time, and a weighted mean "
            'over one label cancels its class weight: give the loss reduction="sum"'
        )


def require_records(data: Data, delta: float) -> Dataset[Any]:
    if isinstance(data, DataLoader | IterableDataset):
        raise InputError(
            "with differential privacy, `client_dataset` must return a Dataset that can be "
            f"indexed, not {type(data).__name__}: dppfl has to draw the batches itself"
        )
    count = count_examples(data)
    if delta * count >= 1:
        raise InputError(
            f"`delta` = {delta:g} would allow a whole record to leak: it must be "
            f"well below 1 / {count:,}, the number of this client's records"
        )
    if isinstance(data, Subset | ConcatDataset):
        distinct = len({_origin(data, index) for index in range(count)})
        if distinct < count:
            raise InputError(
                f"this client's {count:,} examples repeat {distinct:,} records, and a repeated "
                "record would be protected less than ε says: list each once. To favour a class, "
                'give the loss a `weight` and reduction="sum"'
            )
    return data


def _origin(data: Dataset[Any], index: int) -> tuple[int, object]:
    """The innermost data set that holds an example, and the place there."""
    if isinstance(data, Subset) and len(data) == len(data.indices):
        inner = data.indices[index]
        if not hasattr(inner, "__index__"):
            return id(data.dataset), inner
        place = int(inner)
        return _origin(data.dataset, place if place >= 0 else place + count_examples(data.dataset))
    if isinstance(data, ConcatDataset) and len(data) == data.cumulative_sizes[-1]:
        part = bisect_right(data.cumulative_sizes, index)
        return _origin(data.datasets[part], index - (part and data.cumulative_sizes[part - 1]))
    return id(data), index
