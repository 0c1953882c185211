"""Many records' gradients at once, each record still in a batch of its own.

Under torch.func.vmap the model's code sees one record, and cannot reach the others. What vmap
cannot express, such as a branch on a record's values, raises an error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dppfl.learning.torch.training.objectives import are_probabilities, forward, logits_of

# Takes one record's outputs and targets, and back-propagates the loss that it returns.
LossOf = Callable[[Any, Any], Tensor]


class CannotMapError(Exception):
    """The result would differ from plain autograd's."""


def stackable_groups(batches: list[Any]) -> list[list[Any]]:
    """Those whose tensors have the same shapes and types belong together."""
    groups: dict[object, list[Any]] = {}
    for batch in batches:
        leaves = pytree.tree_leaves(batch)
        layout = tuple((x.shape, x.dtype) if isinstance(x, Tensor) else id(x) for x in leaves)
        groups.setdefault(layout, []).append(batch)
    return list(groups.values())


def mapped_gradients(
    model: nn.Module, stacked: Any, loss_of: LossOf, default_loss: bool, randomness: str
) -> dict[Tensor, Tensor]:
    """For each parameter that trains, a gradient for each batch along the first axis."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in trained.values()):
        raise CannotMapError("a parameter's stand-in would not have its hooks")

    def loss(weights: dict[str, Tensor], batch: Any) -> Any:
        def call(*inputs: Any, **named: Any) -> Any:
            return torch.func.functional_call(model, weights, inputs, named)

        outputs, targets, own_loss = forward(call, batch)  # type: ignore[arg-type]
        if default_loss and own_loss is not None:
            return own_loss.reshape(()), own_loss
        if default_loss and are_probabilities(logits_of(outputs)):
            raise CannotMapError("the default loss would not see the last activation")
        leaves, structure = pytree.tree_flatten((outputs, targets))

        def of_leaves(leaves: list[Tensor]) -> Tensor:
            return loss_of(*pytree.tree_unflatten(leaves, structure))

        value = _EachLoss.apply(of_leaves, *leaves)[0]
        return value, value

    each = torch.func.vmap(torch.func.grad(loss, has_aux=True), (None, 0), randomness=randomness)
    gradients, losses = each({name: value.detach() for name, value in trained.items()}, stacked)
    _require_no_other_parameters([losses])
    return {parameter: gradients[name] for name, parameter in trained.items()}


class _EachLoss(torch.autograd.Function):
    """Steps out of vmap for the loss, which is cheap, and often branches on the labels.

    It returns the loss, and then the loss's gradient for each input.
    """

    @staticmethod
    def forward(of_leaves: Any, *leaves: Tensor) -> Any:
        raise CannotMapError("neither outputs nor targets depend on the record")

    @staticmethod
    def vmap(info: Any, axes: Any, of_leaves: Any, *leaves: Tensor) -> Any:
        _require_no_other_parameters(list(leaves))
        columns = [
            [leaf] * info.batch_size if axis is None else leaf.unbind(axis)
            for leaf, axis in zip(leaves, axes[1:], strict=True)
        ]
        results = []
        with torch.enable_grad():
            for record in zip(*columns, strict=True):
                inputs = [leaf.detach().requires_grad_(leaf.is_floating_point()) for leaf in record]
                # A loss may change its arguments in place.
                loss = of_leaves([leaf.clone() for leaf in inputs]).detach().reshape(())
                slopes = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
                results.append((loss, *slopes))
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*output[1:])

    @staticmethod
    def backward(ctx: Any, factor: Tensor, *unused: Tensor) -> Any:
        return None, *(factor * x if x.is_floating_point() else None for x in ctx.saved_tensors)


def _require_no_other_parameters(results: list[Tensor]) -> None:
    """vmap works on stand-ins. It would miss a parameter that is reached by another way."""
    if any(result.requires_grad for result in results):
        raise CannotMapError("a parameter is used that is not an attribute of its module")
