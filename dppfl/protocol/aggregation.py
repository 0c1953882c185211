"""From sealed uploads and mask sums to the next model. Committer and audit both run this."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.model.mean import Moments, step_by_mean
from dppfl.protocol.secure_sum.sums import Pool, unmask_pools
from dppfl.protocol.secure_sum.vectors import ForEach, VectorSource, read_whole
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.schemas.wire.rules import ServerStep


@dataclass(frozen=True)
class Aggregate:
    sums: tuple[VectorRef, ...]
    model: Model
    moments: Moments | None


def aggregate(
    state: State,
    pools: Sequence[Pool],
    accepted: Sequence[bool],
    base: Model,
    source: VectorSource,
    *,
    owner: str,
    step: ServerStep | None = None,
    each: ForEach,
) -> Aggregate:
    """Unmask every pool, and move the model by the mean update of the accepted ones."""
    moments = None if step else _load_moments(state, source)
    counted = [
        name for pool, ok in zip(pools, accepted, strict=True) if ok for name in pool.clients
    ]
    model = Model(state.layout) if counted else base
    divisor = state.encoding.scale * state.total_weight(tuple(counted))
    take = step_by_mean(base, model, divisor, step or state.rules.server, moments)
    sums = unmask_pools(pools, accepted, state.encoding.field, source, take, owner=owner, each=each)
    return Aggregate(sums, model, moments)


def _load_moments(state: State, source: VectorSource) -> Moments | None:
    """A fresh copy of the server optimiser's state before the current round."""
    if not state.moments_bytes:
        return None
    stored = state.standing.moments
    data = read_whole(source, stored) if stored else np.zeros(state.moments_bytes, np.uint8)
    return data.view(np.float32).reshape(-1, state.layout.parameters)
