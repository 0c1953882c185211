"""What a `Group` fixes for all waves of its round: weights, shortening, field, scales and bounds.

Two encodings of one update under one mask would give the update away.
"""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.values import Entrant, Fit, Round
from dppfl.protocol.model.encoding import Term, bounds_of, fitted
from dppfl.protocol.model.layout import Model, Part
from dppfl.protocol.model.update import encoded_update
from dppfl.protocol.outliers import NOTABLE_RATIO, shortening
from dppfl.protocol.secure_sum.sums import GiveValues
from dppfl.protocol.weighting import capped_counts, weights_of
from dppfl.schemas.wire.envelope import Event
from dppfl.schemas.wire.events import Announcement
from dppfl.schemas.wire.primitives import Names

Ratios = Mapping[str, tuple[float, ...]]


def with_entrants(
    state: State, announced: Mapping[str, Event[Announcement]], ratios: Ratios
) -> Round:
    """`ratios` has the lengths of all ready clients, in medians."""
    counts, capped = _counts(state, announced)
    entrants = {}
    for name, weight in weights_of(counts).items():
        said, count = announced[name].payload, counts[name] if state.rules.keeps_crowds else 0
        entrants[name] = Entrant(
            announced[name].digest,
            *(said.commitment, said.round_key, said.accuracy, said.willingness),
            *(weight, count, said.sizes, shortening(ratios[name], state.rules.clip_ratio)),
        )
    round = replace(state.round, entrants=entrants, capped=capped)
    return _fitted(state, round, ratios) if state.rules.announces_lengths else round


def update_of(state: State, client: str, local: Model, base: Model) -> GiveValues:
    """The client's update as this round encodes it."""
    entrant, parts = state.round.entrants[client], state.layout.parts
    factors = _factors(entrant) or [entrant.weight] * len(parts)
    blurred = [
        part
        for part, factor in zip(parts, factors, strict=True)
        if state.round.fit and factor != 1 and part is not Part.INTEGERS
    ]
    return encoded_update(
        local, base, list(map(math.ldexp, factors, state.encoding.scales)), blurred
    )


def _factors(entrant: Entrant) -> list[float]:
    return [entrant.weight * by for by in entrant.shortening]


def _counts(
    state: State, announced: Mapping[str, Event[Announcement]]
) -> tuple[dict[str, int], Names]:
    """A weight that changed between seals would let sums be subtracted within a cohort."""
    if state.rules.weighting == "equal":
        return dict.fromkeys(announced, 1), ()
    roster = state.roster
    samples = {name: roster.counts.get(name, e.payload.samples) for name, e in announced.items()}
    pools = roster.cohorts if state.rules.cohort_size else ()
    counts, capped = capped_counts(samples, pools, roster.counts)
    return counts, (*(name for name in roster.capped if name in counts), *capped)


def _fitted(state: State, round: Round, ratios: Ratios) -> Round:
    terms = {name: Term(each.sizes, _factors(each)) for name, each in round.entrants.items()}
    field, scales = fitted(state.rules, state.layout, list(terms.values()))
    entrants = {
        name: replace(entrant, bounds=bounds_of(state.layout, scales, terms[name]))
        for name, entrant in round.entrants.items()
    }
    long = {name: max(own) for name, own in ratios.items() if max(own) > NOTABLE_RATIO}
    shortened = tuple(name for name, entrant in entrants.items() if min(entrant.shortening) < 1)
    return replace(round, entrants=entrants, fit=Fit(field.bits, scales, long, shortened))
