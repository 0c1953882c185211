"""Clients' weights in the mean."""

import math
from collections.abc import Mapping


def weights_by_samples(samples: Mapping[str, int]) -> tuple[dict[str, float], str | None]:
    """Weights of at most 1, and the client whose weight was capped at half the total, if any.

    Without the cap the mean would be little more than that client's update. Scaling by a power
    of two is exact, and leaves the field's range as it is for equal weights.
    """
    counts = dict(samples)
    largest = max(counts, key=counts.__getitem__)
    rest = sum(counts.values()) - counts[largest]
    capped = largest if counts[largest] > rest else None
    counts[largest] = min(counts[largest], rest)
    shift = (counts[largest] - 1).bit_length()
    return {name: math.ldexp(count, -shift) for name, count in counts.items()}, capped
