"""Checks each recorded decision a second way, apart from the contract and the agents."""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import UNPROTECTED, Standing
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import MemoryVectors
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Announcement, Upload
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import RULED_OUT, SILENT, DropReason, SkipReason
from dppfl.soak.invariants.crowd_checks import CrowdChecks, could_seal, fewest_to_seal
from dppfl.soak.invariants.names import BEST_MODEL, EXACT_SUM, FREE_WAIT, ONE_SEAL, ORDERS, SPENDING
from dppfl.soak.invariants.proof_checks import ProofChecks
from dppfl.soak.invariants.size_checks import check_sizes
from dppfl.soak.invariants.sum_checks import SumChecks, pools_of
from dppfl.soak.invariants.witness import Witness
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.shared import parse_once
from dppfl.soak.simulator.task import RandomTask

_CLOSING = (decisions.Commit, decisions.Skip)
_HAS_ANNOUNCED = RULED_OUT | {DropReason.LEFT_BEFORE_GROUPING}


def _check_stop(before: Standing, after: Standing) -> None:
    stays = not before.ending or (after.ending, after.rounds) == (before.ending, before.rounds)
    demand(stays, ORDERS, "a stop changes a run that had ended")
    stops = after.ending or after.rounds == after.committed + 1
    demand(bool(stops), ORDERS, "a run goes on after a stop")


