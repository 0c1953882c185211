"""Plain federated averaging, and small data sets, for the tests of tasks."""

import numpy as np
import torch
from torch.utils.data import TensorDataset

from dppfl.schemas.task import Context


def context(client=0, *, round=1, rounds=1, committed=None, **more):
    committed = round - 1 if committed is None else committed
    seed = more.pop("seed", 1000 * round + client)
    return Context(client, 3, round, committed, rounds, seed, **more)


def average_rounds(task, *, clients=3, rounds=3):
    """The same training without the protocol."""
    weights = task.initial_weights()
    for number in range(1, rounds + 1):
        trained = [
            task.train(
                {name: array.copy() for name, array in weights.items()},
                context(client, round=number, rounds=rounds),
            )
            for client in range(clients)
        ]
        weights = {
            name: np.asarray(
                np.mean([each[name].astype(np.float64) for each in trained], axis=0)
            ).astype(array.dtype)
            for name, array in weights.items()
        }
    return weights


def blobs(seed, count=200, dtype=torch.float32):
    """Three well separated classes in eight dimensions."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    points = torch.randn(count, 8, generator=generator) + 4 * torch.eye(3, 8)[labels]
    return TensorDataset(points.to(dtype), labels)


def same_weights(first, second):
    return first.keys() == second.keys() and all(
        first[name].tobytes() == second[name].tobytes() for name in first
    )
