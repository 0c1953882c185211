"""Proofs of length for a group of masked uploads, with no messages and no ledger."""

import json
import math
from base64 import b64decode
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from blake3 import blake3

from dppfl.protocol.secure_sum import proofs
from dppfl.protocol.secure_sum.field import COMPACT, STANDARD
from dppfl.protocol.secure_sum.proofs import (
    MAX_BOUND,
    MAX_HOLDER_SETS,
    PART_BYTES,
    ProofScope,
    is_linked,
    is_well_formed,
    limit_for,
    link,
)
from dppfl.protocol.secure_sum.sketch import SKETCH_VALUES, Sketch
from dppfl.protocol.secure_sum.sums import ZERO_COORDINATES
from dppfl.schemas.limits import MAX_MEMBERS

FIELDS = pytest.mark.parametrize("field", [STANDARD, COMPACT], ids=["standard", "compact"])
VECTORS = json.loads(Path(__file__).with_name("proof_vectors.json").read_text())

Q = 2**255 - 19
T_START, U_START = 140 * 14, 140 * 14 + 64
SCOPE = ProofScope(b"federation", 3, 0, "client-0", bytes(range(32)))
RUNS = [(0, 33_000, 0), (33_000, 33_100, 1), (33_100, 40_000, 0)]
LENGTH = 40_000 + ZERO_COORDINATES
BOUNDS = [2**26, 2**12]


def seeds_of(client, sets=3):
    return [blake3(f"{client} {index}".encode()).digest() for index in range(sets)]


SEEDS = seeds_of(SCOPE.client)


def sketch_of(field, vector, runs=RUNS, challenge=SCOPE.challenge):
    words, length = (vector % field.prime).astype(field.word), field.chunk_length
    return Sketch(challenge, field, runs).of(lambda chunk: words[chunk * length :][:length])


def update(seed, times=(1, 1)):
    """Each part is that many times as long as its bound."""
    random, vector = np.random.default_rng(seed), np.zeros(LENGTH, np.int64)
    for part, bound in enumerate(BOUNDS):
        own = np.concatenate([np.arange(*span) for *span, index in RUNS if index == part])
        shape = random.normal(size=len(own))
        vector[own] = shape * (times[part] * bound / np.linalg.norm(shape))
    return vector


def padded(*values):
    """The sketch of one part that begins with these values."""
    return [*values, *[0] * (SKETCH_VALUES + ZERO_COORDINATES - len(values))]


def holds(proof, bounds=BOUNDS, scope=SCOPE, seeds=SEEDS):
    return scope.is_short(proof, [scope.voucher(seed, proof) for seed in seeds], bounds)


def forced(p, seeds=SEEDS, part=0):
    """One part's proof for any 140 integers, from a prover that checks nothing."""
    return SCOPE._prove_part(part, [*p, *[0] * (140 - len(p))], seeds)


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def raised(data, at, size, amount):
    """The same bytes with one big-endian number increased."""
    number = int.from_bytes(data[at : at + size]) + amount
    return data[:at] + number.to_bytes(size) + data[at + size :]


class Group:
    """Clients who prove the `claimed` updates and upload the `sent` ones."""

    def __init__(self, field, claimed, sent=None):
        random, q = np.random.default_rng(0), field.prime
        scopes = [replace(SCOPE, client=f"client-{index}") for index in range(len(claimed))]
        self.field, self.scopes, self.links = field, scopes, []
        self.proofs = [
            scope.prove(field, sketch_of(field, vector), BOUNDS, seeds_of(scope.client))
            for scope, vector in zip(scopes, claimed, strict=True)
        ]
        uploads = sum(sent or claimed) % q
        for index in range(3):
            masks = random.integers(q, size=LENGTH)
            uploads = (uploads + masks) % q
            pads = (scope.pads(seeds_of(scope.client)[index], len(BOUNDS)) for scope in scopes)
            self.links.append(link(field, sketch_of(field, masks), pads))
        self.upload_sketch = sketch_of(field, uploads)

    def is_linked(self, **changes):
        given = {"proofs": self.proofs, "links": self.links, **changes}
        return is_linked(self.field, self.upload_sketch, **given)


