"""The sketch against a slow one in plain integers, and what it does to lengths."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dppfl.protocol.secure_sum.field import COMPACT, PASSING, STANDARD, scratch
from dppfl.protocol.secure_sum.sketch import BLOCKS, SKETCH_VALUES, Sketch
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.protocol.secure_sum.vectors import in_order

FIELDS = pytest.mark.parametrize("field", [STANDARD, COMPACT], ids=["standard", "compact"])
CHALLENGE = bytes(range(32))
ROW = 16384


def reference(challenge, q, runs, words):
    key = blake3(msgpack.packb(["dppfl sketch 1", challenge])).digest()

    def coins(stream, index, count):
        counter = stream.to_bytes(4) + index.to_bytes(8) + (2).to_bytes(4)
        return Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor().update(bytes(count))

    values, parts = runs[-1][1], 1 + max(part for _, _, part in runs)
    rows = [coins(0, row, 2 + ROW // 8) for row in range(values // ROW + 1)]
    shifts = [int.from_bytes(row[:2], "little") % ROW if values > ROW else 0 for row in rows]
    fold = {}
    for first, end, part in runs:
        for coordinate in range(first, end):
            row, column = divmod(coordinate, ROW)
            sign = -1 if rows[row][2 + column // 8] >> column % 8 & 1 else 1
            place = part, shifts[row] + column
            fold[place] = fold.get(place, 0) + sign * words[coordinate]
    sums = [0] * (128 * parts)
    for block in range(4):
        buckets = coins(1, block, 2 * ROW)
        for (part, place), value in fold.items():
            sign = -1 if buckets[place] & 32 else 1
            sums[128 * part + 32 * block + buckets[place] % 32] += sign * value
    return [total % q for total in sums] + words[values:]


def sketch_of(words, field, runs, challenge=CHALLENGE, each=in_order):
    words, length = np.array(words, field.word), field.chunk_length
    words.flags.writeable = False
    return Sketch(challenge, field, runs).of(lambda chunk: words[chunk * length :][:length], each)


def random_words(field, values, seed=0):
    return np.random.default_rng(seed).integers(field.prime, size=values + ZERO_COORDINATES)


def interleaved(values, count=300):
    random = np.random.default_rng(1)
    cuts = [0, *sorted(random.integers(values + 1, size=count).tolist()), values]
    return [(cuts[index], cuts[index + 1], index % 3) for index in range(count + 1)]


def squared_length(field, sketched):
    return sum(min(value, field.prime - value) ** 2 for value in sketched[:SKETCH_VALUES])


@FIELDS
@pytest.mark.parametrize("values", [0, 1, 7, ROW, ROW + 1])
def test_a_small_vector_matches_the_reference(field, values):
    words, runs = random_words(field, values).tolist(), interleaved(values, 4)
    assert sketch_of(words, field, runs) == reference(CHALLENGE, field.prime, runs, words)


@FIELDS
def test_several_chunks_of_interleaved_parts_match_the_reference(field):
    values = 2 * field.chunk_length + 1001
    words, runs = random_words(field, values), interleaved(values)
    words[::3], words[1::7] = field.prime - 1, 0
    expected = reference(CHALLENGE, field.prime, runs, words.tolist())
    assert sketch_of(words, field, runs) == expected


@FIELDS
def test_it_is_linear(field):
    values, q = 3 * field.chunk_length + 5, field.prime
    x, y, runs = random_words(field, values, 1), random_words(field, values, 2), interleaved(values)
    pairs = zip(sketch_of(x, field, runs), sketch_of(y, field, runs), strict=True)
    assert sketch_of((x - 3 * y) % q, field, runs) == [(a - 3 * b) % q for a, b in pairs]


@FIELDS
@pytest.mark.parametrize("past_a_chunk", [-5, -4, -3, -1, 0, 1])
def test_the_zero_coordinates_pass_through_wherever_they_fall(field, past_a_chunk):
    values = field.chunk_length + past_a_chunk
    sketched = sketch_of([0] * values + [1, 2, 3, 4], field, [(0, values, 0)])
    assert sketched == [0] * SKETCH_VALUES + [1, 2, 3, 4]


@FIELDS
def test_threads_that_reuse_their_scratch_space_give_the_same_sketch(field):
    length = field.chunk_length
    values = 6 * length - 2
    words, runs = random_words(field, values), interleaved(values)
    together = threading.Barrier(3)

    def words_of(chunk):
        own = words[chunk * length :][:length]
        held = scratch("sum", field.word, len(own))
        held[:] = own
        scratch(PASSING, field.word, length).fill(1)
        if chunk > 0:
            together.wait(60)
        return held

    with ThreadPoolExecutor(3) as pool:

        def backwards(work, count):
            list(pool.map(work, reversed(range(count))))

        sketched = Sketch(CHALLENGE, field, runs).of(words_of, backwards)
    assert sketched == sketch_of(words, field, runs)


def test_memory_does_not_grow_with_the_vector():
    words, chunks = np.ones(STANDARD.chunk_length, STANDARD.word), 200
    runs = [(0, chunks * len(words) - ZERO_COORDINATES, 0)]
    tracemalloc.start()
    try:
        Sketch(CHALLENGE, STANDARD, runs).of(lambda chunk: words)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * words.nbytes


@FIELDS
@pytest.mark.parametrize("values", [7, 3 * ROW])
def test_a_constant_vector_keeps_its_length_on_average(field, values):
    words = np.full(values + ZERO_COORDINATES, 1000)
    squares = [
        squared_length(field, sketch_of(words, field, [(0, values, 0)], bytes([challenge])))
        for challenge in range(100)
    ]
    assert np.mean(squares) == pytest.approx(BLOCKS * values * 1000**2, rel=0.05)


@FIELDS
@pytest.mark.parametrize("rows", [1, 2, 4])
def test_whole_rows_of_halves_do_not_cancel(field, rows):
    values, half = rows * ROW, (field.prime + 1) // 2
    words = np.full(values + ZERO_COORDINATES, half)
    for challenge in range(30):
        sketched = sketch_of(words, field, [(0, values, 0)], bytes([challenge]))
        assert squared_length(field, sketched) > field.prime**2


@pytest.mark.parametrize(
    "runs",
    [
        [(1, 5, 0)],
        [(0, 3, 0), (4, 5, 1)],
        [(0, 3, 0), (2, 5, 1)],
        [(0, 3, 0), (3, 2, 1)],
        [(0, 5, -1)],
        [(0, 2**32 + 1, 0)],
    ],
)
def test_runs_that_do_not_tile_are_refused(runs):
    with pytest.raises(ValueError, match="tile"):
        Sketch(CHALLENGE, COMPACT, runs)


@pytest.mark.parametrize("values", [6, 8])
def test_a_vector_of_another_length_is_refused(values):
    with pytest.raises(ValueError, match="does not fit"):
        sketch_of(random_words(COMPACT, values), COMPACT, [(0, 7, 0)])
