"""A secure sum of plain integers, with no model and no ledger."""

import numpy as np
import pytest

from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.protocol.secure_sum.parts import LengthTest
from dppfl.protocol.secure_sum.sums import (
    FailedSumError,
    Pool,
    unmask_pools,
    vector_bytes,
    write_masked,
)
from dppfl.protocol.secure_sum.vectors import MemoryVectors, in_order

SEEDS = [bytes([index]) * 32 for index in range(3)]
FIELDS = pytest.mark.parametrize("field", [STANDARD, COMPACT], ids=["standard", "compact"])


def secure_sum(field, rows, recovered=SEEDS):
    store, size = MemoryVectors(), vector_bytes(field, rows.shape[1])

    def write(owner, values, seeds):
        return write_masked(store.create(1, owner, size), field, values, added=seeds, each=in_order)

    uploads = tuple(
        write("client", lambda start, count, row=row: row[start : start + count], [seed])
        for row, seed in zip(rows, SEEDS, strict=True)
    )
    pool, total = Pool((), uploads, (write("member", None, recovered),)), []

    def take(start, sums):
        total.extend(sums.tolist())

    unmask_pools([pool], [True], field, store, take, owner="committer", each=in_order)
    return total


@FIELDS
@pytest.mark.parametrize("past_a_chunk", [-5, -4, -3, -1, 0, 1])
def test_the_sum_is_exact_wherever_the_zero_coordinates_fall(field, past_a_chunk):
    bound, shape = field.prime // 6, (3, field.chunk_length + past_a_chunk)
    rows = np.random.default_rng(0).integers(-bound, bound, shape)
    assert secure_sum(field, rows) == rows.sum(axis=0).tolist()


@FIELDS
def test_a_mask_that_does_not_cancel_is_noticed(field):
    with pytest.raises(FailedSumError, match="nonzero_check"):
        secure_sum(field, np.ones((3, 10), np.int64), recovered=SEEDS[:2])


@pytest.mark.parametrize("bits", [0, 10, 28, 57])
@pytest.mark.parametrize("shape", [(3, 4), (3_000, 4_000)], ids=["short", "long"])
def test_each_part_is_held_to_its_own_limit(bits, shape):
    """Part 0 is a 3-4-5 triangle in two runs, and part 1 lies between them."""
    unit, (before, after) = 2**bits, shape
    values = np.zeros(before + 2 + after, np.int64)
    values[[0, before, -1]] = 3 * unit, 7, -4 * unit
    runs = [(0, before, 0), (before, before + 2, 1), (before + 2, len(values), 0)]

    def holds(*limits):
        test = LengthTest(runs, limits)
        test.add(0, values[: before + 1])
        test.add(before + 1, values[before + 1 :])
        return test.holds

    assert holds(5 * unit, 7)
    assert not holds(5 * unit - max(1, unit // 1000), 7)
    assert not holds(5 * unit, 6)


def test_a_chunk_of_the_largest_values_does_not_wrap_the_length_test():
    test = LengthTest([(0, COMPACT.chunk_length, 0)], [2**21 - 1])
    test.add(0, np.full(COMPACT.chunk_length, -(2**60), np.int64))
    assert not test.holds
