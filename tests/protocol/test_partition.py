"""Cohorts that only split, against the linear algebra that they are meant to defeat."""

import dataclasses
import itertools
import random

import numpy as np
import pytest

from dppfl.protocol.cohorts import ExposureError, Partition, flattened


def partition(*cohorts, crowd=3, **more):
    return Partition(tuple(map(tuple, cohorts)), crowd, **{"may_split": True} | more)


def counted(cohorts, units):
    return "".join(flattened(flattened(cohorts.pieces(map(tuple, units)))))


def spelt(cohorts):
    return ["".join(cohort) for cohort in cohorts.cohorts]


@pytest.mark.parametrize(
    ("units", "due"),
    [
        ("abcdefgh", "abcdefgh"),
        ("abcdefg", "abcde"),
        ("abcde", "abcde"),
        ("ab", ""),
        (["abc", "de", "fgh"], "abcdefgh"),
        (["abc", "de"], "abcde"),
        (["abc", "def"], "abc"),
        (["ab", "cde", "fg"], "abcde"),
        (["ab", "cd", "efg"], "abefg"),
    ],
)
def test_a_part_leaves_a_crowd_on_both_sides(units, due):
    assert counted(partition("abcdefgh"), units) == due


def test_a_cohort_too_small_to_split_needs_everyone():
    assert counted(partition("abcde", "fgh"), "abcdfgh") == "fgh"


def test_the_gates_cohorts_never_split():
    assert counted(partition("abcdefgh", "ijkl", may_split=False), "abcdeijkl") == "ijkl"


def test_the_exposed_hide_nobody():
    assert counted(partition("abcdef", exposed=frozenset("f")), "abc") == ""
    assert counted(partition("abc", exposed=frozenset("c")), "abc") == ""


def test_a_newcomer_that_has_not_started_splits_nothing():
    cohorts = partition("abcx", exposed=frozenset("x"), not_started=frozenset("x"))
    assert counted(cohorts, "abc") == "abc"
    assert spelt(cohorts.split_by("abc")) == ["abcx"]


def test_newcomers_come_as_a_crowd_or_are_exposed():
    cohorts = partition("abcd", "efg")
    assert spelt(cohorts.with_newcomers(tuple("xyz"), alone=False)) == ["abcd", "efg", "xyz"]
    with pytest.raises(ExposureError, match="x, y would join"):
        cohorts.with_newcomers(tuple("xy"), alone=False)
    joined = cohorts.with_newcomers(tuple("xy"), alone=True)
    assert (spelt(joined), joined.exposed) == (["abcd", "efgxy"], set("xy"))


@pytest.mark.parametrize(
    ("leavers", "due", "exposed"),
    [
        ("abc", ["def", "ghij"], ""),
        ("ghij", ["abcdef"], ""),
        ("a", ["bcdef", "ghij"], "a"),
        ("abcd", ["ghijef"], "ef"),
        ("gh", ["abcdefij"], "ghij"),
    ],
)
def test_leavers_and_stayers_are_crowds_or_are_exposed(leavers, due, exposed):
    cohorts, sealed = partition("abcdef", "ghij"), "abcdefghij"
    left = cohorts.without(leavers, sealed, alone=True)
    assert (spelt(left), left.exposed) == (due, set(exposed))
    if exposed:
        with pytest.raises(ExposureError):
            cohorts.without(leavers, sealed, alone=False)
    else:
        assert cohorts.without(leavers, sealed, alone=False) == left


def test_those_never_sealed_leave_freely_and_the_rest_wait_for_newcomers():
    left = partition("abc", "xyz").without("yz", sealed="abc", alone=False)
    assert (counted(left, "abcx"), left.exposed) == ("abc", set())
    assert counted(left.with_newcomers(tuple("vw"), alone=False), "abcvwx") == "abcvwx"


def smallest_isolated(seals, names):
    """The fewest clients on which some combination of the seals is not zero."""
    rows = np.array([[name in seal for name in names] for seal in seals], float)
    rank = np.linalg.matrix_rank(rows)
    for size in range(1, len(names) + 1):
        for few in itertools.combinations(range(len(names)), size):
            others = np.delete(rows, few, axis=1)
            if not others.size or np.linalg.matrix_rank(others) < rank:
                return size
    raise AssertionError("nothing was sealed")


@pytest.mark.parametrize("crowd", [1, 2, 3])
@pytest.mark.parametrize("seed", range(12))
def test_no_combination_of_seals_isolates_fewer_than_a_crowd(crowd, seed):
    dice, names = random.Random(seed), [f"c{n}" for n in range(11)]
    cohorts, ever, seals = partition(names, crowd=crowd), list(names), [set(names)]
    for step in range(40):
        alone, action = dice.random() < 0.15, dice.random()
        try:
            if action < 0.06:
                new = tuple(f"n{step}.{n}" for n in range(dice.randint(1, 3)))
                cohorts = cohorts.with_newcomers(new, alone=alone)
                ever += new
            elif action < 0.15 and len(active := flattened(cohorts.cohorts)) > 6:
                leavers = dice.sample(active, dice.randint(1, 3))
                cohorts = cohorts.without(leavers, set().union(*seals), alone=alone)
        except ExposureError:
            continue
        present = [(name,) for name in flattened(cohorts.cohorts) if dice.random() > 0.15]
        seals.append(set(flattened(flattened(cohorts.pieces(present)))))
        cohorts = cohorts.split_by(seals[-1])
    hidden = [name for name in ever if name not in cohorts.exposed]
    fewest = smallest_isolated(seals, hidden)
    assert fewest == 1 if crowd == 1 else fewest >= crowd


def test_a_cohort_that_awaits_a_newcomer_is_not_sealed_without_it():
    joined = partition("ab", "de").with_newcomers(("n",), alone=False)
    assert counted(dataclasses.replace(joined, not_started=frozenset("n")), "abde") == ""
    assert counted(joined, "abden") == "abden"
