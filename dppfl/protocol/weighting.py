"""Clients' weights in the mean."""

import math
from collections.abc import Mapping, Sequence


def weights_by_samples(
    samples: Mapping[str, int], cohorts: Sequence[Sequence[str]] = ()
) -> tuple[dict[str, float], tuple[str, ...]]:
    """Weights of at most 1, and the clients whose weight was capped at half of their sum's.

    Without the cap a sum would be little more than that client's update. Scaling by a power
    of two is exact, and leaves the field's range as it is for equal weights.
    """
    counts, capped = dict(samples), []
    for summed in [cohort for cohort in cohorts if cohort[0] in counts] or [list(counts)]:
        largest = max(summed, key=counts.__getitem__)
        rest = sum(counts[name] for name in summed) - counts[largest]
        if counts[largest] > rest:
            counts[largest] = rest
            capped.append(largest)
    shift = (max(counts.values()) - 1).bit_length()
    return {name: math.ldexp(count, -shift) for name, count in counts.items()}, tuple(capped)
