"""The simulated clients' task: a tiny model, and an update that is new at every attempt."""

import random

import numpy as np

from dppfl.schemas.task import Context, Weights
from dppfl.soak.simulator.network import Conditions

LARGEST_CHANGE = 4.0
_HUGE = (30, 5000)  # Times an ordinary update.


class RandomTask:
    def __init__(self, seed: int, conditions: Conditions, declared_range: float | None) -> None:
        self._reach = min(declared_range or LARGEST_CHANGE, LARGEST_CHANGE)
        self._seed, self._conditions = seed, conditions
        self._dice = random.Random(f"task {seed}")

    def initial_weights(self) -> Weights:
        """Only a model without float64 may use the narrow field unasked."""
        dtype = np.float64 if self._seed % 5 in (0, 2) else np.float32
        return {
            "weight": np.array([0.5, -20.0, 100.0, 0.0], dtype),
            "running_mean": np.array([1.0, 138.0], np.float32),
            "steps": np.array(2**24 + 1, np.int64),
        }

    def train(self, weights: Weights, context: Context) -> Weights:
        dice = self._dice
        for name, times in self._strides(context.round).items():
            if name == "steps":
                weights[name] += times * dice.randint(self._reach >= 1, int(self._reach))
                continue
            # Rounding to float32 can double a tiny change. No ordinary update is an outlier.
            reach = 0.45 * times * self._reach
            weights[name] += [
                dice.choice((-reach, reach)) * dice.uniform(0.3, 1) for _ in weights[name]
            ]
        if self._conditions.strikes("task_failure", self._conditions.faults.task_failure):
            weights["weight"][0] = self._dice.choice([np.nan, np.inf, 1e15])
            if self._dice.random() < 0.25:
                raise RuntimeError("the task fails")
        return weights

    def _strides(self, round: int) -> dict[str, int]:
        """How far each tensor moves, in ordinary updates."""
        dice, chance = self._dice, self._conditions.faults.odd_update
        strides = dict.fromkeys(("weight", "running_mean", "steps"), 1)
        of_the_round = random.Random(f"resting {self._seed} {round}")
        # Most clients leave the same part alone, so that the others change it alone.
        if of_the_round.random() < chance and self._conditions.strikes("unchanged_part", 0.7):
            strides[of_the_round.choice(list(strides))] = 0
        if self._conditions.strikes("huge_update", chance / 2):
            strides[dice.choice(list(strides))] = dice.choice(_HUGE)
        elif self._conditions.strikes("zero_update", chance / 2):
            return {}
        return strides

    def privacy_spent(self, context: Context) -> tuple[float, float] | None:
        """Every other client pays 1 for an update, and has always just lost its account."""
        if not self.is_private(context.client):
            return None
        return 1 + (context.privacy_recorded.epsilon if context.privacy_recorded else 0), 1e-6

    def privacy_order(self, context: Context) -> int | None:
        return context.privacy_recorded.order if context.privacy_recorded else 2 + context.client

    def is_private(self, client: int) -> bool:
        return self._seed % 3 == 0 and client % 2 == 0

    def samples(self, client: int) -> int:
        """Up to millions, so that a weight is often capped, and never the same for long."""
        digits = self._seed % 2 * 4 + 2
        usual = 10 ** random.Random(f"samples {self._seed} {client}").uniform(0, digits)
        return int(usual * self._dice.uniform(1, 2))

    def evaluate(self, weights: Weights) -> float:
        return float(weights["weight"][0] % 1)

    def holdout_score(self, weights: Weights) -> float:
        # Noise on the scale of the default tolerance: now and then a cohort is rejected.
        return 0.03 * float(weights["weight"][1] % 1)
