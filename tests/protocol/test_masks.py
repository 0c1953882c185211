import itertools
import os

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from dppfl.protocol.secure_sum import shares
from dppfl.protocol.secure_sum.masks import BadEscrowError, Committee, MaskScope
from dppfl.schemas.wire.reasons import DropReason

SIZES = [(members, threshold) for members in range(2, 10) for threshold in range(2, members + 1)]


def committee_of(members, threshold):
    return Committee(tuple(f"m{index}" for index in range(members)), threshold)


def public(key):
    return key.public_key().public_bytes_raw()


@pytest.mark.parametrize(("members", "threshold"), SIZES)
def test_the_threshold_holds_every_seed_and_fewer_lack_one(members, threshold):
    committee = committee_of(members, threshold)
    held = {name: set(committee.held_by(name)) for name in committee.members}
    for size, holds_all in ((threshold, True), (threshold - 1, False)):
        for coalition in itertools.combinations(committee.members, size):
            known = set().union(*(held[name] for name in coalition))
            assert (len(known) == len(committee.holder_sets)) == holds_all


def test_each_default_member_publishes_one_sum_and_vouches_for_one():
    firsts, seconds = zip(*committee_of(3, 2).holder_sets, strict=True)
    assert len(set(firsts)) == len(set(seconds)) == 3


def test_an_envelope_opens_only_where_it_was_meant_to():
    committee, key = committee_of(3, 2), X25519PrivateKey.generate()
    scope, seeds = MaskScope(bytes(32), 1, "a"), [os.urandom(32) for _ in range(3)]
    hashes = [scope.seed_hash(index, seed) for index, seed in enumerate(seeds)]
    envelope = scope.envelopes(committee, seeds, {"m0": public(key)})["m0"]

    opened = scope.open_envelope(committee, "m0", key, envelope, hashes)
    assert opened == {index: seeds[index] for index in committee.held_by("m0")}
    for other, member in [
        (MaskScope(b"x" * 32, 1, "a"), "m0"),
        (MaskScope(bytes(32), 2, "a"), "m0"),
        (MaskScope(bytes(32), 1, "b"), "m0"),
        (scope, "m1"),
    ]:
        with pytest.raises(BadEscrowError, match=DropReason.BAD_ENVELOPE):
            other.open_envelope(committee, member, key, envelope, hashes)
    with pytest.raises(BadEscrowError, match=DropReason.BAD_COMMITMENT):
        scope.open_envelope(committee, "m0", key, envelope, hashes[::-1])


@pytest.mark.parametrize(("one_stream", "streams"), [(False, 2), (True, 1)])
def test_mates_agree_on_shares_that_differ_by_direction_and_wave(one_stream, streams):
    a, b = X25519PrivateKey.generate(), X25519PrivateKey.generate()
    seen = set()
    for number in range(3):
        wave = shares.Wave(bytes(32), 1, number, bytes(32), one_stream)
        a_received, a_gave = wave.share_seeds("a", {"b": shares.shared_secret(a, public(b))})
        assert wave.share_seeds("b", {"a": shares.shared_secret(b, public(a))}) == (
            a_gave,
            a_received,
        )
        seen.update(a_received, a_gave)
    assert len(seen) == 3 * streams


def test_round_keys_that_would_break_a_mate_are_recognised():
    key = X25519PrivateKey.generate()
    assert shares.is_usable_round_key(public(key))
    for point in (*shares._SMALL_ORDER, 2**255 - 19, 2**255 + 1):
        raw = point.to_bytes(32, "little")
        assert not shares.is_usable_round_key(raw)
        with pytest.raises(ValueError):
            key.exchange(X25519PublicKey.from_public_bytes(raw))
