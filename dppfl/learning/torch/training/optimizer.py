"""A client's optimiser for one round."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dppfl.learning.torch.training.proximal import ProximalTerm, parameters_of
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context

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

_REMEDY = "pass a function such as `lambda parameters: torch.optim.Adam(parameters, lr=0.001)`"


@dataclass(frozen=True)
class Recipe:
    make: MakeOptimizer
    learning_rate: float | None
    schedule: Schedule
    max_gradient_norm: float | None

    def checked(self, parameters: list[nn.Parameter]) -> Optimizer:
        """An optimiser as the user's function makes it, if that function is fit for use."""
        optimizer = self.make(list(parameters))
        if not hasattr(optimizer, "param_groups"):
            raise InputError(
                f"`optimizer` returned a {type(optimizer).__name__}, not an optimiser: {_REMEDY}"
            )
        if not set(parameters_of(optimizer)) <= set(parameters):
            raise InputError(
                "`optimizer` is not over the parameters that it is given, so its steps would "
                f"move nothing that is sent: {_REMEDY}"
            )
        if self.make(list(parameters)) is optimizer:
            raise InputError(
                "`optimizer` returns the same object each time, so one client would go on from "
                f"another's state: {_REMEDY}"
            )
        rates = {group.get("lr") for group in optimizer.param_groups}
        if self.learning_rate is not None and len(rates) > 1:
            raise InputError(
                "`learning_rate` would replace the different rates of the optimiser's parameter "
                "groups: set the rates in `optimizer` alone"
            )
        if None in rates and (self.learning_rate or self.schedule is not SCHEDULES["constant"]):
            raise InputError("`optimizer` has no rate for `learning_rate` or `schedule` to set")
        return optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    """Such an optimiser, as LBFGS is, computes a batch's loss several times for one step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class RoundOptimizer:
    """Adds FedProx's term to each step, and steps 16-bit parameters through float32 copies.

    Without those, small steps round to nothing, and Adam's epsilon underflows to give NaN.
    """

    def __init__(self, recipe: Recipe, parameters: list[nn.Parameter], context: Context) -> None:
        self._optimizer = recipe.make(list(parameters))
        self._needs_closure = needs_closure(self._optimizer)
        self._max_gradient_norm = recipe.max_gradient_norm
        self._parameters, self._own = parameters, parameters_of(self._optimizer)
        self._proximal = ProximalTerm(parameters, context.proximal_mu)
        self.had_gradient = False
        self._copies = {
            parameter: nn.Parameter(parameter.detach().float())
            for parameter in parameters
            if parameter.element_size() < 4
        }
        self._stepped = [self._copies.get(parameter, parameter) for parameter in parameters]
        progress = min(context.committed / context.rounds, 1)
        factor = recipe.schedule(progress)
        if not 0 <= factor < math.inf:
            raise InputError(f"`schedule` gives {factor!r} at {progress:g}: it must be 0 or more")
        # The groups may be the user's own dicts, which the next client's optimiser gets too.
        self._optimizer.param_groups[:] = map(dict, self._optimizer.param_groups)
        for group in self._optimizer.param_groups:
            group["params"][:] = [self._copies.get(each, each) for each in group["params"]]
            if group.get("lr") is not None:
                group["lr"] = (recipe.learning_rate or group["lr"]) * factor
        for parameter, copy in self._copies.items():
            if parameter in self._optimizer.state:  # Adagrad makes its state at once.
                state = self._optimizer.state.pop(parameter)
                self._optimizer.state[copy] = {key: each.float() for key, each in state.items()}
        self._clear_gradients()

    def step(self) -> None:
        """Apply the parameters' gradients, and clear them."""
        self._proximal.add(self._own, self._optimizer)
        self._pass_gradients()
        self._optimizer.step()
        self._finish_step()

    def descend(self, batch_loss: Callable[[], object]) -> None:
        """One step on one batch."""

        def closure() -> Tensor:
            self._finish_step()
            loss = self._backward(batch_loss()) + self._proximal.add(self._own, self._optimizer)
            self._pass_gradients()
            return loss

        if self._needs_closure:
            self._optimizer.step(closure)  # type: ignore[arg-type]
            self._finish_step()
        else:
            self._backward(batch_loss())
            self.step()

    def _backward(self, loss: object) -> Tensor:
        if isinstance(loss, int | float):  # Such as 0 for a batch with no pair to compare.
            loss = torch.tensor(loss)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise InputError(f"`loss` or `step` must return one number as a tensor, not {found}")
        if loss.requires_grad:
            loss.backward()  # type: ignore[no-untyped-call]
        self.had_gradient = self.had_gradient or any(each.grad is not None for each in self._own)
        return loss.detach()

    def _pass_gradients(self) -> None:
        for parameter, copy in self._copies.items():
            copy.grad = None if parameter.grad is None else parameter.grad.float()
        if self._max_gradient_norm is not None:
            for parameter in self._stepped:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()  # torch has no norm for it.
            nn.utils.clip_grad_norm_(self._stepped, self._max_gradient_norm)

    def _finish_step(self) -> None:
        for parameter, copy in self._copies.items():
            parameter.detach().copy_(copy.detach())
        self._clear_gradients()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
