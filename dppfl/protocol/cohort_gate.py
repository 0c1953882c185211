"""Which cohorts count in a round, given hold-out scores. Committer, contract and audit run this.

Comparing each cohort with the old model is not enough. An untrained model scores so low that any
poison passes, and an honest cohort with unusual data scores low alone although it helps the mean.
So cohorts are ranked alone, and then judged by what they do to the mean of the better ones.
"""

import math
from collections.abc import Sequence

from dppfl.schemas.wire.decisions import Gate

# The old model was picked on the same hold-out set, so its score is on the lucky side. Held to
# the plain tolerance, an honest run can stall beneath it.
SETBACK_IN_TOLERANCES = 4
LARGEST_SIZE_RATIO = 4


def contenders(
    baseline: float, alone: Sequence[float | None], sizes: Sequence[float], tolerance: float
) -> list[int]:
    """The pools that get a trial, best first.

    Accuracy is blind to the scale of a young model, so a huge update can score well and yet drown
    all later ones. While scores still leap, none may dwarf an update that gains half as much as the
    best. A tiny update that gains nothing sets no limit, or it could shut the honest ones out.
    """
    scores = {pool: score for pool, score in enumerate(alone) if score is not None}
    best, limit = max(scores.values(), default=baseline), math.inf
    if best > baseline + SETBACK_IN_TOLERANCES * tolerance:
        useful = (pool for pool, score in scores.items() if score >= (baseline + best) / 2)
        limit = LARGEST_SIZE_RATIO * min(sizes[pool] for pool in useful)
    return sorted((pool for pool in scores if sizes[pool] <= limit), key=lambda pool: -scores[pool])


class Bar:
    """What the mean must score with one more cohort in it. It never drops: harm cannot add up."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._best = -math.inf
        self.score = -math.inf  # Of the cohorts admitted so far, together.

    def admits(self, joined: float | None) -> bool:
        if joined is None or joined < self._best - self._tolerance:
            return False
        self._best, self.score = max(self._best, joined), joined
        return True


def accepted_pools(gate: Gate, tolerance: float) -> list[bool]:
    bar = Bar(tolerance)
    tried = contenders(gate.baseline, gate.alone, gate.sizes, tolerance)
    admitted = {pool for pool in tried if bar.admits(gate.joined[pool])}
    harmless = bar.score >= gate.baseline - SETBACK_IN_TOLERANCES * tolerance
    return [harmless and pool in admitted for pool in range(len(gate.alone))]
