"""How a batch becomes a loss and a data set a score, with defaults for classification."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dppfl.schemas.errors import InputError

Loss = Callable[[Any, Any], Tensor]
Metric = Callable[[Any, Any], Any]

IGNORED_LABEL = -100  # torch's own mark for padding.


def forward(model: nn.Module, batch: Any) -> tuple[Any, Any, Tensor | None]:
    """The outputs, the targets, and the model's own loss if it computes one."""
    if isinstance(batch, Mapping) and "labels" in batch:
        result, targets = model(**batch), batch["labels"]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        *inputs, targets = batch
        result = model(**inputs[0]) if isinstance(inputs[0], Mapping) else model(*inputs)
    else:
        raise InputError(
            "an example must be (input, target), or a dict of the model's arguments with `labels`; "
            "for any other form, pass `step` and `score`"
        )
    outputs = getattr(result, "logits", result)
    return _widen(outputs), _widen(targets), getattr(result, "loss", None)


def batch_loss(model: nn.Module, batch: Any, loss: Loss | None) -> Tensor:
    outputs, targets, own_loss = forward(model, batch)
    if loss is None and own_loss is not None:
        return own_loss
    return (loss or classification_loss)(outputs, targets)


def score_batches(model: nn.Module, batches: Iterable[Any], metric: Metric | None) -> float:
    """The metric over all batches at once, so that one like AUC is right."""
    kept_outputs, kept_targets, token_losses = [], [], []
    for batch in batches:
        outputs, targets, own_loss = forward(model, batch)
        if metric is None and own_loss is not None and outputs.ndim > 2:
            # Only the model knows whether its labels are shifted, so its own loss is the measure.
            tokens = int((targets != IGNORED_LABEL).sum())
            token_losses.append((own_loss.item() * tokens, tokens))
            continue
        if metric is None:
            outputs, targets = _predictions(outputs, targets), targets.flatten()
        kept_outputs.append(outputs.cpu())
        kept_targets.append(targets.cpu())
    if token_losses:
        total, count = map(sum, zip(*token_losses, strict=True))
        return math.exp(-total / count)
    return float((metric or _accuracy_or_r2)(torch.cat(kept_outputs), torch.cat(kept_targets)))


def classification_loss(outputs: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """Cross-entropy on logits: one for each class, or one for each yes-or-no label."""
    if outputs.numel() == targets.numel():
        if _are_binary(targets):
            labels = targets.reshape(outputs.shape).to(outputs.dtype)
            return functional.binary_cross_entropy_with_logits(outputs, labels, reduction=reduction)
    elif not targets.is_floating_point() or torch.equal(targets, targets.round()):
        logits = _classes_last(outputs, targets).flatten(0, -2)
        return functional.cross_entropy(logits, targets.flatten().long(), reduction=reduction)
    raise InputError(
        "the default loss is for classification, and these targets are not class labels: "
        "pass `loss`, such as torch.nn.MSELoss() for regression"
    )


def _predictions(outputs: Tensor, targets: Tensor) -> Tensor:
    """One value for each target: a class, or a logit, or a predicted number."""
    if outputs.numel() == targets.numel():
        return outputs.flatten()
    return _classes_last(outputs, targets).argmax(-1).flatten()


def _accuracy_or_r2(predicted: Tensor, targets: Tensor) -> Tensor:
    if not predicted.is_floating_point():
        return (predicted == targets)[targets != IGNORED_LABEL].double().mean()
    if _are_binary(targets):
        # A model that ends in a sigmoid gives probabilities, which turn at a half.
        probabilities = bool(predicted.min() >= 0 and predicted.max() <= 1)
        return ((predicted > (0.5 if probabilities else 0)) == targets.bool()).double().mean()
    targets = targets.double()
    unexplained = (predicted - targets).square().sum()
    return torch.sub(1, unexplained / (targets - targets.mean()).square().sum())


def _classes_last(outputs: Tensor, targets: Tensor) -> Tensor:
    """torch puts classes second, as in (batch, class, height, width); text models put them last."""
    if outputs.ndim > 2 and outputs.shape[:1] + outputs.shape[2:] == targets.shape:
        return outputs.movedim(1, -1)
    if outputs.shape[:-1].numel() == targets.numel():
        return outputs
    raise InputError(
        f"outputs of shape {tuple(outputs.shape)} are not logits for targets of shape "
        f"{tuple(targets.shape)}: pass `loss` and `metric`"
    )


def _are_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def _widen(value: Any) -> Any:
    """Sums over a batch overflow and round badly in 16 bits."""
    half = isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4
    return value.float() if half else value
