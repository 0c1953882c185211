"""The task of a soak of real processes. Its model tallies the rounds that counted each client."""

import json
import math
import random
import time
from pathlib import Path

import numpy as np

from dppfl.schemas.task import Context, Weights

PARAMETERS = 10_000
_Z_OF_P99 = 2.326


class Tally:
    """Client k adds 1 to every weight whose index is k, modulo the number of clients."""

    def __init__(self, data: str, clients: int) -> None:
        self._clients = clients
        self._median_s, self._p99_s = json.loads(Path(data).read_text())

    def initial_weights(self) -> Weights:
        return {"tally": np.zeros(PARAMETERS)}

    def train(self, weights: Weights, context: Context) -> Weights:
        if self._median_s:
            spread = math.log(self._p99_s / self._median_s) / _Z_OF_P99
            time.sleep(self._median_s * random.Random(context.seed).lognormvariate(0, spread))
        weights["tally"][context.client :: self._clients] += 1
        return weights
