"""Checks each recorded decision a second way, apart from the contract and the agents."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from dppfl.protocol.contract.closing_rules import verdicts
from dppfl.protocol.contract.state import UNPROTECTED, Standing, State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import MemoryVectors
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event
from dppfl.soak.invariants.names import BEST_MODEL, EXACT_SUM, ONE_SEAL, ORDERS, PROGRESS, SPENDING
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.shared import parse_once
from dppfl.soak.simulator.task import RandomTask

_CLOSING = (decisions.Commit, decisions.Skip)


def coordinates(model: Model) -> list[Any]:
    return [value for tensor in model.flat for value in tensor.tolist()]


def encoded(state: State, base: Sequence[float], local: Model, weight: float) -> list[int]:
    """An update as plain integers, with its zero coordinates."""
    scale = weight * 2**state.encoding.fractional_bits
    update = [round((new - old) * scale) for new, old in zip(coordinates(local), base, strict=True)]
    return update + [0] * (state.vector_bytes // state.encoding.field.word.itemsize - len(update))


def _check_stop(before: Standing, after: Standing) -> None:
    stays = not before.ending or (after.ending, after.rounds) == (before.ending, before.rounds)
    demand(stays, ORDERS, "a stop changes a run that had ended")
    stops = after.ending or after.rounds == after.committed + 1
    demand(bool(stops), ORDERS, "a run goes on after a stop")


class LedgerChecks:
    def __init__(self, witness: Witness, task: RandomTask, vectors: MemoryVectors, state: State):
        self.bases = {1: coordinates(Model.of(state.layout, task.initial_weights()))}
        self._witness, self._task, self._vectors = witness, task, vectors
        self._moments = np.zeros((2, state.layout.parameters))
        self._steps: set[tuple[int, str, int]] = set()
        self._updates: Counter[str] = Counter()
        self._scored: list[decisions.Commit] = []
        self._begin_round()

    def _begin_round(self) -> None:
        self._announced: dict[str, bytes] = {}
        self._wave: tuple[tuple[str, ...], ...] = ()
        self._complete: list[tuple[str, ...]] = []

    def recorded(self, event: Event[Any], before: State, after: State) -> None:
        decision, number = event.payload, before.round.number
        if not isinstance(decision, decisions.Order):
            kind = "close" if isinstance(decision, _CLOSING) else type(decision).__name__
            step = (event.round, kind, event.wave if isinstance(decision, decisions.Regroup) else 0)
            fresh = step not in self._steps and event.round == number
            demand(fresh, ONE_SEAL, f"a second {type(decision).__name__} in round {event.round}")
            self._steps.add(step)
        match decision:
            case decisions.Group():
                self._announced = {
                    e.sender: e.digest for e in map(parse_once, decision.announcements)
                }
                self._wave = decision.groups
                self._check_spending(after)
            case decisions.Regroup():
                self._close_wave(decision)
                self._wave = decision.groups
            case decisions.Seal():
                self._close_wave(decision)
                self._check_seal(decision, before)
                self._witness.seals[number] = after
            case decisions.Skip():
                demand(number not in self._witness.seals, ONE_SEAL, "a sealed round is skipped")
            case decisions.Halt():
                problem = f"round {number} halts ({decision.reason.words}), though nobody lied"
                demand(number in self._witness.spoilt, PROGRESS, problem)
            case decisions.Commit():
                self._check_commit(decision, before, after)
                self._check_result(decision, after)
            case decisions.Retime():
                retimed = replace(before.standing, deadlines=decision.deadlines)
                only = after.standing == replace(retimed, orders=decision.sequence)
                demand(only, ORDERS, "an order for new deadlines does something else")
            case decisions.Stop():
                _check_stop(before.standing, after.standing)
        if after.round.number != number:
            self.bases.setdefault(number + 1, self.bases[number])
            self._begin_round()

    def _check_spending(self, state: State) -> None:
        self._updates.update(self._announced.keys())
        for name, entrant in state.round.entrants.items():
            index, recorded = state.roster.parties[name].index, state.privacy_order(name)
            if not self._task.is_private(index):
                demand(recorded == UNPROTECTED, SPENDING, f"{name} passes for private")
                continue
            epsilon, _ = state.standing.privacy_spent.get(name, (0, 0))
            problem = f"{name} has sent {self._updates[name]} updates for ε = {epsilon:g}"
            demand(epsilon == self._updates[name], SPENDING, problem)
            demand(recorded == 2 + index, SPENDING, f"the order of {name}'s account is lost")
            demand(entrant.accuracy is None, SPENDING, f"{name} told a score before its cost")

    def _close_wave(self, decision: decisions.Regroup | decisions.Seal) -> None:
        uploads = [parse_once(raw) for raw in decision.uploads]
        named = all(up.payload.announcement == self._announced[up.sender] for up in uploads)
        demand(named, ONE_SEAL, "an upload belongs to another announcement")
        senders = sorted(upload.sender for upload in uploads)
        complete = [group for group in self._wave if set(group) <= set(senders)]
        whole = senders == sorted(name for group in complete for name in group)
        demand(whole, ONE_SEAL, "the uploads are not those of complete groups, each once")
        self._complete += complete

    def _check_seal(self, seal: decisions.Seal, state: State) -> None:
        demand(sorted(seal.groups) == sorted(self._complete), ONE_SEAL, "a group is not complete")
        sealed = [name for group in seal.groups for name in group]
        demand(len(set(sealed)) == len(sealed), ONE_SEAL, "a client is sealed twice")
        fewest = state.rules.min_clients or max(3, state.round.enrolled // 2 + 1)
        demand(len(sealed) >= fewest, ONE_SEAL, f"{len(sealed)} clients are sealed, not {fewest}")
        for cohort in state.roster.cohorts:
            inside = len(set(cohort) & set(sealed))
            demand(inside in (0, len(cohort)), ONE_SEAL, "part of a cohort is sealed")

    def _check_commit(self, commit: decisions.Commit, before: State, after: State) -> None:
        number, field = before.round.number, before.encoding.field
        demand(number in self._witness.seals, ONE_SEAL, "a commit with no seal")
        sealed = [name for group in self._complete for name in group]
        pools = [pool for pool in before.roster.cohorts if pool[0] in sealed] or [tuple(sealed)]
        accepted = verdicts(before, commit.gate)  # Which cohorts to admit is policy.
        weights, base = self._weights(before), self.bases[number]
        updates = self._witness.rounds[number].updates
        counted: list[str] = []
        total = np.zeros(len(base))
        for pool, claimed, ok in zip(pools, commit.sums, accepted, strict=True):
            if not ok and number in self._witness.spoilt:
                continue
            rows = [encoded(before, base, updates[self._announced[n]], weights[n]) for n in pool]
            plain = [sum(column) for column in zip(*rows, strict=True)]
            words = np.array([value % field.prime for value in plain], field.word)
            exact = blake3(words.tobytes()).digest() == claimed.chunk_digests
            demand(exact, EXACT_SUM, f"round {number}'s sum is not that of the sealed updates")
            if ok:
                counted += pool
                total += plain[: len(base)]
        assert after.record is not None
        demand(sorted(counted) == list(after.record.counted), EXACT_SUM, "wrong clients are named")

        demand(self._vectors.has(commit.model), EXACT_SUM, "the new model is not on the bus")
        model = coordinates(Model(before.layout, self._vectors.held[commit.model]))
        change = np.zeros(len(base))
        if counted:
            divisor = sum(weights[name] for name in counted) * 2**before.encoding.fractional_bits
            change = self._server_step(before, total / divisor)
        # Floats round, and so do the optimiser's moments, which are kept in float32.
        leeway = 1e-5 * (abs(change) + (before.rules.server.learning_rate or 1))
        leeway += [2**-23 * abs(value) if isinstance(value, float) else 0 for value in model]
        close = (abs(np.subtract(model, base) - change) <= leeway).all()
        demand(close, EXACT_SUM, f"round {number}'s model does not follow from its sum")
        self.bases[number + 1] = model

    def _check_result(self, commit: decisions.Commit, state: State) -> None:
        self._scored.append(commit)
        best = max(self._scored, key=lambda each: each.score or 0)  # The earliest, in a tie.
        due = (best if state.rules.patience else commit).model
        problem = f"the result is round {state.standing.result.round}'s model, not {due.round}'s"
        demand(state.standing.result == due, BEST_MODEL, problem)

    def _weights(self, state: State) -> dict[str, float]:
        if state.rules.weighting == "equal":
            return dict.fromkeys(self._announced, 1.0)
        counts = {n: self._task.samples(state.roster.parties[n].index) for n in self._announced}
        capped: dict[str, int] = {}
        for crowd in [c for c in state.roster.cohorts if c[0] in counts] or [tuple(counts)]:
            total = sum(counts[name] for name in crowd)
            capped |= {name: min(counts[name], total - counts[name]) for name in crowd}
        unit = 2 ** math.ceil(math.log2(max(capped.values())))
        return {name: count / unit for name, count in capped.items()}

    def _server_step(self, state: State, mean: Any) -> Any:
        step, (first, second) = state.rules.server, self._moments
        change = mean
        if step.optimizer == "momentum":
            change = first[:] = step.momentum * first + mean
        elif step.optimizer == "adam":
            first[:] = step.momentum * first + (1 - step.momentum) * mean
            second[:] = step.second_momentum * second + (1 - step.second_momentum) * mean**2
            change = first / (np.sqrt(second) + step.epsilon)
        change = change * (step.learning_rate or (0.01 if step.optimizer == "adam" else 1))
        tensors = [tensor for tensor in state.layout.tensors for _ in range(tensor.length)]
        plain = np.where([tensor.dtype == "int64" for tensor in tensors], np.rint(mean), mean)
        return np.where([tensor.name == "weight" for tensor in tensors], change, plain)
