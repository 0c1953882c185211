"""Works out each commit's sums and model again, from the updates that the clients trained."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from blake3 import blake3

from dppfl.protocol.contract.closing_rules import verdicts
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import MemoryVectors
from dppfl.schemas.wire.decisions import Commit
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Upload
from dppfl.schemas.wire.primitives import Names
from dppfl.soak.invariants.names import EXACT_SUM, WITHIN_BOUNDS
from dppfl.soak.invariants.uploads import (
    centred,
    coordinates,
    flaw_in,
    part_indices,
    part_lengths,
    unmasked,
)
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import demand

_LENGTH_TEST_SLACK = 1.05  # The test of a sum's length drops low bits.
_FLOAT_SLACK = 1 + 1e-12


class SumChecks:
    def __init__(self, witness: Witness, vectors: MemoryVectors, initial: Model) -> None:
        self.bases = {1: coordinates(initial)}  # The model that each round starts from.
        self._witness, self._vectors = witness, vectors
        self._moments = np.zeros((2, initial.layout.parameters), np.float32)
        self._sent: dict[str, list[int]] = {}

    def sealed(self, state: State, uploads: Mapping[str, Event[Upload]]) -> None:
        """Finds what each sealed client really sent."""
        number = state.round.number
        secrets, base = self._witness.rounds[number], self.bases[number]
        jobs = {(job.client, job.state.round.wave): job for job, _ in secrets.uploads}
        self._sent = {}
        for name, upload in uploads.items():
            job, data = jobs[name, upload.wave], self._vectors.held[upload.payload.vector]
            self._sent[name] = values = unmasked(job, data)
            is_honest = name not in secrets.liars
            if is_honest:
                flaw = flaw_in(values, job, secrets.updates[upload.payload.announcement], base)
                demand(not flaw, EXACT_SUM, f"{name}'s upload {flaw}")
            if state.round.proves or is_honest:
                times = _FLOAT_SLACK if is_honest else 2
                fits = _is_within(state, values, times, (name,)) and not any(values[len(base) :])
                demand(fits, WITHIN_BOUNDS, f"{name} is sealed with an update over its bound")

    def committed(self, commit: Commit, before: State, after: State) -> None:
        number, field = before.round.number, before.encoding.field
        secrets, base = self._witness.rounds[number], self.bases[number]
        accepted = verdicts(before, commit.gate)  # Which cohorts to admit is policy.
        counted: list[str] = []
        total = np.zeros(len(base))
        for pool, claimed, ok in zip(
            pools_of(before, tuple(self._sent)), commit.sums, accepted, strict=True
        ):
            if not ok and secrets.has_false_sum:
                continue
            plain = [sum(column) for column in zip(*map(self._sent.get, pool), strict=True)]
            words = np.array([value % field.prime for value in plain], field.word)
            exact = blake3(words.tobytes()).digest() == claimed.chunk_digests
            demand(exact, EXACT_SUM, f"round {number}'s sum is not that of the sealed updates")
            if not secrets.liars.isdisjoint(pool):  # Only a liar can make a sum wrap.
                plain = [centred(value, field.prime) for value in plain]
            if ok:
                times = _LENGTH_TEST_SLACK * (2 if before.round.proves else 1)
                fits = _is_within(before, plain, times, pool) and not any(plain[len(base) :])
                demand(fits, WITHIN_BOUNDS, f"round {number} commits a sum that had to fail")
                counted += pool
                total += np.array(plain[: len(base)], float)
        assert after.record is not None
        demand(sorted(counted) == list(after.record.counted), EXACT_SUM, "wrong clients are named")
        self._check_model(commit, before, total, counted)

    def _check_model(self, commit: Commit, state: State, total: Any, counted: list[str]) -> None:
        number, base = state.round.number, self.bases[state.round.number]
        demand(self._vectors.has(commit.model), EXACT_SUM, "the new model is not on the bus")
        model = coordinates(Model(state.layout, self._vectors.held[commit.model]))
        change = np.zeros(len(base))
        if counted:
            weight = math.fsum(state.round.entrants[name].weight for name in counted)
            scales = [state.encoding.scales[part] for part in part_indices(state.layout)]
            change = self._server_step(state, total / np.ldexp(weight, scales))
        # Floats round, and so do the optimiser's moments, which are kept in float32.
        leeway = 1e-5 * (abs(change) + (state.rules.server.learning_rate or 1))
        leeway += [2**-23 * abs(value) if isinstance(value, float) else 0 for value in model]
        close = (abs(np.subtract(model, base) - change) <= leeway).all()
        demand(close, EXACT_SUM, f"round {number}'s model does not follow from its sum")
        self.bases[number + 1] = model

    def _server_step(self, state: State, mean: Any) -> Any:
        step, (first, second) = state.rules.server, self._moments.astype(float)
        change = mean
        if step.optimizer == "momentum":
            change = first = step.momentum * first + mean
        elif step.optimizer == "adam":
            first = step.momentum * first + (1 - step.momentum) * mean
            second = step.second_momentum * second + (1 - step.second_momentum) * mean**2
            change = first / (np.sqrt(second) + step.epsilon)
        self._moments[:] = first, second
        change = change * (step.learning_rate or (0.01 if step.optimizer == "adam" else 1))
        tensors = [tensor for tensor in state.layout.tensors for _ in range(tensor.length)]
        plain = np.where([tensor.dtype == "int64" for tensor in tensors], np.rint(mean), mean)
        return np.where([tensor.name == "weight" for tensor in tensors], change, plain)


def pools_of(state: State, clients: Names) -> list[Names]:
    """The sets of these clients whose sums are unmasked one by one."""
    if not state.rules.cohort_size:
        return [clients]
    return [cohort for cohort in state.roster.cohorts if cohort[0] in clients]


def _is_within(state: State, values: list[int], times: float, clients: Names) -> bool:
    """Whether each part is at most so many times these clients' bounds, if they have any."""
    bounds = zip(*(state.round.entrants[name].bounds for name in clients), strict=True)
    lengths = part_lengths(state.layout, values)
    return all(size <= times * sum(own) for size, own in zip(lengths, bounds, strict=False))
