"""Refusals of training that changes what is not sent, or that changes nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from dppfl.learning.torch.state.parts import Entries, Part, Values, same_values
from dppfl.learning.torch.state.snapshot import Snapshot
from dppfl.learning.torch.state.tensors import WARM_UP, ModelState, can_be_averaged
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights

_IN_MAKE_MODEL = "give the model its final layers and tensors in `make_model`"


def require_only_sent_changes(state: ModelState, *, may_replace: bool) -> None:
    """Call it after training. Any other change would be lost, and with it what was learnt."""
    tensors = state.tensors()
    for name in sorted(tensors.keys() - state.originals.keys()):
        raise InputError(
            f"training added the tensor {name!r}, which would not be sent: {_IN_MAKE_MODEL}. "
            f"If it appears at first use, {WARM_UP}"
        )
    for name in sorted(state.originals.keys() - tensors.keys()):
        raise InputError(f"training removed the tensor {name!r}: {_IN_MAKE_MODEL}")
    frozen = set(state.frozen)
    for name, original in state.originals.items():
        tensor, first = tensors[name].detach(), state.first_names[name]
        if tensor.shape != original.shape:
            raise InputError(
                f"training changed the shape of {name!r} from {tuple(original.shape)} to "
                f"{tuple(tensor.shape)}, but all clients must send the same shapes: give it a "
                f"fixed size. If it gets its size at first use, {WARM_UP}"
            )
        if first != name:
            twin = tensors[first].detach()
            if tensor.data_ptr() != twin.data_ptr() and not same_values(tensor, twin):
                raise InputError(f"training untied {name!r} from {first!r}: {_IN_MAKE_MODEL}")
        elif name in frozen and not same_values(tensor, original.to(tensor.dtype)):
            raise InputError(_frozen_change(state, name))
    if not may_replace:
        kept = {id(tensor) for _, tensor in state.pristine.tensors}
        for name, parameter in state.model.named_parameters():
            if name not in frozen and id(parameter) not in kept:
                raise InputError(
                    f"training replaced the parameter {name!r}, and the new one is not trained as "
                    f"the old one was: write into it with `copy_`, or {_IN_MAKE_MODEL}"
                )


def _frozen_change(state: ModelState, name: str) -> str:
    original = state.originals[name]
    if name in dict(state.model.named_parameters(remove_duplicate=False)):
        return (
            f"training changed the parameter {name!r}, which is frozen and so is never sent or "
            "saved: leave it trainable in `make_model`, and freeze it inside `fit` for as long as "
            "you need, or compute with it under torch.no_grad(). No tensor can stay with one client"
        )
    if can_be_averaged(original):
        why = "it lies in a layer whose parameters are all frozen. Leave that layer trainable"
    elif original.is_floating_point():
        why = f"it starts infinite. Give it a finite value, or {WARM_UP}"
    elif original.dtype == torch.bool:
        why = "booleans cannot be averaged. Keep it as 0 or 1, such as torch.tensor(0)"
    else:
        why = f"values of {original.dtype} cannot be averaged. Keep it as real numbers"
    return f"training changed the buffer {name!r}, which is not sent: {why}"


def unsent_tensors(state: ModelState, tensors: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Those of them that the state dict lacks: plain attributes and non-persistent buffers."""
    saved = {id(tensor) for tensor in state.tensors().values()}
    return [(name, tensor) for name, tensor in tensors if id(tensor) not in saved]


def require_nothing_learnt_outside(state: ModelState, helpers: Snapshot) -> None:
    """Call it after training. It looks for gradients in parameters that are not the model's."""
    for name, tensor in unsent_tensors(state, state.pristine.tensors):
        if _took_gradient(tensor) and name not in state.originals:
            raise InputError(
                f"{name!r} takes gradients but is not among the model's parameters, so it is not "
                "sent: keep layers in an nn.ModuleList and parameters in an nn.ParameterList"
            )
    for part in helpers.parts:
        is_parameter = isinstance(part, Values) and isinstance(part.target, nn.Parameter)
        if is_parameter and (_took_gradient(part.target) or part.changed()):
            raise InputError(outside_parameter(part.name))


def outside_parameter(name: str) -> str:
    return (
        f"the parameter {name!r} lies outside the model, so it would be neither trained nor sent: "
        "make its module a part of the model and use it in `step`, or, if it is meant to stay as "
        "it is, freeze it with requires_grad_(False)"
    )


def _took_gradient(tensor: object) -> bool:
    """A plain tensor may take one as an input, as the points of a differential equation do."""
    return isinstance(tensor, nn.Parameter) and tensor.grad is not None


def plain_numbers(changed: list[Part]) -> list[tuple[dict[Any, Any], dict[Any, Any]]]:
    """Each changed dict of attributes, with the plain numbers and words that it holds now."""
    return [
        (part.target, {k: v for k, v in part.target.items() if isinstance(v, int | float | str)})
        for part in changed
        if isinstance(part, Entries)
    ]


def numbers_in(answer: Any) -> list[Tensor]:
    """Copies of the numbers in a model's outputs, whatever their form."""
    if isinstance(answer, float):
        return [torch.tensor(answer)]
    found = Snapshot({"": answer}, values=False).tensors
    return [torch.as_tensor(each).detach().to("cpu", copy=True) for _, each in found]


def same_answers(first: list[Tensor], second: list[Tensor] | None) -> bool:
    return (
        second is not None
        and [each.shape for each in first] == [each.shape for each in second]
        and all(
            torch.allclose(one.to(other.dtype), other, rtol=1e-4, atol=1e-5, equal_nan=True)
            for one, other in zip(first, second, strict=True)
        )
    )


def parameters_moved(state: ModelState, before: Weights, after: Weights) -> bool:
    return any_moved(set(state.federated) - set(state.buffers), before, after)


def any_moved(names: Iterable[str], before: Weights, after: Weights) -> bool:
    return not all(same_values(after[name], before[name]) for name in names)
