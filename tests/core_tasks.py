"""Small NumPy tasks whose right result is known without running anything."""

import numpy as np

import dppfl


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
