"""The loss and the score that a torch task has when its user names none."""

from torch import Tensor
from torch.nn import functional

from dppfl.schemas.errors import InputError

IGNORED_LABEL = -100  # torch's own mark for padding.


def classification_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy on logits: one for each class, or one for each yes-or-no label."""
    if outputs.numel() == targets.numel():
        if _are_binary(targets):
            labels = targets.reshape(outputs.shape).to(outputs.dtype)
            return functional.binary_cross_entropy_with_logits(outputs, labels)
    elif _are_whole(targets):
        logits = _classes_last(outputs, targets)
        return functional.cross_entropy(logits.flatten(0, -2), targets.flatten().long())
    raise InputError(
        "the default loss is for classification, and these targets are not class labels: "
        "pass `loss`, such as torch.nn.MSELoss() for regression"
    )


def predictions(outputs: Tensor, targets: Tensor) -> Tensor:
    """What `default_score` needs of a batch's outputs: one value for each target."""
    if outputs.numel() == targets.numel():
        return outputs.reshape(targets.shape)
    return _classes_last(outputs, targets).argmax(-1).reshape(targets.shape)


def default_score(predicted: Tensor, targets: Tensor) -> float:
    """Accuracy if the targets are labels, otherwise R²."""
    if not predicted.is_floating_point():
        return (predicted == targets)[targets != IGNORED_LABEL].double().mean().item()
    if _are_binary(targets):
        return ((predicted > 0) == targets.bool()).double().mean().item()
    targets = targets.double()
    unexplained = (predicted - targets).square().sum()
    return 1 - (unexplained / (targets - targets.mean(0)).square().sum()).item()


def _classes_last(outputs: Tensor, targets: Tensor) -> Tensor:
    """torch puts classes second, as in (batch, class, height, width); text models put them last."""
    if outputs.shape[:1] + outputs.shape[2:] == targets.shape and outputs.ndim > 2:
        return outputs.movedim(1, -1)
    if outputs.shape[:-1].numel() == targets.numel():
        return outputs
    raise InputError(
        f"outputs of shape {tuple(outputs.shape)} are not logits for targets of shape "
        f"{tuple(targets.shape)}: pass `loss` and `metric`"
    )


def _are_binary(targets: Tensor) -> bool:
    return bool(((targets == 0) | (targets == 1)).all())


def _are_whole(targets: Tensor) -> bool:
    return not targets.is_floating_point() or bool((targets == targets.round()).all())
