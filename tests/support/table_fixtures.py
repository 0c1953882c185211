"""A small clinic's table, and ways to load and train on it without the protocol."""

import numpy as np
import pandas as pd

from dppfl.agents.jobs.task_jobs import training_seed
from dppfl.learning.table.task import load_table_task
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.task import Context


def clinic(rows=200, seed=0):
    """`outcome` follows from `age` and `city`. The other columns are noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "Patient ID": [f"{seed}{row:05}" for row in range(rows)],
            "age": random.integers(20, 90, rows),
            "weight": random.normal(75, 12, rows).round(1),
            "cost": random.normal(2000, 1500, rows).round(2),
            "city": random.choice(["Zürich", "New York, NY", "Oslo"], rows),
            "smoker": random.choice(["yes", "no"], rows),
            "seen": pd.to_datetime(19_000 + random.integers(0, 700, rows), unit="D"),
        }
    )
    frame.loc[random.random(rows) < 0.05, "weight"] = np.nan
    risk = frame["age"] + 30 * (frame["city"] == "Oslo")
    return frame.assign(outcome=np.where(risk > 65, "ill", "well"))


def save(frame, path, **options):
    frame.to_csv(path, **{"index": False, **options})
    return path


def load(csv=None, label="outcome", *, clients=4, client=None, metadata=None, **table):
    for name in table.keys() & {"validation", "holdout"}:
        table[name] = str(table[name])
    settings = TaskSettings(csv=csv and str(csv), label=label, table=TableSettings(**table))
    return load_table_task(settings, clients=clients, seed=0, client=client, metadata=metadata)


def plain_average(tasks, rounds=8):
    """Federated averaging in the clear. `tasks[k]` trains client k."""
    weights = tasks[0].initial_weights()
    for done in range(rounds):
        trained = []
        for k, task in enumerate(tasks):
            seed = training_seed(0, k, done + 1)
            trained.append(
                task.train(weights, Context(k, len(tasks), done + 1, done, rounds, seed))
            )
        weights = {name: np.mean([each[name] for each in trained], axis=0) for name in weights}
    return weights
