"""Federated averaging in floating point: the same training as a run's, without the protocol."""

import numpy as np

from dppfl import Context
from dppfl.agents.jobs.task_jobs import training_seed


def average_rounds(task, *, clients=3, rounds=3, seed=0):
    weights = task.initial_weights()
    for done in range(rounds):
        sums = {name: np.zeros(array.shape) for name, array in weights.items()}
        for client in range(clients):
            own_seed = training_seed(seed, client, done + 1)
            context = Context(client, clients, done + 1, done, rounds, own_seed)
            trained = task.train({name: array.copy() for name, array in weights.items()}, context)
            for name, total in sums.items():
                total += trained[name].astype(np.float64)
        weights = {name: np.array(sums[name] / clients, weights[name].dtype) for name in weights}
    return weights
