"""The words for what the crowd rule costs: at the founding, while a run waits, and if it stops."""

from dppfl.protocol.contract import admission
from dppfl.protocol.contract.closing_rules import BLOCKED_ROUNDS_TO_STOP
from dppfl.protocol.contract.state import State
from dppfl.report.words import some_of
from dppfl.schemas.wire.reasons import DropReason, Ending

_NAMES_SHOWN = 6
_REMEDIES = {
    DropReason.OUTLIER: "Check its data and learning rate, or raise `outlier_ratio`",
    DropReason.LONE_CHANGE: "It changes a part of the model that the others leave as it is",
    DropReason.TOO_SLOW: "Speed it up, or lengthen the deadline",
    DropReason.BAD_PROOF: "Its software cheats or is broken",
    DropReason.WRONG_MASK: "Its software cheats or is broken",
}


def price_of_the_crowd(state: State) -> str:
    """For a run's first lines."""
    crowd, clients, quorum = state.partition.crowd, len(state.clients), state.quorum
    if not state.rules.keeps_crowds:
        if state.rules.cohort_size:
            return "Only whole cohorts are counted, so each client hides among its cohort."
        return "With crowd = 1, subtracting rounds with dropouts can reveal a client's update."
    if state.rules.cohort_size:
        price = "only whole cohorts are counted"
    elif clients < crowd + max(crowd, quorum):
        price = f"every round needs all {clients}"
    elif clients < 2 * max(crowd, quorum):
        price = f"after a dropout, every round may need a particular {max(crowd, quorum)} of them"
    else:
        price = "when one drops out, a few others sit the round out with it"
    return (
        f"Each client hides among at least {crowd} (crowd = {crowd}), so {price}. With crowd = 1"
        " any majority would do, but subtracting rounds could reveal a client's update."
    )


def why_it_waits(state: State) -> str | None:
    """While a round does not open for want of silent clients."""
    if not (silent := admission.awaited_to_open(state)) or state.standing.ending:
        return None
    return (
        f"No lawful seal is possible without {some_of(silent, _NAMES_SHOWN)}, so nobody trains."
        " Start the missing agents, or remove them with `dppfl revoke`."
    )


def why_it_stopped(state: State) -> str | None:
    """For the endings that the crowd rule brings about."""
    standing = state.standing
    if standing.ending is Ending.TOO_FEW_CLIENTS_LEFT:
        return (
            "The clients that are left cannot make a lawful seal."
            " Add more with `dppfl enrol`, and then go on with `dppfl amend`."
        )
    if standing.ending is not Ending.BLOCKED or state.record is None:
        return None
    blocking = [name for name, n in standing.blockers.items() if n >= BLOCKED_ROUNDS_TO_STOP]
    reasons = [state.record.dropped[name] for name in blocking]
    named = [f"{name} ({why.words})" for name, why in zip(blocking, reasons, strict=True)]
    return (
        f"{some_of(named, _NAMES_SHOWN)} blocked {BLOCKED_ROUNDS_TO_STOP} rounds: the others cannot"
        f" make a lawful seal alone. {_REMEDIES.get(reasons[0], 'Its own log gives the cause')}."
    )
