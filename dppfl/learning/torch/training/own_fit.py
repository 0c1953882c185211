"""Runs the user's own `fit`, and refuses one whose work would not reach the model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dppfl.learning.torch.data.batches import Data
from dppfl.learning.torch.state.isolated_model import objects_of
from dppfl.learning.torch.state.parts import Values, same_values
from dppfl.learning.torch.state.snapshot import Snapshot
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.learning.torch.training import changes
from dppfl.learning.torch.training.proximal import ProximalTerm, parameters_of
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context, Weights

Fit = Callable[[nn.Module, Data, Context], object]

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

# For each optimiser that is still alive: who stepped it last, and the state that was left in it.
_left_in: WeakKeyDictionary[Optimizer, tuple[int | None, list[object]]] = WeakKeyDictionary()


def run_fit(
    fit: Fit, state: ModelState, weights: Weights, data: Data, context: Context, score: object
) -> None:
    activity = _Activity(state)
    with (
        _leaving_alone(score, state),
        _own_optimizers(context.client, state),
        register_optimizer_step_pre_hook(activity.note_step),
        ProximalTerm(state.trainable, context.proximal_mu).in_any_loop(),
    ):
        returned = fit(state.model, data, context)
    _require_same_model(state, returned)
    # Later, a client may well have nothing left to learn.
    if not context.committed:
        changes.require_only_sent_changes(state, may_replace=True)
        activity.require_some(weights, state.weights())


@contextmanager
def _leaving_alone(score: object, state: ModelState) -> Iterator[None]:
    """If the block trained a module that `score` uses, the score would not be the saved model's."""
    named = {name: each for name, each in objects_of("score", score) if isinstance(each, nn.Module)}
    if isinstance(score, MethodType):  # Its object may hold modules that only `fit` uses.
        used = getattr(getattr(score, "__code__", None), "co_names", ())
        named = {name: each for name, each in named.items() if name.partition(".")[2] in used}
    found = Snapshot(named, outside=[*state.model.modules(), *state.tensors().values()])
    yield
    for part in found.changed():
        if isinstance(part.target, nn.Parameter) and isinstance(part, Values):
            raise InputError(
                f"`fit` changed {part.name!r}, which `score` uses but which lies outside the "
                "model, so the saved model would score otherwise: make it a part of the model"
            )


@contextmanager
def _own_optimizers(client: int, state: ModelState) -> Iterator[None]:
    """In one process, a global optimiser would pass its momentum from client to client."""
    stepped: set[Optimizer] = set()

    def check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in stepped:
            return
        last, left = _left_in.get(optimizer, (client, []))
        if last != client and set(map(id, left)) & set(map(id, optimizer.state.values())):
            _left_in[optimizer] = None, left  # Every client fails, so the run ends at once.
            raise InputError(
                "`fit` steps one optimiser for several clients, so each goes on from another's "
                "state: make the optimiser inside `fit`, or keep one for each `context.client`"
            )
        stepped.add(optimizer)

    with register_optimizer_step_pre_hook(check):
        yield
    undone = {id(part.target) for part in state.pristine.parts}
    for optimizer in stepped:
        if id(optimizer) not in undone:
            _left_in[optimizer] = client, list(filter(None, optimizer.state.values()))


class _Activity:
    """Tells a `fit` that had nothing to learn from one that trains something else."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._stepped_model = self._stepped_other = False
        self._writes = self._count_writes()

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._state.trainable)

    def note_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        ours = set(self._state.trainable).intersection(parameters_of(optimizer))
        closure = len(args) > 1 or "closure" in kwargs
        self._stepped_model |= any(closure or each.grad is not None for each in ours)
        self._stepped_other |= not ours

    def require_some(self, before: Weights, after: Weights) -> None:
        written = self._count_writes() > self._writes  # Such as by a step at a rate of 0.
        if self._stepped_model or written or changes.parameters_moved(self._state, before, after):
            return
        gradients = [each.grad for each in self._state.trainable if each.grad is not None]
        if self._stepped_other:
            why = "its optimiser is over other parameters, such as those of a copy"
        elif not gradients:
            learnt = [name for name in self._state.buffers if not name.endswith(_STATISTICS)]
            if changes.any_moved(learnt, before, after):
                return  # It learns without gradients, as a nearest-mean classifier does.
            why = "no optimiser applied a gradient to it"
        elif any(gradient.to_dense().any() for gradient in gradients):
            why = "it computes gradients, but never calls the optimiser's step()"
        else:
            return
        raise InputError(
            f"`fit` moved no weight of the model: {why}. Train the model that `fit` is given, "
            "or load a copy's result into it with load_state_dict"
        )


def _require_same_model(state: ModelState, returned: object) -> None:
    """A wrapper of the model is the model, and so is a copy or state dict of its numbers."""
    ours: list[Tensor]
    theirs: list[Tensor]
    if isinstance(returned, nn.Module) and state.model not in returned.modules():
        ours, theirs = list(state.model.parameters()), list(returned.parameters())
    elif isinstance(returned, Mapping) and returned.keys() == state.originals.keys():
        names = [name for name, each in returned.items() if isinstance(each, Tensor)]
        ours, theirs = ([held[name] for name in names] for held in (state.tensors(), returned))
    else:
        return
    if len(ours) != len(theirs) or not all(
        one is other or same_values(one.detach(), other.detach())
        for one, other in zip(ours, theirs, strict=True)
    ):
        raise InputError(
            "`fit` returned another model's weights, and only those of the model that it is given "
            "are sent: train that model, or load the others into it with load_state_dict"
        )
