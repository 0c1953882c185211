"""How a batch becomes a loss, with a default for classification."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dppfl.learning.torch.data.labels import Labels, are_binary, are_whole
from dppfl.schemas.errors import InputError

Loss = Callable[[Any, Any], Tensor]

# torch's losses that compare each output with one target, as classes and as functions.
REGRESSION_LOSSES = (
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss),
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
)
PROBABILITY_LOSSES = (nn.BCELoss, functional.binary_cross_entropy)
LOGIT_LOSSES = (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits)

_RESHAPES = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose"),
    *("Select", "Slice", "Alias", "ToCopy", "Clone"),
)
_LEAST_PROBABILITY = 1e-7


def is_among(loss: object, known: tuple[object, ...]) -> bool:
    return any(loss is each or type(loss) is each for each in known)


def is_torchs_own(loss: object) -> bool:
    return getattr(loss, "__module__", "").startswith("torch.nn.")


def targets_of(batch: Any) -> Any:
    if isinstance(batch, Mapping) and "labels" in batch:
        return batch["labels"]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[-1]
    raise InputError(
        "an example must be (input, target), or a dict of the model's arguments with `labels`; "
        "for any other form, pass `step` and `score`"
    )


def forward(model: nn.Module, batch: Any) -> tuple[Any, Any, Tensor | None]:
    """The outputs, the targets, and the model's own loss if it computes one."""
    targets = targets_of(batch)
    if isinstance(batch, Mapping):
        result = model(**batch)
    else:
        result = model(**batch[0]) if isinstance(batch[0], Mapping) else model(*batch[:-1])
    outputs = result.logits if _is_just_logits(result) else result
    return _widen(outputs), _widen(targets), _field(result, "loss")


def batch_loss(model: nn.Module, batch: Any, loss: Loss | None, labels: Labels | None) -> Tensor:
    outputs, targets, own_loss = forward(model, batch)
    if loss is None:
        if own_loss is not None:
            return own_loss
        return _classification_loss(logits_of(outputs), targets, labels)
    if is_torchs_own(loss):
        outputs = logits_of(outputs)
    one_each = is_among(loss, REGRESSION_LOSSES + PROBABILITY_LOSSES + LOGIT_LOSSES)
    if one_each and outputs.numel() == targets.numel():
        # torch would refuse whole numbers, and compare shapes (n, 1) and (n,) all with all.
        targets = targets.reshape(outputs.shape).to(outputs.dtype)
    return loss(outputs, targets)


def logits_of(outputs: Any) -> Tensor:
    """The one output that a default loss or metric can take."""
    logits = outputs if isinstance(outputs, Tensor) else _field(outputs, "logits")
    if logits is None:
        raise InputError(
            f"the model returns a {type(outputs).__name__}, not one tensor: pass functions of your "
            "own as `loss` and `metric`, which get all of it"
        )
    return logits


def _classification_loss(outputs: Tensor, targets: Tensor, labels: Labels | None) -> Tensor:
    """Cross-entropy, with an output for each class or for each yes-or-no label.

    `labels` describes the whole data set. Without it, one-hot labels count as yes or no.
    """
    if outputs.numel() != targets.numel():
        if are_whole(targets):
            logits = classes_last(_before_activation(outputs), targets, labels).flatten(0, -2)
            return functional.cross_entropy(logits, targets.flatten().long())
    elif labels is not None and (axis := labels.class_axis) is not None:
        outputs = _before_activation(outputs).reshape(targets.shape)
        logits, shares = outputs.movedim(axis, 1), targets.movedim(axis, 1)
        return functional.cross_entropy(logits, shares.to(logits.dtype))
    elif are_binary(targets) if labels is None else labels.binary:
        truth = targets.reshape(outputs.shape).to(outputs.dtype)
        if are_probabilities(outputs):
            outputs = outputs.logit(_LEAST_PROBABILITY)
        return functional.binary_cross_entropy_with_logits(outputs, truth)
    raise InputError(
        "the default loss is for classification, and these targets are not class labels: "
        "pass `loss`, such as torch.nn.MSELoss() for regression"
    )


def _last_operation(outputs: Tensor) -> str:
    """As autograd names it. The outputs' range cannot tell probabilities from small logits."""
    node = outputs.grad_fn
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]


def are_probabilities(outputs: Tensor) -> bool:
    return _last_operation(outputs) in ("Sigmoid", "Softmax")


def logit_axes(outputs: Tensor, targets: Tensor) -> list[int]:
    """torch puts classes second, as in (batch, class, height, width); text models put them last.

    Both fit a sequence that has as many positions as there are classes.
    """
    positions = outputs.shape[:1] + outputs.shape[2:]
    second = outputs.ndim > 2 and targets.shape in (positions, (*positions[:1], 1, *positions[1:]))
    if second:
        return [1, -1] if outputs.ndim == 3 and outputs.shape[:-1] == targets.shape else [1]
    return [-1] if outputs.shape[:-1].numel() == targets.numel() else []


def classes_last(outputs: Tensor, targets: Tensor, labels: Labels | None) -> Tensor:
    if not (axes := logit_axes(outputs, targets)):
        raise InputError(
            f"outputs of shape {tuple(outputs.shape)} are not logits for targets of shape "
            f"{tuple(targets.shape)}: pass `loss` and `metric`"
        )
    return outputs.movedim(axes[-1] if labels and labels.logits_last else axes[0], -1)


def puts_classes_last(model: nn.Module, batches: Iterable[Any]) -> bool:
    """As the first batch shows whose shapes leave no doubt."""
    for batch in batches:
        outputs, targets, own_loss = forward(model, batch)
        if own_loss is not None or not isinstance(targets, Tensor):
            return False
        if len(axes := logit_axes(logits_of(outputs), targets)) < 2:
            return axes == [-1]
    raise InputError(
        "the outputs have as many positions as classes, so their shape does not show which is "
        "which: pass `loss=nn.CrossEntropyLoss()` if the classes come second, as torch has them, "
        "or a `loss` and a `metric` of your own"
    )


def _before_activation(outputs: Tensor) -> Tensor:
    operation = _last_operation(outputs)
    if operation == "Sigmoid":
        return outputs.logit(_LEAST_PROBABILITY)
    if operation == "Softmax":
        return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
    return outputs


def _is_just_logits(result: Any) -> bool:
    """The extras of `transformers`, such as caches, are not outputs that a loss would want."""
    if isinstance(result, tuple) or not hasattr(result, "logits"):
        return False
    filled = {name for name, value in getattr(result, "__dict__", {}).items() if value is not None}
    return type(result).__module__.startswith("transformers.") or filled <= {"logits", "loss"}


def _field(result: Any, name: str) -> Tensor | None:
    value = result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)
    return _widen(value) if isinstance(value, Tensor) else None


def _widen(value: Any) -> Any:
    """Sums over a batch overflow and round badly in 16 bits."""
    half = isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4
    return value.float() if half else value
