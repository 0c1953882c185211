"""FedProx: the gradient of mu/2 * |local - global|^2, added once for each step."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class ProximalTerm:
    def __init__(self, parameters: Iterable[nn.Parameter], mu: float) -> None:
        self._mu = mu
        self._anchors: dict[Tensor, Tensor] = {p: p.detach().clone() for p in parameters if mu}
        self._trained: set[Tensor] = set()  # Those that an optimiser has had a gradient for.
        self._pulled: set[Tensor] = set()  # In this step: one optimiser may call another.
        self._pulled_by_hand_at: dict[Tensor, Tensor] = {}

    def add(self, parameters: Iterable[Tensor], optimizer: Optimizer) -> Tensor | float:
        """Add to the gradients that `optimizer` is about to apply, and return the term's value."""
        scale = getattr(optimizer, "grad_scale", None)  # GradScaler lets a fused one unscale.
        mu = self._mu * (1 if scale is None else float(scale))
        value: Tensor | float = 0.0
        for parameter in parameters:
            if parameter not in self._anchors:
                continue
            gradient = parameter.grad
            if gradient is None:
                if parameter not in self._trained or not parameter.requires_grad:
                    continue
                if not isinstance(optimizer, torch.optim.SparseAdam):
                    parameter.grad = gradient = torch.zeros_like(parameter)
            elif gradient.is_sparse and isinstance(optimizer, SGD | Adagrad):
                gradient = gradient.to_dense()
            self._trained.add(parameter)
            distance = self._distance(parameter)
            value = value + distance.float().square().sum() * (self._mu / 2)
            if gradient is not None:
                parameter.grad = _with_pull(gradient, distance, mu)
        return value

    @contextmanager
    def in_any_loop(self) -> Iterator[None]:
        """Join a user's own loop at each optimiser's step, after accumulation and unscaling."""
        with ExitStack() as hooks:
            if self._mu:
                hooks.enter_context(register_optimizer_step_pre_hook(self._before_step))
                hooks.enter_context(register_optimizer_step_post_hook(self._after_step))
            for parameter in self._anchors:
                pull = partial(self._pull_by_hand, parameter)
                hooks.enter_context(parameter.register_hook(pull))  # type: ignore[no-untyped-call]
            yield

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        parameters = [each for each in parameters_of(optimizer) if each not in self._pulled]
        self._pulled.update(parameters)
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self.add(parameters, optimizer)
            return None

        def with_term() -> Any:
            loss = closure()
            value = self.add(parameters, optimizer)
            return None if loss is None else loss + value

        return args[:1], kwargs | {"closure": with_term}

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._pulled.difference_update(parameters_of(optimizer))

    def _pull_by_hand(self, parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
        """For a loop without an optimiser. Before an optimiser's first step there is no pull."""
        if gradient is None or parameter in self._trained:
            return gradient
        distance, last = self._distance(parameter), self._pulled_by_hand_at.get(parameter)
        if last is not None and torch.equal(distance, last):  # Gradients are accumulating.
            return gradient
        self._pulled_by_hand_at[parameter] = distance
        return _with_pull(gradient, distance, self._mu)

    def _distance(self, parameter: Tensor) -> Tensor:
        return parameter.detach() - self._anchors[parameter].to(parameter)


def _with_pull(gradient: Tensor, distance: Tensor, mu: float) -> Tensor:
    if gradient.is_sparse:  # Its optimiser moves only the rows that a batch touches.
        gradient = gradient.coalesce()
        distance = distance.sparse_mask(gradient)
    return torch.add(gradient, distance, alpha=mu)
