"""Plain federated averaging, and small data sets, for the tests of tasks."""

import runpy
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from dppfl.schemas.task import Context

ROOT = Path(__file__).parents[2]
average_rounds = runpy.run_path(ROOT / "benchmarks/plain_averaging.py")["average_rounds"]


def context(client=0, *, round=1, rounds=1, committed=None, **more):
    committed = round - 1 if committed is None else committed
    seed = more.pop("seed", 1000 * round + client)
    return Context(client, 3, round, committed, rounds, seed, **more)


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
