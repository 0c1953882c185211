"""Works out again what a `Group` makes of the announced lengths: outliers, field and bounds."""

import math
from collections.abc import Mapping, Sequence

from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.events import Size, Sizes
from dppfl.schemas.wire.reasons import DropReason
from dppfl.soak.invariants.names import FIELD_FITS, LENGTHS
from dppfl.soak.invariants.uploads import by_part, coordinates, part_lengths
from dppfl.soak.invariants.witness import RoundSecrets
from dppfl.soak.simulator.clock import demand

_NARROW_BITS, _WIDE_BITS, _FINEST = 31, 61, 60
_INTEGERS = 2  # The last part of the simulated model.
_ROOM_FOR_ROUNDING = 1e-4

Changes = list[tuple[Size, float]]  # Of one part: each changer's size, and its factor in the sum.


def check_sizes(
    state: State,
    ready: Mapping[str, Sizes],
    outlier_ratio: float,
    secrets: RoundSecrets,
    base: Sequence[float],
) -> None:
    """`state` follows the `Group`, and `ready` has all whose lengths were compared."""
    entrants, clip = state.round.entrants, state.rules.clip_ratio or math.inf
    for name, ratios in _ratios(ready).items():
        is_long = max(ratios) > outlier_ratio
        if name not in entrants:
            is_named = state.round.dropped[name] is DropReason.OUTLIER
            fair = is_named == is_long or name in secrets.liars
            demand(fair, LENGTHS, f"{name} is {max(ratios):g} medians long, and is misjudged")
            continue
        demand(not is_long, LENGTHS, f"{name} is grouped at {max(ratios):g} medians")
        due = [min(1, clip / ratio) if ratio else 1 for ratio in ratios]
        obeys = all(map(math.isclose, due, entrants[name].shortening))
        demand(obeys, LENGTHS, f"{name} is not shortened to {clip:g} medians")
        if name not in secrets.liars:
            local = coordinates(secrets.updates[entrants[name].announcement])
            _check_announced(state, name, [n - o for n, o in zip(local, base, strict=True)])
    _check_field(state)
    _check_bounds(state)


def _length(size: Size | None) -> float:
    return 2 ** (size.length / 2) if size else 0.0


def _ratios(ready: Mapping[str, Sizes]) -> dict[str, list[float]]:
    ratios = {name: [0.0] * len(sizes) for name, sizes in ready.items()}
    lengths = [
        {name: size.length for name, sizes in ready.items() if (size := sizes[part])}
        for part in range(_INTEGERS)
    ]
    for part, own in enumerate(lengths):
        compared = sorted((own if len(own) >= 3 else lengths[1 - part]).values())
        if len(compared) >= 3:
            median = compared[(len(compared) - 1) // 2]
            for name, length in own.items():
                ratios[name][part] = 2 ** ((length - median) / 2)
    return ratios


def _check_announced(state: State, name: str, change: list[float]) -> None:
    parts, lengths = by_part(state.layout, change), part_lengths(state.layout, change)
    for size, values, length in zip(state.round.entrants[name].sizes, parts, lengths, strict=True):
        peak = 2.0**size.peak if size else 0
        covers = length <= _length(size) <= 3 * length and max(map(abs, values)) <= peak
        demand(covers, LENGTHS, f"{name} announces a size that is not its update's")


def _check_field(state: State) -> None:
    """A false peak can coarsen a scale only as far as its client's length could."""
    rules, bits, scales = state.rules, state.encoding.field.bits, state.encoding.scales
    parts = [
        [
            (size, entrant.weight * entrant.shortening[part])
            for entrant in state.round.entrants.values()
            if (size := entrant.sizes[part])
        ]
        for part in range(len(scales))
    ]
    for changes, scale in zip(parts, scales, strict=True):
        least, most = _finest(changes, bits, _ROOM_FOR_ROUNDING), _finest(changes, bits, 0)
        demand(least <= scale <= most, FIELD_FITS, f"a scale is 2^{scale}, and not 2^{most}")
    if rules.field != "auto" or any(t.dtype == "float64" for t in state.layout.tensors):
        due = _NARROW_BITS if rules.field == "compact" else _WIDE_BITS
        demand(bits == due, FIELD_FITS, f"the field has {bits} bits, and not {due}")
    elif bits == _NARROW_BITS:
        demand(_bears(parts, scales), FIELD_FITS, "the narrow field is too coarse for a client")
    else:
        narrow = [_finest(changes, _NARROW_BITS, _ROOM_FOR_ROUNDING) for changes in parts]
        demand(not _bears(parts, narrow), FIELD_FITS, "the narrow field would have sufficed")


def _finest(changes: Changes, bits: int, spare: float) -> int:
    if not changes:
        return _FINEST
    peaks = sum(by * min(2.0**size.peak, _length(size)) for size, by in changes)
    longest = max(by * _length(size) for size, by in changes)
    return min(_FINEST, math.floor(bits - 1 - math.log2(peaks + 4 * longest) - spare))


def _bears(parts: list[Changes], scales: Sequence[int]) -> bool:
    """Whether every client gets its step, and whole numbers stay exact."""
    return all(
        scale == _FINEST
        or (by * 2.0**scale % 1 == 0 if part == _INTEGERS else by * 2.0 ** (scale + size.step) >= 1)
        for part, (changes, scale) in enumerate(zip(parts, scales, strict=True))
        for size, by in changes
    )


def _check_bounds(state: State) -> None:
    for name, entrant in state.round.entrants.items():
        for part, values in enumerate(state.layout.parts.values()):
            length = entrant.weight * entrant.shortening[part] * _length(entrant.sizes[part])
            due = length * 2.0 ** state.encoding.scales[part] + math.sqrt(values) / 2
            is_right = math.isclose(entrant.bounds[part], due, abs_tol=1.01)
            demand(is_right, FIELD_FITS, f"{name}'s bound does not follow from its length")
