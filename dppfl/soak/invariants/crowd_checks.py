"""Whom the sums of a whole run can single out. It works by rank, and knows nothing of splits."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping

from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.primitives import Names
from dppfl.soak.invariants.elimination import Row, learnable
from dppfl.soak.invariants.names import CROWD
from dppfl.soak.invariants.sum_checks import pools_of
from dppfl.soak.simulator.clock import demand

_PRIME = 2**127 - 1


def fewest_to_seal(state: State, enrolled: int) -> int:
    usual = (enrolled + 9) // 10 if state.rules.keeps_crowds else enrolled // 2 + 1
    return state.rules.min_clients or max(3, usual)


def could_seal(state: State, present: Collection[str], enrolled: Collection[str]) -> bool:
    """Whether those present could make a lawful seal, with only the `enrolled` to be missed."""
    crowd, exposed = state.rules.crowd or 1, set(state.roster.exposed)
    most = 0 if state.roster.cohorts else len(present)
    for cohort in state.roster.cohorts:
        here = set(cohort).intersection(present)
        away = set(cohort) - here
        if not state.rules.cohort_size:
            away.intersection_update(enrolled)
        elif away:
            continue
        giving_way = max(0, crowd - len(away - exposed)) if away else 0
        if len(here - exposed) - giving_way >= crowd:
            most += len(here) - giving_way
    return most >= fewest_to_seal(state, len(enrolled))


def singled_out(sums: list[Row], crowd: int) -> Names:
    """Fewer than `crowd` clients, of whom alone some combination of these sums is made."""
    # Clients whose columns are multiples of each other stand or fall together in any combination.
    alike: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in dict.fromkeys(name for row in sums for name in row):
        column = [row.get(name, 0) for row in sums]
        inverse = pow(next(filter(None, column)), -1, _PRIME)
        alike[tuple(value * inverse % _PRIME for value in column)].append(str(name))
    few = [name for names in alike.values() if len(names) < crowd for name in names]
    rank = len(learnable(sums, (), _PRIME))
    for suspects in itertools.combinations(few, min(len(few), crowd - 1)):
        if len(learnable(sums, suspects, _PRIME)) < rank:
            return suspects
    return ()


class CrowdChecks:
    def __init__(self) -> None:
        self._sums: list[Row] = []  # A basis of all that were sealed, by the clients' weights.
        self._exposed: set[str] = set()
        self._histories: defaultdict[str, list[int]] = defaultdict(list)

    def ordered(self, state: State, *, alone: bool) -> None:
        exposed = set(state.roster.exposed)
        demand(alone or exposed == self._exposed, CROWD, "an order exposes clients unasked")
        self._exposed = exposed

    def sealed(self, state: State, weights: Mapping[str, int]) -> None:
        """`weights` are those of the sealed clients, up to a common factor."""
        crowd, number = state.rules.crowd or 1, state.round.number
        if crowd == 1:
            return
        self._sums += [
            {name: weights[name] for name in pool} for pool in pools_of(state, tuple(weights))
        ]
        self._sums = learnable(self._sums, self._exposed, _PRIME)
        if few := singled_out(self._sums, crowd):
            demand(False, CROWD, f"the sums up to round {number} single out {', '.join(few)}")
        self._check_changers(state, [name for name in weights if name not in self._exposed], crowd)

    def _check_changers(self, state: State, sealed: list[str], crowd: int) -> None:
        """Of a part that it changes, a client hides only among mates who change it too."""
        changers: defaultdict[tuple[int, ...], list[str]] = defaultdict(list)
        for name in sealed:
            self._histories[name].append(state.round.number)
            for part, size in enumerate(state.round.entrants[name].sizes):
                if size:
                    changers[part, *self._histories[name]].append(name)
        for names in changers.values():
            demand(len(names) >= crowd, CROWD, f"only {', '.join(names)} change a part")
