"""Deal one labelled data set out to clients, for a trial on one machine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]


def iid_split(count: int, clients: int, rng: np.random.Generator) -> list[Indices]:
    return np.array_split(rng.permutation(count), clients)


def dirichlet_split(
    labels: NDArray[Any], clients: int, alpha: float, rng: np.random.Generator, *, at_least: int
) -> list[Indices]:
    """Share each class out in proportions drawn from Dirichlet(alpha).

    Every client first gets `at_least` random rows, since a small alpha leaves some with none.
    """
    order = rng.permutation(len(labels))
    first, rest = np.split(order, [clients * at_least])
    shares = [[rows] for rows in np.split(first, clients)]
    for label in np.unique(labels[rest]):
        rows = rest[labels[rest] == label]
        cuts = (rng.dirichlet(np.full(clients, alpha)).cumsum()[:-1] * len(rows)).round()
        for share, part in zip(shares, np.split(rows, cuts.astype(int)), strict=True):
            share.append(part)
    return [np.concatenate(share) for share in shares]
