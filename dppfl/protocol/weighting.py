"""Clients' weights in the mean."""

import math
from collections.abc import Collection, Mapping, Sequence


def capped_counts(
    samples: Mapping[str, int], cohorts: Sequence[Sequence[str]] = (), fixed: Collection[str] = ()
) -> tuple[dict[str, int], tuple[str, ...]]:
    """The counts, with none but the `fixed` above half of its sum's, and whose were cut.

    Without the cap a sum would be little more than that client's update.
    """
    counts, capped = dict(samples), []
    for summed in [cohort for cohort in cohorts if cohort[0] in counts] or [list(counts)]:
        largest = max(summed, key=counts.__getitem__)
        rest = sum(counts[name] for name in summed) - counts[largest]
        if counts[largest] > rest and largest not in fixed:
            counts[largest] = rest
            capped.append(largest)
    return counts, tuple(capped)


def weights_of(counts: Mapping[str, int]) -> dict[str, float]:
    """At most 1. Scaling by a power of two is exact, and leaves the field's range as it is."""
    shift = (max(counts.values()) - 1).bit_length()
    return {name: math.ldexp(count, -shift) for name, count in counts.items()}