class LedgerChecks:
    def __init__(self, witness: Witness, task: RandomTask, vectors: MemoryVectors, state: State):
        self.sums = SumChecks(witness, vectors, Model.of(state.layout, task.initial_weights()))
        self._crowds, self._proofs = CrowdChecks(), ProofChecks(witness, state)
        self._witness, self._task = witness, task
        self._steps: set[tuple[int, str, int]] = set()
        self._updates: Counter[str] = Counter()
        self._scored: list[decisions.Commit] = []
        self._fixed_counts: dict[str, int] = {}
        self._outlier_ratio = state.rules.outlier_ratio or math.inf
        self._begin_round()

    def _begin_round(self) -> None:
        self._announced: dict[str, Event[Announcement]] = {}
        self._counts: dict[str, int] = {}
        self._wave: tuple[tuple[str, ...], ...] = ()
        self._uploads: dict[str, Event[Upload]] = {}  # Of the whole groups of all waves.
        self._whole: list[tuple[str, ...]] = []

    def recorded(self, event: Event[Any], before: State, after: State) -> None:
        decision, number = event.payload, before.round.number
        if isinstance(decision, decisions.Order):
            self._check_order(decision, before, after)
        else:
            kind = "close" if isinstance(decision, _CLOSING) else type(decision).__name__
            step = (event.round, kind, 0 if kind in ("close", "Seal") else event.wave)
            fresh = step not in self._steps and event.round == number
            demand(fresh, ONE_SEAL, f"a second {type(decision).__name__} in round {event.round}")
            self._steps.add(step)
        self._proofs.recorded(event, before, after)
        match decision:
            case decisions.Open():
                self._check_opening(before)
            case decisions.Group():
                self._check_group(decision, after)
                self._check_spending(event, before, after)
            case decisions.Fix():
                self._take_uploads(decision.uploads)
            case decisions.Regroup():
                self._take_uploads(decision.uploads)
                self._wave = decision.groups
            case decisions.Seal():
                self._take_uploads(decision.uploads)
                self._check_seal(decision, after)
                self._witness.seals[number] = after
            case decisions.Skip():
                demand(number not in self._witness.seals, ONE_SEAL, "a sealed round is skipped")
                if before.round.stage is Stage.READY:
                    self._check_spending(event, before, after)
                elif before.round.stage is Stage.OPENING:
                    free = after.standing.skips_in_a_row == before.standing.skips_in_a_row
                    waited = decision.reason is SkipReason.FOR_NEWCOMERS
                    demand(free and waited, FREE_WAIT, "a round that never opened spends a skip")
            case decisions.Commit():
                demand(number in self._witness.seals, ONE_SEAL, "a commit with no seal")
                self.sums.committed(decision, before, after)
                self._check_result(decision, after)
        if after.round.number != number:
            self.sums.bases.setdefault(number + 1, self.sums.bases[number])
            self._begin_round()

    def _check_order(self, order: decisions.Order, before: State, after: State) -> None:
        match order:
            case decisions.Retime():
                retimed = replace(before.standing, deadlines=order.deadlines)
                only = after.standing == replace(retimed, orders=order.sequence)
                demand(only, ORDERS, "an order for new deadlines does something else")
            case decisions.Stop():
                _check_stop(before.standing, after.standing)
            case decisions.Safeguard():
                self._outlier_ratio = order.outlier_ratio or self._outlier_ratio
            case decisions.Revoke():
                gone = set(before.clients) - set(after.clients)
                exact = gone == set(order.clients).intersection(before.clients)
                demand(exact, ORDERS, "a revocation removes other clients than it names")
        if isinstance(order, decisions.Safeguard | decisions.Revoke | decisions.Enrol):
            self._witness.rounds[before.round.number].is_reordered = True
            self._crowds.ordered(after, alone=getattr(order, "alone", False))

    def _check_opening(self, state: State) -> None:
        """Clients that were silent in the last round, and still are, must not cost another."""
        secrets = self._witness.rounds[state.round.number]
        if not state.rules.keeps_crowds or secrets.is_reordered:
            return
        dropped = state.record.dropped if state.record else {}
        there = [n for n in state.clients if n in secrets.heard_of or dropped.get(n) not in SILENT]
        problem = f"round {state.round.number} opens for clients that can make no lawful seal"
        demand(could_seal(state, there, state.clients), FREE_WAIT, problem)

    def _check_group(self, group: decisions.Group, state: State) -> None:
        self._announced = {event.sender: event for event in map(parse_once, group.announcements)}
        self._wave, self._counts = group.groups, self._counts_of(state)
        unit = 2 ** math.ceil(math.log2(max(self._counts.values())))
        for name, entrant in state.round.entrants.items():
            demand(
                entrant.weight == self._counts[name] / unit, EXACT_SUM, f"{name}'s weight is off"
            )
        if state.round.fit:
            number, bystanders = state.round.number, map(parse_once, group.bystanders)
            ruled_out = [event for event in bystanders if group.dropped[event.sender] in RULED_OUT]
            ready = {e.sender: e.payload.sizes for e in (*self._announced.values(), *ruled_out)}
            secrets, base = self._witness.rounds[number], self.sums.bases[number]
            check_sizes(state, ready, self._outlier_ratio, secrets, base)

    def _counts_of(self, state: State) -> dict[str, int]:
        if state.rules.weighting == "equal":
            return dict.fromkeys(self._announced, 1)
        fixed = self._fixed_counts
        counts = {n: fixed.get(n, event.payload.samples) for n, event in self._announced.items()}
        for pool in pools_of(state, tuple(counts)):
            total = sum(counts[name] for name in pool)
            counts |= {n: min(counts[n], total - counts[n]) for n in pool if n not in fixed}
        return counts

    def _check_spending(self, event: Event[Any], before: State, after: State) -> None:
        """Announced lengths tell of an update, so those who are not grouped pay too."""
        decision = event.payload
        charged = {*self._announced, *(parse_once(raw).sender for raw in decision.bystanders)}
        if before.rules.announces_lengths and event.raw not in self._witness.lies:
            reasons = {name: decision.dropped.get(name) for name in before.clients}
            charged.update(n for n, why in reasons.items() if why is None or why in _HAS_ANNOUNCED)
        self._updates.update(charged)
        for name in sorted(charged):
            self._check_account(name, after, grouped=after.round.entrants.keys())

    def _check_account(self, name: str, state: State, grouped: Collection[str]) -> None:
        index, recorded = state.roster.parties[name].index, state.privacy_order(name)
        if not self._task.is_private(index):
            passes = name in grouped and recorded != UNPROTECTED
            demand(not passes, SPENDING, f"{name} passes for private")
            return
        epsilon, _ = state.standing.privacy_spent.get(name, (0, 0))
        problem = f"{name} has announced {self._updates[name]} updates for ε = {epsilon:g}"
        demand(epsilon == self._updates[name], SPENDING, problem)
        demand(recorded == 2 + index, SPENDING, f"the order of {name}'s account is lost")
        scored = name in grouped and state.round.entrants[name].accuracy is not None
        demand(not scored, SPENDING, f"{name} told a score before its cost")

    def _take_uploads(self, signed: tuple[bytes, ...]) -> None:
        uploads = [parse_once(raw) for raw in signed]
        named = all(up.payload.announcement == self._announced[up.sender].digest for up in uploads)
        demand(named, ONE_SEAL, "an upload belongs to another announcement")
        senders = sorted(upload.sender for upload in uploads)
        complete = [group for group in self._wave if set(group) <= set(senders)]
        whole = senders == sorted(name for group in complete for name in group)
        demand(whole, ONE_SEAL, "the uploads are not those of complete groups, each once")
        self._whole += complete
        self._uploads |= {upload.sender: upload for upload in uploads}

    def _check_seal(self, seal: decisions.Seal, state: State) -> None:
        """With proofs, a group whose uploads were fixed may have been broken since."""
        unsealed = set(self._whole).symmetric_difference(seal.groups)
        complete = unsealed.isdisjoint(seal.groups) if state.round.proves else not unsealed
        demand(complete, ONE_SEAL, "a group is not complete")
        sealed = [name for group in seal.groups for name in group]
        demand(len(set(sealed)) == len(sealed), ONE_SEAL, "a client is sealed twice")
        fewest = fewest_to_seal(state, state.round.enrolled)
        demand(len(sealed) >= fewest, ONE_SEAL, f"{len(sealed)} clients are sealed, not {fewest}")
        for cohort in state.roster.cohorts if state.rules.cohort_size else ():
            inside = len(set(cohort) & set(sealed))
            demand(inside in (0, len(cohort)), ONE_SEAL, "part of a fixed cohort is sealed")
        counts = {name: self._counts[name] for name in sealed}
        if state.rules.keeps_crowds:
            self._fixed_counts |= counts
        self._crowds.sealed(state, counts)
        self.sums.sealed(state, {name: self._uploads[name] for name in sealed})

    def _check_result(self, commit: decisions.Commit, state: State) -> None:
        self._scored.append(commit)
        best = max(self._scored, key=lambda each: each.score or 0)  # The earliest, in a tie.
        due = (best if state.rules.patience else commit).model
        problem = f"the result is round {state.standing.result.round}'s model, not {due.round}'s"
        demand(state.standing.result == due, BEST_MODEL, problem)