@pytest.fixture(scope="module")
def proof():
    return SCOPE.prove(COMPACT, sketch_of(COMPACT, update(0)), BOUNDS, SEEDS)


@FIELDS
@pytest.mark.parametrize("clients", [1, 3])
def test_an_honest_group_is_short_and_linked(field, clients):
    group = Group(field, [update(seed) for seed in range(clients)])
    for scope, proof in zip(group.scopes, group.proofs, strict=True):
        assert is_well_formed(proof, len(BOUNDS))
        assert holds(proof, scope=scope, seeds=seeds_of(scope.client))
    assert group.is_linked()


@FIELDS
@pytest.mark.parametrize("times", [(3, 1), (1, 3)])
def test_three_times_the_bound_has_no_proof(field, times):
    sketched = sketch_of(field, update(0, times))
    assert SCOPE.prove(field, sketched, BOUNDS, SEEDS) is None
    wider = [bound * factor for bound, factor in zip(BOUNDS, times, strict=True)]
    proof = SCOPE.prove(field, sketched, wider, SEEDS)
    assert holds(proof, wider)
    assert not holds(proof, BOUNDS)


@FIELDS
@pytest.mark.parametrize("count", [1, 2, 16_384, 32_768])
def test_multiples_of_half_have_no_proof_and_no_link(field, count):
    honest = update(0)
    halves = honest + (field.prime + 1) // 2 * (np.arange(LENGTH) < count)
    assert SCOPE.prove(field, sketch_of(field, halves), [field.prime // 8] * 2, SEEDS) is None
    assert not Group(field, [honest], [halves]).is_linked()


@FIELDS
@pytest.mark.parametrize("at", [0, 33_050, 39_999, 40_000, LENGTH - 1])
def test_one_flipped_bit_breaks_the_link_in_any_part_or_zero_coordinate(field, at):
    claimed, wrong = [update(0), update(1)], update(1)
    wrong[at] ^= 1
    assert not Group(field, claimed, [claimed[0], wrong]).is_linked()


@FIELDS
def test_a_proof_cannot_excuse_a_wrong_zero_coordinate(field):
    wrong = update(0)
    wrong[-1] = 1
    assert not Group(field, [wrong]).is_linked()


@FIELDS
def test_proving_a_shorter_update_than_the_one_sent_breaks_the_link(field):
    assert not Group(field, [update(0)], [3 * update(0)]).is_linked()


@FIELDS
def test_the_limit_is_exact(field):
    q = field.prime
    assert holds(SCOPE.prove(field, padded(2, q - 1, 1, q - 1), [1], SEEDS), [1])
    assert SCOPE.prove(field, padded(2, q - 2), [1], SEEDS) is None
    assert holds((forced([2, -1, 1, -1]),), [1])
    assert not holds((forced([2, -2]),), [1])
    assert not holds((forced([2, -1, 1]),), [1])


@pytest.mark.parametrize("bound", [0, 1, MAX_BOUND])
@pytest.mark.parametrize("sets", [1, MAX_HOLDER_SETS])
def test_the_extreme_bounds_and_committees_work(bound, sets):
    seeds, sketched = seeds_of(SCOPE.client, sets), padded(-2 * bound % STANDARD.prime, bound)
    assert holds(SCOPE.prove(STANDARD, sketched, [bound], seeds), [bound], seeds=seeds)


def test_the_largest_committee_has_few_enough_holder_sets():
    assert math.comb(MAX_MEMBERS, MAX_MEMBERS // 2) <= MAX_HOLDER_SETS


@pytest.mark.parametrize(
    ("bounds", "sets"),
    [([1], 0), ([1], MAX_HOLDER_SETS + 1), ([MAX_BOUND + 1], 3), ([-1], 3), ([1, 1], 3)],
)
def test_a_prover_refuses_what_its_pads_were_not_made_for(bounds, sets):
    with pytest.raises(ValueError, match="bound"):
        SCOPE.prove(COMPACT, padded(), bounds, seeds_of(SCOPE.client, sets))


def test_the_slack_values_always_make_an_exact_sum():
    # The first number to need one more square is the first whose remainder is the last such number.
    hardest = [1, 2, 3]
    while hardest[-1] <= limit_for(MAX_BOUND):
        hardest.append((hardest[-1] // 2 + hardest[-1] % 2) ** 2 + hardest[-1])
    for squares, room in enumerate(hardest, 1):
        slack = proofs._slack(room)
        assert sum(value**2 for value in slack) == room
        assert sum(map(bool, slack)) == squares


def test_no_proof_that_can_be_written_wraps_round():
    largest_p = 256**proofs._PADDED_BYTES + MAX_HOLDER_SETS * 256**proofs._PAD_BYTES
    assert proofs._VALUES * largest_p**2 + limit_for(MAX_BOUND) < Q
    # These squares add up to the limit plus Q.
    with pytest.raises(OverflowError):
        forced(proofs._slack(Q + limit_for(1)))


def test_adding_q_to_a_value_keeps_the_link_but_not_the_proof():
    group = Group(COMPACT, [update(0)])
    [(first, second)] = group.proofs
    moved = (raised(first, 0, 14, COMPACT.prime), second)
    assert group.is_linked(proofs=[moved])
    assert not holds(moved)


def test_a_padded_value_may_be_negative(monkeypatch):
    monkeypatch.setattr(ProofScope, "_pads", lambda *_: [0] * 140)
    sketched = padded(STANDARD.prime - MAX_BOUND)
    proof = SCOPE.prove(STANDARD, sketched, [MAX_BOUND], SEEDS)
    assert holds(proof, [MAX_BOUND])
    assert is_linked(STANDARD, sketched, [proof], [])


def test_every_value_has_its_own_wide_pad_slack_included():
    proof = SCOPE.prove(COMPACT, padded() + [0] * SKETCH_VALUES, [0, 0], SEEDS[:1])
    pads = [value for data in proof for value in proofs._padded(data)]
    assert len(set(pads)) == 2 * 140
    assert min(pads) > 2**90
    assert SCOPE.pads(SEEDS[0], 2) == pads[:128] + pads[140:268]


@pytest.mark.parametrize(
    "change",
    [{"federation": b"other"}, {"round": 4}, {"wave": 1}, {"client": "b"}, {"challenge": b"c"}],
    ids=lambda change: next(iter(change)),
)
def test_a_proof_and_its_pads_belong_to_one_scope(proof, change):
    other = replace(SCOPE, **change)
    assert not holds(proof, scope=other)
    assert not other.is_short(proof, [SCOPE.voucher(seed, proof) for seed in SEEDS], BOUNDS)
    assert not set(other.pads(SEEDS[0], 2)) & set(SCOPE.pads(SEEDS[0], 2))


def test_parts_cannot_change_places(proof):
    assert not holds(proof[::-1], BOUNDS[::-1])


def test_a_proof_needs_the_seeds_that_the_holders_have(proof):
    assert not holds(proof, seeds=[*SEEDS[:2], bytes(32)])


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("at", [0, 13, T_START - 1, T_START + 31, U_START - 1, PART_BYTES - 1])
def test_a_tampered_proof_fails(proof, part, at):
    tampered = tuple(flipped(data, at) if i == part else data for i, data in enumerate(proof))
    assert is_well_formed(tampered, 2)
    assert not holds(tampered)


def test_a_long_p_cannot_borrow_the_answer_of_a_short_one():
    short, long = [2, 1, 1, 1] + [0] * 136, [2000, 1, 1, 1] + [0] * 136
    opening = forced(long)[:T_START] + forced(short)[T_START:U_START]
    _, _, *a = proofs._add(SCOPE._blinds(seed, 0) for seed in SEEDS)
    e = SCOPE._coin(0, opening)
    u = proofs._write_elements(x + e * y for x, y in zip(a, short, strict=True))
    assert not holds((opening + u,), [1])


def test_a_prover_cannot_mend_t0_once_it_knows_the_coin():
    data = forced([2000])
    excess = SCOPE._coin(0, data) ** 2 * (2000**2 - limit_for(1))
    t0 = (int.from_bytes(data[T_START : T_START + 32]) + excess) % Q
    assert not holds((data[:T_START] + t0.to_bytes(32) + data[T_START + 32 :],), [1])


def test_a_malformed_proof_fails_every_check():
    group = Group(COMPACT, [update(0)])
    [(first, second)] = group.proofs
    vouchers = [SCOPE.voucher(seed, (first, second)) for seed in SEEDS]
    for malformed in [
        (),
        (first,),
        (first, second, second),
        (first, b""),
        (first, second[:-1]),
        (first, second + b"\0"),
        (first + second[:32], second[32:]),
        (first, raised(second, T_START, 32, Q)),
        (first, raised(second, PART_BYTES - 32, 32, Q)),
        (first, second[:-32] + Q.to_bytes(32)),
    ]:
        assert not is_well_formed(malformed, 2)
        assert not SCOPE.is_short(malformed, vouchers, BOUNDS)
        assert not group.is_linked(proofs=[malformed])


def test_a_wrong_or_malformed_voucher_fails(proof):
    *others, last = [SCOPE.voucher(seed, proof) for seed in SEEDS]
    wrong = [flipped(last, at) for at in (31, 63, 95, 127)]
    wrong += [b"", last[:-1], last[:64], last + bytes(32), raised(last, 0, 32, Q), others[0]]
    for voucher in wrong:
        assert not SCOPE.is_short(proof, [*others, voucher], BOUNDS)
    assert not SCOPE.is_short(proof, others, BOUNDS)


def test_a_proof_for_which_nobody_vouches_fails(proof):
    assert not SCOPE.is_short(proof, [], BOUNDS)


@FIELDS
def test_a_wrong_or_malformed_link_fails(field):
    group, size = Group(field, [update(0), update(1)]), field.word.itemsize
    *others, last = group.links
    unreduced = np.frombuffer(last, field.word) + field.q
    wrong = [flipped(last, at) for at in (0, SKETCH_VALUES * size, len(last) - size)]
    wrong += [b"", last[:-1], last[:-size], last + bytes(size), unreduced.tobytes(), others[0]]
    for data in wrong:
        assert not group.is_linked(links=[*others, data])
    assert not group.is_linked(links=others)
    assert not group.is_linked(proofs=group.proofs[:1])
    assert not group.is_linked(proofs=[], links=[])


def computed(case):
    """What a stored case's inputs give. Coordinate i of the update is i² mod 201, less 100."""
    field = {31: COMPACT, 61: STANDARD}[case["bits"]]
    runs, bounds = [tuple(run) for run in case["runs"]], case["bounds"]
    vector = np.arange(runs[-1][1] + ZERO_COORDINATES) ** 2 % 201 - 100
    vector[-ZERO_COORDINATES:] = 0
    sketched = sketch_of(field, vector, runs, STORED_SCOPE.challenge)
    proof = STORED_SCOPE.prove(field, sketched, bounds, STORED_SEEDS)
    outputs = {"sketch": np.array(sketched, field.word).tobytes()}
    if proof is not None:
        outputs |= {
            "proof": b"".join(proof),
            "vouchers": b"".join(STORED_SCOPE.voucher(seed, proof) for seed in STORED_SEEDS),
            "link": link(field, sketched, [STORED_SCOPE.pads(STORED_SEEDS[0], len(bounds))]),
        }
    return {name: blake3(data).hexdigest() for name, data in outputs.items()}


STORED_SCOPE = ProofScope(
    bytes.fromhex(VECTORS["federation"]),
    VECTORS["round"],
    VECTORS["wave"],
    VECTORS["client"],
    bytes.fromhex(VECTORS["challenge"]),
)
STORED_SEEDS = [bytes.fromhex(seed) for seed in VECTORS["seeds"]]


@pytest.mark.parametrize("case", VECTORS["made"], ids=lambda case: case["name"])
def test_stored_inputs_give_the_stored_bytes(case):
    assert computed(case) == case["blake3"]


@pytest.mark.parametrize("case", VECTORS["checked"], ids=lambda case: case["name"])
def test_a_stored_proof_and_its_edits_get_the_stored_verdicts(case):
    data = b64decode(VECTORS["proof"])
    if "edit" in case:
        first, end, written = case["edit"]
        data = data[:first] + bytes.fromhex(written) + data[end:]
    vouchers = [bytes.fromhex(voucher) for voucher in case.get("vouchers", VECTORS["vouchers"])]
    assert is_well_formed((data,), 1) == case["well formed"]
    assert STORED_SCOPE.is_short((data,), vouchers, [case["bound"]]) == case["short"]
