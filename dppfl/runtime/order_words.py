"""What the operator is told of an order: why it is refused, or what it does to the clients."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from dppfl.protocol.cohorts import flattened
from dppfl.protocol.contract import admission
from dppfl.protocol.contract.state import State
from dppfl.report.words import some_of
from dppfl.schemas.wire.decisions import Enrol, Order, Revoke
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.primitives import Names
from dppfl.schemas.wire.reasons import Ending, Refusal, RefusedError


def why_refused(state: State, order: Order, refusal: RefusedError) -> str:
    if refusal.reason is not Refusal.WOULD_EXPOSE:
        are_too_few = isinstance(order, Enrol) and refusal.reason is Refusal.BAD_RULES
        way = ". Enrol more clients in one order" if are_too_few and not can_go_on(state) else ""
        return f"the ledger would refuse this order: {refusal}{way}"
    ways = _ways_to_revoke(state, order) if isinstance(order, Revoke) else _ways_to_enrol(state)
    return (
        f"the ledger would refuse this order: {refusal.detail}, so subtracting the sums before and"
        " after it could reveal their updates. You can:" + "".join(f"\n  - {way}" for way in ways)
    )


def _ways_to_enrol(state: State) -> Iterator[str]:
    partition = state.partition
    waiting = partition.heads(flattened(_short_cohorts(state)))
    yield f"enrol at least {partition.crowd - waiting} clients in one order;"
    yield "add --alone, which exposes the newcomers for good."


def _ways_to_revoke(state: State, order: Revoke) -> Iterator[str]:
    partition, sealed, leavers = state.partition, state.roster.counts, set(order.clients)
    crowd = partition.crowd
    for cohort in partition.cohorts:
        if any(name in leavers and name in sealed for name in cohort):
            most = partition.heads(cohort) - crowd
            number = f"{crowd} to {most}" if most > crowd else crowd
            part = f"{number} of, or " if most >= crowd else ""
            yield f"revoke {part}all of the cohort {some_of(cohort)} in one order;"
    yield "stop the agents and revoke nobody, though others may then sit out or wait for them;"
    exposed = partition.without(leavers, sealed, alone=True).exposed - partition.exposed
    yield f"add --alone, which exposes {_in_order(state, exposed)} for good."


def effects(order: Order, before: State, after: State) -> Iterator[str]:
    if not isinstance(order, Enrol | Revoke):
        return
    if exposed := after.partition.exposed - before.partition.exposed:
        yield (
            f"It exposes {_in_order(after, exposed)}: subtracting the sums before and after it can"
            " reveal their updates. The audit lists them, and they hide nobody from now on."
        )
    elif order.alone:
        yield "It exposes nobody."
    yield from _who_sits_out(before, after)
    yield from _what_becomes_of_the_run(before, after)


def _who_sits_out(before: State, after: State) -> Iterator[str]:
    partition = after.partition
    if after.rules.cohort_size:
        active, earlier = set(after.roster.unrevoked_clients), set(before.roster.unrevoked_clients)
        whole_before = (cohort for cohort in partition.cohorts if earlier.issuperset(cohort))
        broken = flattened(cohort for cohort in whole_before if not active.issuperset(cohort))
        if left := active.intersection(broken):
            yield f"The gate takes whole cohorts, so {_in_order(after, left)} sit out for good."
    elif (short := _short_cohorts(after)) and short != _short_cohorts(before):
        names = flattened(short)
        yield (
            f"Too few to hide among each other (crowd = {partition.crowd}): {some_of(names)}. They"
            f" sit out until `dppfl enrol` adds {max(1, partition.crowd - partition.heads(names))}"
            " more."
        )


def _what_becomes_of_the_run(before: State, after: State) -> Iterator[str]:
    if after.standing.ending and not after.standing.ending.failed:
        return
    if not can_go_on(after):
        when = "" if after.round.stage is Stage.OPENING else " with the round under way"
        fate = "stays stopped" if before.standing.ending else f"ends{when}"
        yield (
            f"The run {fate}: the clients that are left cannot make a lawful seal."
            " To go on, add more with `dppfl enrol`, and then give `dppfl amend`."
        )
    elif after.standing.ending:
        yield "The run has stopped. It goes on after `dppfl amend`, once its agents start again."
    elif (left := len(after.roster.unrevoked_clients)) < after.rules.quorum(left):
        yield f"Only {left} clients remain: rounds are skipped until more enrol."


def can_go_on(state: State) -> bool:
    """Whether the crowd rule lets a run with these clients open another round."""
    reopened = replace(state.standing, ending=None)
    return admission.ended_if_too_few(state, reopened).ending is not Ending.TOO_FEW_CLIENTS_LEFT


def risks_of_waiting(order: Order, state: State) -> Iterator[str]:
    if not (isinstance(order, Revoke) and state.rules.keeps_crowds) or state.rules.cohort_size:
        return
    if order.alone:
        yield "If a seal changes the cohorts first, it may expose others: `dppfl audit` lists them."
    else:
        yield (
            "If a seal changes the cohorts first, the ledger may refuse it."
            " Once the committer runs, give the same command again to be sure."
        )


def lost_order(order: Order, refusal: RefusedError) -> str:
    kind = type(order).__name__.lower()
    return f"An earlier order ({kind}) was overtaken, and is not on the ledger: {refusal}."


def _short_cohorts(state: State) -> list[Names]:
    return [cohort for cohort in state.partition.cohorts if state.partition.is_short(cohort)]


def _in_order(state: State, names: Collection[str]) -> str:
    """All of them: the operator must know whom to tell."""
    return ", ".join(name for name in state.roster.parties if name in names)
