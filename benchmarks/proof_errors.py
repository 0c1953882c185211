"""How often the proof of length passes an update of each shape and length, and what it costs."""

import argparse
import statistics
import time

import numpy as np
from experiment import print_header, print_row

from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.protocol.secure_sum.proofs import ProofScope, is_linked, limit_for, link
from dppfl.protocol.secure_sum.sketch import SKETCH_VALUES, Sketch
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES

VALUES = 50_000
ROW = 16_384
BOUND = COMPACT.prime // 8  # The largest that the compact field takes.
RATIOS = (1, 1.3, 1.6, 2, 3)
SIZES = ((7, 3), (250_000, 1), (1_000_000, 1))  # Values, and parts.
SEEDS = [bytes([index]) * 32 for index in range(3)]
REPEATS = 51


def reader(field, vector):
    words = np.pad(vector % field.prime, (0, ZERO_COORDINATES)).astype(field.word)
    return lambda chunk: words[chunk * field.chunk_length :][: field.chunk_length]


def squares(vector, challenges):
    """The sketch's squared length under each challenge."""
    words_of, found = reader(COMPACT, vector), []
    for challenge in range(challenges):
        sketch = Sketch(challenge.to_bytes(32), COMPACT, [(0, VALUES, 0)])
        sketched = np.array(sketch.of(words_of)[:SKETCH_VALUES], float)
        found.append(np.sum(np.minimum(sketched, COMPACT.prime - sketched) ** 2))
    return np.array(found)


def print_errors(challenges):
    coordinates = np.arange(VALUES)
    spikes = np.isin(coordinates, [5, 5 + ROW])
    dense = np.random.default_rng(0).normal(size=VALUES)
    print_header(f"Passed, of {challenges:,}", *(f"{ratio} × bound" for ratio in RATIOS))
    for name, shape in {"dense": dense, "constant": np.ones(VALUES), "two spikes": spikes}.items():
        # A longer update is measured as a smaller bound, so one sketch serves every ratio.
        vector = np.rint(shape * (BOUND / np.linalg.norm(shape))).astype(np.int64)
        found = squares(vector, challenges)
        print_row(name, *(f"{np.mean(found * r**2 <= limit_for(BOUND)):.3%}" for r in RATIOS))

    print_header("Where the update is (q+1)/2", "Length over bound", "Passed")
    places = {"two spikes": spikes, "two rows": coordinates < 2 * ROW, "all": coordinates >= 0}
    for name, shape in places.items():
        vector = shape * ((COMPACT.prime + 1) // 2)
        passed = np.mean(squares(vector, challenges) <= limit_for(BOUND))
        print_row(name, f"{np.linalg.norm(vector) / BOUND:.0f}", f"{passed:.3%}")


def milliseconds(field, values, parts):
    """Each step for one client, with masks of zero."""
    vector = np.random.default_rng(0).integers(-100, 100, values)
    runs = [(values * part // parts, values * (part + 1) // parts, part) for part in range(parts)]
    words_of, bounds = reader(field, vector), [int(np.linalg.norm(vector)) + 1] * parts
    scope, medians = ProofScope(b"federation", 1, 0, "client", bytes(32)), []

    def timed(step):
        times = []
        for _ in range(REPEATS):
            began = time.thread_time()
            result = step()
            times.append(time.thread_time() - began)
        medians.append(1000 * statistics.median(times))
        return result

    def link_of(seed):
        return link(field, [0] * len(sketched), [scope.pads(seed, parts)])

    sketched = timed(lambda: Sketch(scope.challenge, field, runs).of(words_of))
    proof = timed(lambda: scope.prove(field, sketched, bounds, SEEDS))
    timed(lambda: scope.voucher(SEEDS[0], proof))
    timed(lambda: link_of(SEEDS[0]))
    vouchers, links = [scope.voucher(seed, proof) for seed in SEEDS], list(map(link_of, SEEDS))
    short = timed(lambda: scope.is_short(proof, vouchers, bounds))
    linked = timed(lambda: is_linked(field, sketched, [proof], links))
    assert short and linked
    return medians


def print_costs():
    steps = ("Sketch", "Prove", "One voucher", "One link", "Check proof", "Check links")
    print_header("Field", "Values", "Parts", *steps)
    for field in (COMPACT, STANDARD):
        for values, parts in SIZES:
            costs = (f"{each:.2f} ms" for each in milliseconds(field, values, parts))
            print_row(f"{field.bits} bits", f"{values:,}", parts, *costs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--challenges", type=int, default=10_000)
    print_errors(parser.parse_args().challenges)
    print_costs()
