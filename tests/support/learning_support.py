"""Plain federated averaging, small data sets and whole runs, for the tests of tasks."""

import runpy
from pathlib import Path

import torch
from audit_support import Run
from ledger_history import states_after
from torch.utils.data import TensorDataset

import dppfl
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


def run(task, folder, **settings):
    patient = {"silence": 60}
    return dppfl.run(task, out=folder / "run", progress=False, deadlines=patient, **settings)


def states_of(result):
    """The ledger's state after each decision of a run."""
    return list(states_after(event.raw for event in Run.at(result.out).decisions()))


def field_bits(result):
    """The field that each committed round took."""
    records = {state.record.number: state.record for state in states_of(result) if state.record}
    return [each.fit.field_bits for each in records.values() if each.outcome == "committed"]
