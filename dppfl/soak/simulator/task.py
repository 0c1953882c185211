"""The simulated clients' task: a tiny model, and an update that is new at every attempt."""

import random

import numpy as np

from dppfl.schemas.task import Context, Weights
from dppfl.soak.simulator.network import Conditions

LARGEST_CHANGE = 4.0


class RandomTask:
    def __init__(self, seed: int, conditions: Conditions, declared_range: float | None) -> None:
        self._reach = min(declared_range or LARGEST_CHANGE, LARGEST_CHANGE)
        self._seed, self._conditions = seed, conditions
        self._dice = random.Random(f"task {seed}")

    def initial_weights(self) -> Weights:
        return {
            "weight": np.array([0.5, -20.0, 100.0, 0.0]),
            "running_mean": np.array([1.0, 138.0], np.float32),
            "steps": np.array(2**24 + 1, np.int64),
        }

    def train(self, weights: Weights, context: Context) -> Weights:
        # Rounding to float32 can double a tiny change.
        for name, reach in (("weight", 0.99 * self._reach), ("running_mean", 0.45 * self._reach)):
            weights[name] += [self._dice.uniform(-reach, reach) for _ in weights[name]]
        weights["steps"] += self._dice.randint(0, int(self._reach))
        if self._conditions.strikes("task_failure", self._conditions.faults.task_failure):
            weights["weight"][0] = self._dice.choice([np.nan, np.inf, 1e30])
            if self._dice.random() < 0.25:
                raise RuntimeError("the task fails")
        return weights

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
        """From one to a million, so that one client's weight is often capped."""
        return int(10 ** random.Random(f"samples {self._seed} {client}").uniform(0, 6))

    def evaluate(self, weights: Weights) -> float:
        return float(weights["weight"][0] % 1)

    def holdout_score(self, weights: Weights) -> float:
        # Noise on the scale of the default tolerance: now and then a cohort is rejected.
        return 0.03 * float(weights["weight"][1] % 1)
