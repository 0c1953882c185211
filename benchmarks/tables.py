"""Time loading a table, one round of training, and predicting, on generated files.

Usage: python benchmarks/tables.py [ROWS ...]
"""

import io
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from dppfl.learning.table.predict import predict_file, write_csv
from dppfl.learning.table.task import load_table_task
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.task import Context

CLIENTS = 10


def write_table(path: Path, rows: int) -> None:
    """An identifier, 15 numeric columns with gaps, 4 categorical ones, a date and a label."""
    random = np.random.default_rng(0)
    values = random.normal(50, 10, (rows, 15)).round(3)
    label = np.where(values[:, 0] > values[:, 1], "high", "low")
    values[random.random(values.shape) < 0.02] = np.nan
    frame = pd.DataFrame(values).add_prefix("measure ")
    frame.insert(0, "id", [f"P{row}" for row in range(rows)])
    for size in (2, 5, 20, 100):
        frame[f"group {size}"] = random.choice([f"kind {k}" for k in range(size)], rows)
    frame["seen"] = np.datetime64("2020-01-01") + random.integers(0, 2000, rows)
    frame.assign(label=label).to_csv(path, index=False)


def measure(folder: Path, rows: int) -> dict[str, float]:
    table, model = folder / "table.csv", folder / "model.safetensors"
    write_table(table, rows)
    times = [time.process_time()]
    pd.read_csv(table)
    times.append(time.process_time())
    settings = TaskSettings(csv=str(table), label="label")
    task = load_table_task(settings, clients=CLIENTS, seed=0, client=None, metadata=None)
    times.append(time.process_time())
    weights = task.initial_weights()
    for client in range(CLIENTS):
        context = Context(client=client, clients=CLIENTS, round=1, committed=0, rounds=1, seed=0)
        task.evaluate(task.train(weights, context))
    times.append(time.process_time())
    save_file(weights, model, metadata={"dppfl": task.metadata()})
    write_csv(predict_file(model, table, TableSettings()), io.StringIO())
    times.append(time.process_time())
    steps = ("pandas.read_csv", "load", "train one round", "predict")
    return {"MB": table.stat().st_size / 1e6, **dict(zip(steps, np.diff(times), strict=True))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sizes = [int(size) for size in sys.argv[1:]] or [100_000, 1_000_000]
        print("Seconds of processor time, by rows")
        print(pd.DataFrame({rows: measure(Path(scratch), rows) for rows in sizes}).round(1))
