"""Small NumPy tasks whose right result is known without running anything."""

import numpy as np

import dppfl

SIZE = 6


class Scripted:
    """`step(weights, context)` stands in for training."""

    def __init__(self, weights, step):
        self.weights, self.step = weights, step

    def initial_weights(self):
        return {name: np.copy(tensor) for name, tensor in self.weights.items()}

    def train(self, weights, context):
        return self.step(weights, context)


def adding(delta, start=None, dtype=np.float32):
    """Each client adds `delta(context)` to the one tensor, "w"."""
    initial = np.zeros(3, dtype) if start is None else np.asarray(start, dtype)
    return Scripted(
        {"w": initial},
        lambda weights, context: {"w": weights["w"] + np.asarray(delta(context), dtype)},
    )


def run(task, folder, **settings):
    defaults = {"clients": 5, "rounds": 1, "out": folder / "run", "progress": False}
    return dppfl.run(task, **defaults | settings)


class Homing:
    """Each client moves halfway to a point near the goal. `poison` replaces some clients' moves."""

    def __init__(self, poison=None):
        self.poison = poison or {}

    def initial_weights(self):
        return {"w": np.zeros(SIZE), "steps": np.zeros((), np.int64)}

    def move(self, w, client):
        return (1 + 0.001 * np.sin(np.arange(SIZE) + client) - w) / 2

    def train(self, weights, context):
        move = self.poison.get(context.client, np.positive)(self.move(weights["w"], context.client))
        return {"w": weights["w"] + move, "steps": weights["steps"] + 1}

    def holdout_score(self, weights):
        return 1 / (1 + np.abs(weights["w"] - 1).mean())

    def after(self, rounds):
        """The model that honest moves of these clients give."""
        w = np.zeros(SIZE)
        for clients in rounds:
            w += np.mean([self.move(w, client) for client in clients], axis=0)
        return w
