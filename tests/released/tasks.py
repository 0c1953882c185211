"""The tasks of the released runs."""

import numpy as np

import dppfl


class Drift:
    """Moves towards 1. Its score peaks when the first weight is near a half."""

    def initial_weights(self):
        return {"w": np.zeros(6, np.float32), "count": np.zeros(1, np.int64)}

    def train(self, weights, context):
        noise = np.random.default_rng(context.seed).normal(0, 0.01, 6)
        step = 0.3 * (1 - weights["w"]) + noise
        return {"w": (weights["w"] + step).astype(np.float32), "count": weights["count"] + 1}

    def evaluate(self, weights):
        return 1 - abs(float(weights["w"][0]) - 0.5)

    def holdout_score(self, weights):
        return float(weights["w"].mean())

    def samples(self, client):
        return 10 + client

    def frozen_weights(self):
        return {"base": np.arange(3, dtype=np.float32)}


def torch_task(**options):
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    def make_model():
        return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 2))

    def points(_client):
        inputs = torch.randn(60, 4)
        return TensorDataset(inputs, (inputs[:, 0] > 0).long())

    return dppfl.TorchTask(make_model, points, **options)


def private_task():
    return torch_task(epsilon=2, delta=1e-5, batch_size=20)
