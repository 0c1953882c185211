"""Time additive sharing in a pair and in a triple, all parties in turn on one thread."""

import statistics
import time

import numpy as np
from experiment import command_line, plot, print_header, print_row
from grouping_alone import SharedSum

from dppfl.protocol.model import Layout, Model

SIZES = (10_000, 101_770, 1_000_000, 10_000_000)  # The second is the fully connected network's.
REPEATS = 9


def milliseconds(parties, size):
    """Key exchange, encoding, shares and digests, and then the sum of what the parties hold."""
    random = np.random.default_rng(0)
    start = {"w": np.zeros(size, np.float32)}
    base = Model.of(Layout.of(start), start)
    updates = random.standard_normal((parties, size), np.float32)
    group = {f"client-{i}": Model.of(base.layout, {"w": row}) for i, row in enumerate(updates)}
    sharing, summing = [], []
    for _ in range(REPEATS):
        total = SharedSum(base, parties)
        began = time.thread_time()
        total.share(group)
        shared = time.thread_time()
        mean = total.mean_update()
        summing.append(time.thread_time() - shared)
        sharing.append(shared - began)
        np.testing.assert_allclose(mean, updates.mean(0, np.float64), rtol=0, atol=2**-30)
    return 1000 * statistics.median(sharing), 1000 * statistics.median(summing)


if __name__ == "__main__":
    arguments = command_line(__doc__).parse_args()
    lines = {"two parties": {}, "three parties": {}}
    print_header("Values", "Two share", "Three share", "Sum of two", "Sum of three")
    for size in SIZES:
        sharing, summing = zip(milliseconds(2, size), milliseconds(3, size), strict=True)
        print_row(f"{size:,}", *(f"{each:.2f} ms" for each in (*sharing, *summing)))
        lines["two parties"][size], lines["three parties"][size] = sharing
    plot(arguments.plot, {"Additive sharing": lines}, "values", "milliseconds", log=True)
