"""From sealed uploads and mask sums to the next model. Committer and audit both run this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.model.mean import Moments, step_by_mean
from dppfl.protocol.secure_sum.parts import LengthTest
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
    """Move the model by the accepted pools' mean update, or raise `FailedSumError`."""
    moments = None if step else _load_moments(state, source)
    counted = [
        name for pool, ok in zip(pools, accepted, strict=True) if ok for name in pool.clients
    ]
    model = Model(state.layout) if counted else base
    weight, field = state.total_weight(tuple(counted)), state.encoding.field
    divisors = [math.ldexp(weight, bits) for bits in state.encoding.scales]
    take = step_by_mean(base, model, divisors, step or state.rules.server, moments)
    tests = [_length_test(state, pool) for pool in pools if state.round.fit]
    sums = unmask_pools(
        pools, accepted, field, source, take, owner=owner, each=each, length_tests=tests
    )
    return Aggregate(sums, model, moments)


def _length_test(state: State, pool: Pool) -> LengthTest:
    """A proof lets an update pass that is somewhat over its bound, and that must halt nothing."""
    leeway = 2 if state.round.proves else 1
    bounds = zip(*(state.round.entrants[name].bounds for name in pool.clients), strict=True)
    return LengthTest(state.layout.runs, [leeway * sum(of_part) for of_part in bounds])


def _load_moments(state: State, source: VectorSource) -> Moments | None:
    """A fresh copy of the server optimiser's state before the current round."""
    if not state.moments_bytes:
        return None
    stored = state.standing.moments
    data = read_whole(source, stored) if stored else np.zeros(state.moments_bytes, np.uint8)
    return data.view(np.float32).reshape(-1, state.layout.parameters)
