"""How batches become a score, and which score a model gets by default."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dppfl.learning.torch.data.batches import is_record, move, with_fields
from dppfl.learning.torch.data.labels import Labels, are_whole
from dppfl.learning.torch.training.objectives import (
    LOGIT_LOSSES,
    PROBABILITY_LOSSES,
    REGRESSION_LOSSES,
    are_probabilities,
    classes_last,
    forward,
    is_among,
    logits_of,
)
from dppfl.schemas.errors import InputError
from dppfl.schemas.scores import ACCURACY

Metric = Callable[[Any, Any], Any]

IGNORED_LABEL = -100  # torch's own mark for padding.


@dataclass(frozen=True)
class Measure:
    """`keep` takes what `forward` returns for a batch. `finish` gets all that was kept, joined."""

    name: str
    keep: Callable[[Any, Any, Any], tuple[Any, Any]]
    finish: Metric

    def gather(self, model: nn.Module, batches: Iterable[Any]) -> tuple[Any, Any]:
        """All batches at once, so that a metric like AUC is right."""
        kept = [move(self.keep(*forward(model, batch)), torch.device("cpu")) for batch in batches]
        return _joined([each[0] for each in kept]), _joined([each[1] for each in kept])


def own_measure(name: str, metric: Metric) -> Measure:
    return Measure(name, lambda outputs, targets, _: (outputs, targets), metric)


def default_measure(model: nn.Module, batch: Any, labels: Labels, loss: object) -> Measure:
    """Judged by one batch's shapes and all the labels. `loss` is None if it is the default one."""
    outputs, targets, own_loss = forward(model, batch)
    outputs, regression = logits_of(outputs), is_among(loss, REGRESSION_LOSSES)
    if own_loss is not None and outputs.ndim > 2:
        # Only the model knows whether its labels are shifted, so its own loss is the measure.
        return Measure("1/perplexity", _token_losses, _inverse_perplexity)
    if not isinstance(targets, Tensor):
        raise InputError(f"the targets are a {type(targets).__name__}, not a tensor: pass `metric`")
    if outputs.numel() != targets.numel():
        ignored = getattr(loss, "keywords", {}).get("ignore_index", IGNORED_LABEL)
        equal = partial(_share_equal, ignored=getattr(loss, "ignore_index", ignored))
        return Measure(ACCURACY, partial(_classes, labels), equal)
    if not outputs.is_floating_point():
        return Measure(ACCURACY, _flat, _share_equal)
    if labels.class_axis is not None and (labels.binary or not regression):
        return Measure(ACCURACY, partial(_likeliest, labels.class_axis), _share_equal)
    if labels.signs and not regression:
        return Measure(ACCURACY, _flat, partial(_share_on_right_side, 0))
    if labels.binary or is_among(loss, PROBABILITY_LOSSES + LOGIT_LOSSES):
        cut = None
        if regression or is_among(loss, PROBABILITY_LOSSES) or _gives_probabilities(model, batch):
            cut = 0.5
        elif loss is None or is_among(loss, LOGIT_LOSSES):
            cut = 0
        return Measure(ACCURACY, _flat, partial(_share_on_right_side, cut))
    return Measure("R²", _columns, _r_squared)


def _gives_probabilities(model: nn.Module, batch: Any) -> bool:
    with torch.enable_grad():
        return are_probabilities(logits_of(forward(model, batch)[0]))


def _token_losses(outputs: Any, targets: Tensor, own_loss: Tensor) -> tuple[Tensor, Tensor]:
    tokens = (targets != IGNORED_LABEL).sum()
    return torch.where(tokens > 0, own_loss.mean() * tokens, 0), tokens


def _classes(labels: Labels, outputs: Any, targets: Tensor, _: object) -> tuple[Tensor, Tensor]:
    logits = classes_last(logits_of(outputs), targets, labels)
    if not are_whole(targets) or (targets.is_floating_point() and targets.max() >= logits.size(-1)):
        raise InputError("the model has several outputs for each real-valued target: pass `metric`")
    return logits.argmax(-1).flatten(), targets.flatten()


def _likeliest(axis: int, outputs: Any, targets: Tensor, _: object) -> tuple[Tensor, Tensor]:
    predicted = logits_of(outputs).reshape(targets.shape).argmax(axis)
    return predicted.flatten(), targets.float().argmax(axis).flatten()


def _flat(outputs: Any, targets: Tensor, _: object) -> tuple[Tensor, Tensor]:
    return logits_of(outputs).flatten(), targets.flatten()


def _columns(outputs: Any, targets: Tensor, _: object) -> tuple[Tensor, Tensor]:
    """Each column of a table of targets has its own mean. Sequences and images have one."""
    width = targets.shape[1] if targets.ndim == 2 else 1
    return logits_of(outputs).reshape(-1, width), targets.reshape(-1, width)


def _inverse_perplexity(losses: Tensor, tokens: Tensor) -> float:
    return math.exp(-losses.double().sum() / tokens.sum())


def _share_equal(predicted: Tensor, targets: Tensor, ignored: int = IGNORED_LABEL) -> Tensor:
    return (predicted == targets)[targets.long() != ignored].double().mean()


def _share_on_right_side(cut: float | None, predicted: Tensor, targets: Tensor) -> Tensor:
    if cut is None:  # The loss is the user's own, so only their range shows probabilities.
        cut = 0.5 if predicted.min() >= 0 and predicted.max() <= 1 else 0
    return ((predicted > cut) == (targets > 0.5)).double().mean()


def _r_squared(predicted: Any, targets: Any) -> Tensor:
    if isinstance(targets, list):  # Sequences, padded to each batch's own length.
        predicted, targets = (torch.cat([x.flatten() for x in xs]) for xs in (predicted, targets))
    targets = targets.double()
    unexplained = (predicted - targets).square().sum()
    return torch.sub(1, unexplained / (targets - targets.mean(0)).square().sum())


def _joined(batches: list[Any]) -> Any:
    """One batch of the same form. What does not fit together stays a list of batches."""
    first = batches[0]
    if isinstance(first, Tensor):
        fit = all(each.shape[1:] == first.shape[1:] for each in batches)
        return torch.cat(torch.atleast_1d(batches)) if fit else batches  # type: ignore[no-untyped-call]
    if is_record(first):
        return with_fields(first, lambda name: _joined([getattr(each, name) for each in batches]))
    if isinstance(first, Mapping):
        return {key: _joined([each[key] for each in batches]) for key in first}
    if isinstance(first, tuple | list):
        of_examples = any(isinstance(each, str | Mapping) for each in first)
        if of_examples or len({len(each) for each in batches}) > 1:
            return [example for each in batches for example in each]
        joined = [_joined(list(column)) for column in zip(*batches, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else type(first)(joined)
    return None if first is None else batches
