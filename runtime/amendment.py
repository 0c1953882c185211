"""What `dppfl amend` orders.

The contract's `Amend` sets the rounds and deadlines, lifts any ending, and begins the counts of
skips and of `patience` again. It is sent only where all of that is wanted.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from dppfl.protocol.state import State
from dppfl.schemas.decisions import Amend, Order
from dppfl.schemas.errors import InputError
from dppfl.schemas.reasons import Ending
from dppfl.schemas.rules import Deadlines
from dppfl.schemas.settings import convert_settings

_ROUNDS_IN_FLIGHT = 2  # The one under way, and one that may open before the order is read.


class AlreadySoError(Exception):
    """The run is as the operator wants it, so there is nothing to order."""


def stopping(state: State, number: int, changes: Mapping[str, Any]) -> list[Order]:
    """Alternatives with one number, of which the ledger takes the first that it can.

    The run may end before the order is recorded, and an order for one more round would then
    reopen it. So the first alternative is for no more rounds, which fails only within a round.
    """
    standing, deadlines = state.standing, _changed(state, changes)
    if standing.ending and deadlines != standing.deadlines:
        raise InputError(f"{_has_ended(standing.ending)}, so --deadline would have no effect")
    if standing.ending:
        raise AlreadySoError(f"{_has_ended(standing.ending)}, and it stays ended")
    most = min(standing.rounds, standing.committed + _ROUNDS_IN_FLIGHT)
    return [Amend(number, n, deadlines) for n in range(max(1, standing.committed), most + 1)]


def amending(state: State, number: int, rounds: int | None, changes: Mapping[str, Any]) -> Order:
    standing, deadlines = state.standing, _changed(state, changes)
    ending, wanted = standing.ending, rounds or standing.rounds
    is_same = (wanted, deadlines) == (standing.rounds, standing.deadlines)
    only_retimes = ending is Ending.FINISHED and not is_same  # It has no round left to open.
    if ending and not ending.failed and rounds is None and not only_retimes:
        raise InputError(f"{_has_ended(ending)}. To let it go on, add --rounds N")
    if is_same and ending in (None, Ending.FINISHED):
        raise AlreadySoError("the run has these rounds and deadlines already")
    if rounds is None and not ending and state.rules.patience and standing.rounds_since_best:
        raise InputError(
            f"this order would begin the count of `patience` again, which stands at"
            f" {standing.rounds_since_best}. To accept that, add --rounds {standing.rounds}"
        )
    return Amend(number, wanted, deadlines)


def _changed(state: State, changes: Mapping[str, Any]) -> Deadlines:
    return convert_settings(
        {**msgspec.structs.asdict(state.standing.deadlines), **changes}, Deadlines
    )


def _has_ended(ending: Ending) -> str:
    return f"the run has ended ({ending.words})"
