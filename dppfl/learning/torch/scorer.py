"""Scores of a model on the data that parties hold in common."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from torch import nn

from dppfl.learning.torch.data.batches import Batching, Data
from dppfl.learning.torch.data.data_sets import DataSets
from dppfl.learning.torch.data.labels import Labels
from dppfl.learning.torch.measures import Measure, default_measure
from dppfl.learning.torch.state.isolated_model import IsolatedModel
from dppfl.learning.torch.training.objectives import is_torchs_own, puts_classes_last
from dppfl.schemas.task import Weights

Score = Callable[[nn.Module, Data], float]


@dataclass(frozen=True)
class Scorer:
    isolated: IsolatedModel
    datasets: DataSets
    batching: Batching
    seed: int
    common: Data | None  # The first of the validation, test and holdout sets that is given.
    own_measure: Measure | None
    own_score: Score | None
    loss: object  # What trains the model, which shows what its outputs mean.
    _measures: dict[int, Measure] = field(default_factory=dict)
    _logits_last: dict[int, bool] = field(default_factory=dict)

    def score(self, weights: Weights, data: Data) -> float:
        if self.own_score:
            with self._scoring(weights, data) as model:
                return float(self.own_score(model, data))
        measure = self.measure(data)
        with self._scoring(weights, data) as model:
            return float(measure.finish(*measure.gather(model, self.batches(data))))

    def try_one_batch(self) -> None:
        """The user's own `metric` is not called, since it may need more than one batch."""
        if self.common is not None and self.own_score is None:
            measure = self.measure(self.common)
            with self._scoring(self.isolated.state.initial, self.common) as model:
                measure.gather(model, islice(self.batches(self.common), 1))

    def measure(self, data: Data) -> Measure:
        if self.own_measure is not None:
            return self.own_measure
        if id(data) not in self._measures:
            labels = self.labels(data)
            with self._scoring(self.isolated.state.initial, data) as model:
                batch = next(self.batches(data))
                self._measures[id(data)] = default_measure(model, batch, labels, self.loss)
        return self._measures[id(data)]

    def labels(self, data: Data) -> Labels:
        own, common = self.datasets.labels(data), self.common_labels()
        if common is None:
            return self._with_axis(own, data)
        return replace(own.beside(common), logits_last=common.logits_last)

    def common_labels(self) -> Labels | None:
        """Data for the user's own `score` may have any form."""
        if self.common is None or self.own_score:
            return None
        return self._with_axis(self.datasets.labels(self.common), self.common)

    def _with_axis(self, labels: Labels, data: Data) -> Labels:
        if not labels.wide or is_torchs_own(self.loss):
            return labels
        if id(data) not in self._logits_last:
            with self._scoring(self.isolated.state.initial, data) as model:
                self._logits_last[id(data)] = puts_classes_last(model, self.batches(data))
        return replace(labels, logits_last=self._logits_last[id(data)])

    def batches(self, data: Data) -> Iterator[Any]:
        return self.batching.on_model(data, self.isolated.state, shuffle=False)

    @contextmanager
    def _scoring(self, weights: Weights, data: Data) -> Iterator[nn.Module]:
        with self.datasets.borrowed(data), self.isolated.scoring(weights, self.seed) as model:
            yield model
