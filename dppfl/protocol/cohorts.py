"""Cohorts that only split, so that no combination of sums isolates fewer than `crowd` clients.

Of each cohort a seal counts all, none, or a part that leaves a crowd on both sides. The cohort is
then split for good. Every sum ever sealed therefore treats the members of each of today's cohorts
alike, and so does anything that can be made of those sums by adding and subtracting.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from dppfl.schemas.wire.primitives import Names


@dataclass(frozen=True)
class Partition:
    cohorts: tuple[Names, ...]  # None at all: a seal may count any clients.
    crowd: int
    may_split: bool  # The hold-out gate judges whole cohorts.
    exposed: frozenset[str] = frozenset()  # An order has singled them out. They hide nobody.
    not_started: frozenset[str] = frozenset()  # Enrolled from a later round on.

    @cached_property
    def _place(self) -> dict[str, int]:
        return {name: index for index, cohort in enumerate(self.cohorts) for name in cohort}

    def heads(self, names: Iterable[str]) -> int:
        """How many of these count towards a crowd."""
        return sum(name not in self.exposed for name in names)

    def is_short(self, names: Collection[str]) -> bool:
        return self.heads(names) < self.crowd

    def pieces(self, units: Iterable[Names]) -> list[list[Names]]:
        """Of each cohort, as many of these units as a seal may count. Later ones give way first.

        A unit is a client or a group. It lies within one cohort, and is never divided.
        """
        if not self.cohorts:
            return [list(units)]
        present: list[list[Names]] = [[] for _ in self.cohorts]
        for unit in units:
            present[self._place[unit[0]]].append(unit)
        pieces = map(self._piece_of, self.cohorts, present)
        return [piece for piece in pieces if not self.is_short(flattened(piece))]

    def _piece_of(self, cohort: Names, units: list[Names]) -> list[Names]:
        rest = set(cohort).difference(*units, self.not_started)
        # Sealed now, the others would differ from the next seal by the newcomers alone.
        awaits_newcomers = self.heads(self.not_started.intersection(cohort))
        if awaits_newcomers or (rest and not self.may_split):
            return []
        lacking = self.crowd - self.heads(rest) if rest else 0
        while lacking > 0 and units:
            # The smallest unit that is enough, or else the largest.
            surpluses = [self.heads(unit) - lacking for unit in units]
            best = min(surpluses, key=lambda surplus: (surplus < 0, abs(surplus)))
            lacking -= self.heads(units.pop(len(units) - 1 - surpluses[::-1].index(best)))
        return units

    def split_by(self, sealed: Collection[str]) -> Self:
        cohorts: list[Names] = []
        for cohort in self.cohorts:
            part = tuple(name for name in cohort if name in sealed)
            rest = tuple(name for name in cohort if name not in sealed)
            splits = part and not self.not_started.issuperset(rest)
            cohorts += (part, rest) if splits else (cohort,)
        return replace(self, cohorts=tuple(cohorts))

    def with_newcomers(self, newcomers: Names, *, alone: bool) -> Self:
        """They are joined by any who wait in a cohort too small to have been sealed."""
        waiting = [cohort for cohort in self.cohorts if self.is_short(cohort)]
        others = tuple(cohort for cohort in self.cohorts if not self.is_short(cohort))
        cohort = (*flattened(waiting), *newcomers)
        if not self.is_short(cohort):
            return replace(self, cohorts=(*others, cohort))
        if not alone:
            raise ExposureError(newcomers, f"would join as a cohort of fewer than {self.crowd}")
        return replace(self, cohorts=others)._taking_in(cohort)

    def without(self, leavers: Collection[str], sealed: Collection[str], *, alone: bool) -> Self:
        """`sealed` are those whom any seal has counted. The others leave no trace."""
        exposed, kept = set(self.exposed), []
        stranded: list[str] = []
        for cohort in self.cohorts:
            leaving = tuple(name for name in cohort if name in leavers and name in sealed)
            staying = tuple(name for name in cohort if name not in leavers)
            if self.heads(leaving) and not alone:
                self._require_crowds(leaving, staying)
            if self.is_short(leaving):
                exposed.update(leaving)
            moves = len(staying) < len(cohort) and (alone or self.heads(leaving))
            if moves and self.is_short(staying):
                stranded += staying
            elif staying:
                kept.append(staying)
        left = replace(self, cohorts=tuple(kept), exposed=frozenset(exposed))
        return left._taking_in(tuple(stranded)) if stranded else left

    def _require_crowds(self, leaving: Names, staying: Names) -> None:
        if self.is_short(leaving):
            raise ExposureError(leaving, f"would leave in a number below {self.crowd}")
        if self.heads(staying) and self.is_short(staying):
            raise ExposureError(staying, f"would stay as a cohort of fewer than {self.crowd}")

    def _taking_in(self, names: Names) -> Self:
        """They join the smallest cohort that can be sealed, whose next sum will show them."""
        hosts = (cohort for cohort in self.cohorts if not self.is_short(cohort))
        if (host := min(hosts, key=len, default=None)) is None:
            return replace(self, cohorts=(*self.cohorts, names), exposed=self.exposed | set(names))
        cohorts = tuple(cohort + names if cohort is host else cohort for cohort in self.cohorts)
        return replace(self, cohorts=cohorts, exposed=self.exposed | set(names))


class ExposureError(Exception):
    """The sums before and after an order would differ by fewer than `crowd` clients."""

    def __init__(self, clients: Names, problem: str) -> None:
        super().__init__(f"{', '.join(clients)} {problem}")


def flattened(units: Iterable[Sequence[str]]) -> Names:
    return tuple(name for unit in units for name in unit)
