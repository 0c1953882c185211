"""A client's optimiser for one round."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]
Schedule = Callable[[float], float]  # From the run's progress, 0 to 1, to a factor on the rate.

SCHEDULES: dict[str, Schedule] = {
    "constant": lambda progress: 1.0,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "linear": lambda progress: 1 - progress,
}

default_optimizer: MakeOptimizer = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
# One rate cannot suit every model. With this bound the default one does not diverge.
DEFAULT_MAX_GRADIENT_NORM = 2.0


@dataclass(frozen=True)
class Recipe:
    make: MakeOptimizer
    learning_rate: float | None
    schedule: Schedule
    max_gradient_norm: float | None


class RoundOptimizer:
    """Steps 16-bit parameters through float32 copies.

    Without them, small steps round to nothing, and Adam's epsilon underflows to give NaN.
    """

    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], progress: float) -> None:
        self._optimizer = recipe.make(list(parameters))
        self._max_gradient_norm = recipe.max_gradient_norm
        self._parameters = parameters
        self._copies = {
            parameter: nn.Parameter(parameter.detach().float())
            for parameter in parameters
            if parameter.element_size() < 4
        }
        self._stepped = [self._copies.get(parameter, parameter) for parameter in parameters]
        for group in self._optimizer.param_groups:
            group["params"] = [self._copies.get(each, each) for each in group["params"]]
            group["lr"] = (recipe.learning_rate or group["lr"]) * recipe.schedule(progress)
        for parameter, copy in self._copies.items():
            if parameter in self._optimizer.state:  # Adagrad makes its state at once.
                state = self._optimizer.state.pop(parameter)
                self._optimizer.state[copy] = {key: each.float() for key, each in state.items()}
        self._clear_gradients()

    def step(self) -> None:
        """Apply the parameters' gradients, and clear them."""
        for parameter, copy in self._copies.items():
            copy.grad = None if parameter.grad is None else parameter.grad.float()
        if self._max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self._stepped, self._max_gradient_norm)
        self._optimizer.step()
        for parameter, copy in self._copies.items():
            parameter.detach().copy_(copy.detach())
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None


def proximal_pulls(parameters: list[nn.Parameter], mu: float) -> list[Callable[[Tensor], Tensor]]:
    """For each parameter, what adds FedProx's mu * (local - global) to a gradient."""

    def pull(parameter: Tensor, anchor: Tensor, gradient: Tensor) -> Tensor:
        return torch.add(gradient, parameter.detach() - anchor, alpha=mu)

    return [partial(pull, parameter, parameter.detach().clone()) for parameter in parameters]


@contextmanager
def proximal_term(parameters: list[nn.Parameter], mu: float) -> Iterator[None]:
    """FedProx as hooks on the gradients, so that it holds in a user's own loop too."""
    with ExitStack() as hooks:
        if mu:
            for parameter, pull in zip(parameters, proximal_pulls(parameters, mu), strict=True):
                hooks.enter_context(parameter.register_hook(pull))  # type: ignore[no-untyped-call]
        yield
