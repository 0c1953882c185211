"""One client's training without privacy, and the checks that all it learnt is sent."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dppfl.learning.torch.data.batches import Batching, Data
from dppfl.learning.torch.scorer import Scorer
from dppfl.learning.torch.seeding import seeded
from dppfl.learning.torch.state.parts import GeneratorState, Items, same_values
from dppfl.learning.torch.state.snapshot import Snapshot, restore
from dppfl.learning.torch.training import changes
from dppfl.learning.torch.training.objectives import Loss, batch_loss, forward
from dppfl.learning.torch.training.optimizer import Recipe, RoundOptimizer
from dppfl.learning.torch.training.own_fit import Fit, run_fit
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Context, Weights

Step = Callable[[nn.Module, Any], Tensor]

_EXAMPLES_ASKED = 8  # To compare two models' answers.
_SHORTEST_DRAWN_LIST = 4  # Shorter lists are mostly sizes.


@dataclass(frozen=True)
class Loop:
    """The user's arguments that say how to train."""

    epochs: int
    steps: int | None
    batching: Batching
    recipe: Recipe
    loss: Loss | None
    step: Step | None
    fit: Fit | None


class Trainer:
    def __init__(self, loop: Loop, scorer: Scorer) -> None:
        self._loop, self._scorer = loop, scorer
        self._isolated, self._datasets = scorer.isolated, scorer.datasets
        self._state = scorer.isolated.state

    def train(
        self, weights: Weights, data: Data, context: Context, *, trial: bool = False
    ) -> Weights:
        """A `trial` ends after one step, and the client does not find its changes to the data."""
        state, fit, as_left = self._state, self._loop.fit, None
        if fit is None:
            work = partial(self._run_epochs, self._step_for(data), weights, data, context, trial)
        elif trial:
            work = partial(self._try_forward, data)
        else:
            work = partial(run_fit, fit, state, weights, data, context, self._scorer.own_score)
        with self._isolated.training(weights, context.seed) as model:
            with self._datasets.borrowed(data, None if trial else context.client, context.seed):
                work()
            may_replace = fit is not None and not context.proximal_mu
            changes.require_only_sent_changes(state, may_replace=may_replace)
            changes.require_nothing_learnt_outside(state, self._isolated.helpers)
            trained = state.weights()
            changed = state.pristine.changed(but_for=state.tensors().values())
            if unsent := changes.unsent_tensors(state, state.pristine.changed_tensors(changed)):
                restore(part for part in changed if isinstance(part, GeneratorState))
                numbers, as_left = changes.plain_numbers(changed), self._answer(model, data)
        # Whether such a tensor is learnt or only a cache shows in the model's answers alone.
        # A number that training sets, such as an annealed temperature, is not the tensor's doing.
        if as_left is not None and not any(
            changes.same_answers(as_left, self._pristine_answer(trained, data, kept))
            for kept in ([], numbers)
        ):
            names = ", ".join(repr(name) for name, _ in unsent[:3])
            raise InputError(
                f"the model's outputs depend on what training left in {names}, which is not in the "
                "state dict and so is never sent or saved: make it with register_buffer (and "
                "persistent=True) in `make_model`, or reset it before each use"
            )
        return trained

    def try_one_step(self, data: Data) -> None:
        """Meet now what would make every round fail. Nothing of it is kept."""
        self.train(self._state.initial, data, Context(0, 1, 1, 0, 1, self._scorer.seed), trial=True)

    def require_reloadable(self, make_another: Callable[[], nn.Module], data: Data) -> None:
        """Tensors that `make_model` draws at random, and that no file holds, would be lost."""
        state = self._state
        # A pretrained model is slow to make again, and `transformers` saves all that it draws.
        layers = dict(state.model.named_modules())
        unsaved = {
            name: tensor
            for name, tensor in changes.unsent_tensors(state, _numbers(state.pristine))
            if not type(layers.get(name.rpartition(".")[0])).__module__.startswith("transformers.")
        }
        if not unsaved or (other := make_another()) is state.model:
            return
        again = dict(_numbers(Snapshot({"": other.to(state.device)}, values=False)))
        drawn = [
            n for n, tensor in unsaved.items() if not same_values(tensor, again.get(n, tensor))
        ]
        if drawn and (ours := self._pristine_answer(state.initial, data)) is not None:
            other.load_state_dict(state.originals)
            if not changes.same_answers(ours, self._answer(other, data)):
                raise InputError(
                    f"`make_model` draws {drawn[0]!r} at random, but it is not in the state dict, "
                    "so the saved model would not be the trained one: use register_buffer for a "
                    "tensor, and nn.ModuleList for a list of layers"
                )

    def _run_epochs(
        self, step: Step, weights: Weights, data: Data, context: Context, trial: bool
    ) -> None:
        state = self._state
        optimizer = RoundOptimizer(self._loop.recipe, state.trainable, context)
        for batch in itertools.islice(self._stream(data, context), self._loop.steps):
            optimizer.descend(partial(step, state.model, batch))
            if trial and optimizer.had_gradient:
                return
        if context.committed or optimizer.had_gradient:
            return
        changes.require_nothing_learnt_outside(state, self._isolated.helpers)
        if not changes.parameters_moved(state, weights, state.weights()):
            raise InputError(
                "training moved no weight, because no gradient reached the model: the loss is "
                "detached from it. Compute the loss from the outputs of the model that is passed "
                "in, without detach(), item(), argmax() or torch.no_grad()"
            )

    def _stream(self, data: Data, context: Context) -> Iterator[Any]:
        loop = self._loop
        for done in range(loop.epochs) if loop.steps is None else itertools.count():
            if set_epoch := getattr(getattr(data, "sampler", None), "set_epoch", None):
                set_epoch(context.seed + done)
            yield from loop.batching.on_model(data, self._state, shuffle=True)

    def _step_for(self, data: Data) -> Step:
        loop = self._loop
        labels = None if loop.step or loop.loss else self._scorer.labels(data)
        return loop.step or partial(batch_loss, loss=loop.loss, labels=labels)

    def _try_forward(self, data: Data) -> None:
        """`fit` is not run, but a batch in the usual form shows what the layers do to buffers."""
        with suppress(Exception):
            forward(self._state.model, self._first_batch(data))

    def _first_batch(self, data: Data) -> Any:
        batching = replace(self._loop.batching, size=min(self._loop.batching.size, _EXAMPLES_ASKED))
        return next(batching.on_model(data, self._state, shuffle=False))

    def _pristine_answer(self, weights: Weights, data: Data, numbers: Iterable[Any] = ()) -> Any:
        with self._isolated.scoring(weights, self._scorer.seed) as model:
            for attributes, values in numbers:
                attributes.update(values)
            return self._answer(model, data)

    def _answer(self, model: nn.Module, data: Data) -> Any:
        """What the model says in evaluation, by the first means that works; None if none does."""
        own_score, common, step = self._scorer.own_score, self._scorer.common, self._loop.step
        means: list[tuple[Data, Callable[[], Any]]] = []
        if own_score is not None and common is not None:
            means.append((common, lambda: float(own_score(model, common))))
        means.append((data, lambda: forward(model, self._first_batch(data))[0]))
        if step is not None:
            means.append((data, lambda: step(model, self._first_batch(data))))
        for used, ask in means:
            with (
                suppress(Exception),
                self._isolated.helpers.applied(),
                self._datasets.borrowed(used),
                seeded(self._scorer.seed, self._state.device),
                torch.no_grad(),
            ):
                model.eval()
                return changes.numbers_in(ask())
        return None


def _numbers(snapshot: Snapshot) -> list[tuple[str, Any]]:
    """Its tensors and arrays, and its lists of numbers, such as a permutation."""
    sparse = [(name, each.to_sparse().coalesce().values()) for name, each in snapshot.sparse]
    lists = [
        (part.name, np.array(part.saved))
        for part in snapshot.parts
        if isinstance(part, Items)
        and len(part.saved) >= _SHORTEST_DRAWN_LIST
        and all(isinstance(each, int | float | np.number) for each in part.saved)
    ]
    return [*snapshot.tensors, *sparse, *lists]
