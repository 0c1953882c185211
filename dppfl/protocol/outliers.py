"""Compares each client's announced lengths with the median: to name it, bar it or shorten it."""

import statistics
from collections.abc import Mapping

from dppfl.protocol.model.encoding import length_of
from dppfl.protocol.model.layout import Layout, Part
from dppfl.schemas.wire.events import Sizes

NOTABLE_RATIO = 16.0
_FEWEST_LENGTHS = 3  # Of two, either could be the odd one.


def length_ratios(layout: Layout, sizes: Mapping[str, Sizes]) -> dict[str, tuple[float, ...]]:
    """Each part's length, in medians of the non-zero lengths. It is 0 where no median applies."""
    floats = [index for index, part in enumerate(layout.parts) if part is not Part.INTEGERS]
    found = {}
    for index in floats:
        lengths = [length_of(own[index]) for own in sizes.values() if own[index]]
        if len(lengths) >= _FEWEST_LENGTHS:
            found[index] = statistics.median_low(lengths)
    # A part that few clients change borrows another's, or it would have no limit at all.
    borrowed = dict.fromkeys(floats, max(found.values(), default=0.0))
    medians = [(borrowed | found).get(index) for index in range(len(layout.parts))]
    return {
        name: tuple(
            length_of(size) / median if median else 0.0
            for size, median in zip(own, medians, strict=True)
        )
        for name, own in sizes.items()
    }


def shortening(ratios: tuple[float, ...], clip_ratio: float | None) -> tuple[float, ...]:
    """The factor for each part that brings its announced length down to `clip_ratio` medians."""
    return tuple(clip_ratio / r if clip_ratio and r > clip_ratio else 1.0 for r in ratios)
