"""A task made from a torch model and each client's data set."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from dppfl.learning.torch import arguments
from dppfl.learning.torch.data.batches import Batching, Collate, Data
from dppfl.learning.torch.data.data_sets import DataSets
from dppfl.learning.torch.measures import Metric, own_measure
from dppfl.learning.torch.scorer import Score, Scorer
from dppfl.learning.torch.seeding import ONE_AT_A_TIME
from dppfl.learning.torch.settings import (
    Plain,
    function_settings,
    optimizer_settings,
    schedule_settings,
    structure_digest,
)
from dppfl.learning.torch.state.isolated_model import IsolatedModel, MakeModel, new_model
from dppfl.learning.torch.state.tensors import ModelState
from dppfl.learning.torch.training.objectives import Loss
from dppfl.learning.torch.training.optimizer import MakeOptimizer, Schedule
from dppfl.learning.torch.training.own_fit import Fit
from dppfl.learning.torch.training.trainer import Loop, Step, Trainer
from dppfl.learning.user_task import blame
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.task import PrivacySettings
from dppfl.schemas.task import Context, Weights

if TYPE_CHECKING:
    from dppfl.learning.privacy.training import PrivateTraining

USUAL_BATCH_SIZE = 32
# Scoring keeps no activations for a backward pass, so more examples fit.
SCORING_BATCH_FACTOR = 4


class TorchTask:
    """Federates the model `make_model()`, which client `index` trains on `client_dataset(index)`.

    With no other argument it is a classifier: cross-entropy, one epoch of SGD a round, accuracy.

    Args:
        validation: Data that every party scores on. `test` is only reported; `holdout` is for the
            cohort gate, and clients do not hold it.
        steps: Batches a round, in place of whole `epochs`.
        loss: `loss(outputs, targets)`.
        metric: `metric(outputs, targets)` over the whole data set; higher is better.
        optimizer: `optimizer(parameters)`, made anew each round. `learning_rate` replaces its rate.
        schedule: "constant", "cosine", "linear", or a function from the run's progress (0 to 1)
            to a factor on the learning rate.
        step: `step(model, batch)` returns the loss of one batch.
        fit: `fit(model, data, context)` replaces a client's whole training loop.
        score: `score(model, data)` replaces the whole scoring loop.
        score_name: What your `metric` or `score` measures. By default, the function's name.
        epsilon: With `delta`, each client's budget of differential privacy. `clip_norm` bounds one
            record's gradient.
        seed: Fixes what `make_model` and `client_dataset` draw from the global generators.
            By default, the run's seed does.
    """

    def __init__(
        self,
        make_model: MakeModel,
        client_dataset: Callable[[int], Data] | Sequence[Data],
        validation: Data | None = None,
        *,
        test: Data | None = None,
        holdout: Data | None = None,
        epochs: int = 1,
        steps: int | None = None,
        batch_size: int | None = None,
        collate: Collate | None = None,
        loss: Loss | None = None,
        metric: Metric | None = None,
        optimizer: MakeOptimizer | None = None,
        learning_rate: float | None = None,
        schedule: str | Schedule = "constant",
        step: Step | None = None,
        fit: Fit | None = None,
        score: Score | None = None,
        score_name: str | None = None,
        epsilon: float | None = None,
        delta: float | None = None,
        clip_norm: float | None = None,
        device: str | torch.device | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(client_dataset, Sequence):
            client_dataset = partial(arguments.listed_dataset, client_dataset)
        functions = {"loss": loss, "metric": metric, "step": step, "fit": fit, "score": score}
        self._functions: dict[str, Any] = functions | {"collate": collate}
        arguments.require_functions(make_model=make_model, client_dataset=client_dataset)
        arguments.require_functions(optimizer=optimizer, **self._functions)
        arguments.require_counts(epochs=epochs, steps=steps, batch_size=batch_size)
        chosen_epochs = None if epochs == 1 else epochs
        arguments.refuse_ignored("steps", steps, epochs=chosen_epochs)
        arguments.refuse_ignored("step", step, loss=loss)
        arguments.refuse_ignored("score", score, metric=metric)
        arguments.refuse_ignored(
            "fit",
            fit,
            loss=loss,
            step=step,
            optimizer=optimizer,
            learning_rate=learning_rate,
            epochs=chosen_epochs,
            steps=steps,
            schedule=None if schedule == "constant" else schedule,
        )
        self._validation, self._test, self._holdout = validation, test, holdout
        common = {"validation": validation, "test": test, "holdout": holdout}
        self._common = [data for data in common.values() if data is not None]
        for name, data in common.items():
            if data is not None:
                arguments.require_examples(f"`{name}`", data)
        self._batch_arguments = {"batch_size": batch_size, "collate": collate}
        if score is None and not all(isinstance(data, DataLoader) for data in self._common):
            self._batch_arguments = {}  # Scoring uses them, whatever the clients' data is.
        arguments.refuse_ignored("fit", fit, **self._batch_arguments)

        batching = Batching(batch_size or USUAL_BATCH_SIZE, collate, exact_targets=step is None)
        recipe = arguments.chosen_recipe(optimizer, learning_rate, schedule)
        self._loop = Loop(epochs, steps, batching, recipe, loss, step, fit)
        self._make_model, self._make_dataset = make_model, client_dataset
        self._has_optimizer, self._schedule = optimizer is not None, schedule
        self._score_name = arguments.chosen_score_name(score_name, metric or score)
        self._device = arguments.chosen_device(device)
        self._own_seed = arguments.chosen_seed(seed)
        self._privacy: PrivacySettings | None = None
        self._isolated: IsolatedModel | None = None
        self._private: PrivateTraining | None = None
        self._datasets: DataSets
        self._tried: bool
        self._start_from(self._own_seed or 0)
        if budget := arguments.chosen_budget(epsilon=epsilon, delta=delta, clip_norm=clip_norm):
            self.use_privacy(budget)

    def initial_weights(self) -> Weights:
        return {name: array.copy() for name, array in self._state.initial.items()}

    def train(self, weights: Weights, context: Context) -> Weights:
        with ONE_AT_A_TIME:
            data, scorer = self.client_dataset(context.client), self._scorer()
            if self._private is None:
                return Trainer(self._loop, scorer).train(weights, data, context)
            # Nothing here may depend on the records, or on a seed that is public.
            seed = secrets.randbits(63)
            with (
                scorer.isolated.training(weights, seed),
                self._datasets.borrowed(data, seed=seed, strict=False),
            ):
                return self._private.train(scorer.isolated.state, data, context)

    def evaluate(self, weights: Weights) -> float | None:
        return self._score(weights, self._validation)

    def test_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._test)

    def holdout_score(self, weights: Weights) -> float | None:
        return self._score(weights, self._holdout)

    def score_name(self) -> str:
        own = next((name for name in ("metric", "score") if self._functions[name]), None)
        if own and not self._common:
            raise InputError(f"`{own}` has nothing to score: pass `validation` or `test` data")
        if own or not self._common:
            return self._score_name
        with blame("the model cannot be scored"):
            return self._scorer().measure(self._common[0]).name

    def samples(self, client: int) -> int:
        return self._datasets.count(self.client_dataset(client))

    def buffers(self) -> list[str]:
        return self._state.buffers

    def frozen_weights(self) -> Weights:
        return self._state.frozen_weights()

    def use_frozen_weights(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._state.replace_frozen(weights)

    def use_seed(self, seed: int) -> None:
        """Each run calls it first, so it also ends what an earlier run left in the data."""
        self._datasets.forget_changes()
        if self._own_seed is None and seed != self._seed:
            self._start_from(seed)

    def settings(self) -> dict[str, Plain]:
        loop, state = self._loop, self._state
        found: dict[str, Plain] = {"epochs": loop.epochs, "steps": loop.steps}
        found |= {"batch_size": loop.batching.size, "seed": self._own_seed}
        with self._scorer().isolated.scoring(state.initial, self._seed) as model:
            found["make_model"] = structure_digest(model)
            if loop.fit is None:
                found |= schedule_settings(self._schedule)
                optimizer = loop.recipe.make(list(state.trainable))
                found |= optimizer_settings(optimizer, loop.recipe.learning_rate)
            for name, function in self._functions.items():
                found |= function_settings(name, function)
        return found | (msgspec.structs.asdict(self._privacy) if self._privacy else {})

    def describe(self) -> str:
        model = self._state.model
        trained = sum(parameter.numel() for parameter in self._state.trainable)
        frozen = sum(parameter.numel() for parameter in model.parameters()) - trained
        return (
            f"{type(model).__name__} on {self._device}: {trained:,} parameters train"
            + (f", {frozen:,} are frozen" if frozen else "")
            + self._describe_privacy()
        )

    def check_client(self, client: int) -> None:
        with ONE_AT_A_TIME:
            data, scorer = self.client_dataset(client), self._scorer()
            arguments.refuse_ignored_by_loader(client, data, **self._batch_arguments)
            if self._private is not None:
                with (
                    scorer.isolated.training(self._state.initial, self._seed),
                    self._datasets.borrowed(data, strict=False),
                ):
                    self._private.check(self._state, data)
            if not self._tried:
                self._try(data, scorer)
                self._tried = True

    def use_privacy(self, settings: PrivacySettings) -> None:
        if self._privacy not in (None, settings):
            raise InputError("`privacy` differs from the task's own `epsilon` and `delta`: set one")
        arguments.refuse_ignored("fit", self._loop.fit, epsilon=settings.epsilon)
        arguments.require_nothing_to_train(self._loop.loss)  # A private step may not be tried.
        if self._privacy is None:
            self._private = self._private_training(settings, self._scorer())
            self._privacy = settings

    def privacy_spent(self, context: Context) -> tuple[float, float] | None:
        self._scorer()
        return None if self._private is None else self._private.spent(context)

    def privacy_order(self, context: Context) -> int | None:
        self._scorer()
        return None if self._private is None else self._private.order(context)

    def client_dataset(self, client: int) -> Data:
        return self._datasets.of(client)

    def _start_from(self, seed: int) -> None:
        self._seed, self._tried = seed, False
        self._built: Scorer | None = None
        hands_out = bool(self._loop.fit or self._functions["score"])
        self._datasets = DataSets(
            self._make_dataset, seed, self._device, self._loop.batching.collate, hands_out=hands_out
        )

    @property
    def _state(self) -> ModelState:
        return self._scorer().isolated.state

    def _scorer(self) -> Scorer:
        """Builds the model at first use, when the run's seed is known."""
        with ONE_AT_A_TIME:
            if self._built is None:
                loop, metric = self._loop, self._functions["metric"]
                scorer = Scorer(
                    self._isolated_model(),
                    self._datasets,
                    replace(loop.batching, size=loop.batching.size * SCORING_BATCH_FACTOR),
                    self._seed,
                    common=self._common[0] if self._common else None,
                    own_measure=own_measure(self._score_name, metric) if metric else None,
                    own_score=self._functions["score"],
                    loss=loop.loss or loop.step or loop.fit,
                )
                if self._privacy is not None:
                    self._private = self._private_training(self._privacy, scorer)
                self._built = scorer
            return self._built

    def _isolated_model(self) -> IsolatedModel:
        loop = self._loop
        # No seed changes a module that was passed in, and by now its owner may have.
        if self._isolated is None or self._isolated.state.model is not self._make_model:
            self._isolated = None
            model = new_model(self._make_model, self._seed, self._device)
            if loop.fit is None:
                arguments.refuse_ignored_lightning(
                    model, has_step=loop.step is not None, has_optimizer=self._has_optimizer
                )
            functions = self._functions | {"make_model": self._make_model}
            isolated = IsolatedModel(model, functions, self._device)
            if loop.fit is None:
                with isolated.training(isolated.state.initial, self._seed):
                    loop.recipe.checked(isolated.state.trainable)
            self._isolated = isolated
        return self._isolated

    def _try(self, data: Data, scorer: Scorer) -> None:
        with blame("the model cannot be scored"):
            scorer.try_one_batch()
        if self._private is not None:
            # A refusal must not depend on a client's records, so only common data is tried.
            if scorer.common is None or scorer.own_score is not None:
                return
            data = scorer.common
        trainer = Trainer(self._loop, scorer)
        with blame("a trial step of training failed"):
            try:
                trainer.try_one_step(data)
            except Exception as error:
                # The user's `step` need not take examples in the form of the common data.
                if isinstance(error, InputError) or not (self._private and self._loop.step):
                    raise
            trainer.require_reloadable(self._another_model, data)

    def _another_model(self) -> torch.nn.Module:
        """The user's variables may name the last model made, so the one to train is made anew."""
        model = new_model(self._make_model, self._seed + 1, self._device)
        if model is not self._state.model:
            self._isolated = self._built = None
        return model

    def _private_training(self, settings: PrivacySettings, scorer: Scorer) -> "PrivateTraining":
        try:
            from dppfl.learning.privacy.training import PrivateTraining
        except ModuleNotFoundError as error:
            raise InputError(
                f"differential privacy needs {error.name}: install the extra, dppfl[privacy]"
            ) from error
        loop, state = self._loop, scorer.isolated.state
        labels = None if loop.loss or loop.step else scorer.common_labels()
        private = PrivateTraining(settings, loop, labels)
        with scorer.isolated.training(state.initial, self._seed):
            private.check_model(state)
        return private

    def _describe_privacy(self) -> str:
        if self._privacy is None:
            return ""
        return f"; DP-SGD with ε = {self._privacy.epsilon:g}, δ = {self._privacy.delta:g}"

    def _score(self, weights: Weights, data: Data | None) -> float | None:
        with ONE_AT_A_TIME:
            return None if data is None else self._scorer().score(weights, data)
