"""The simulator's fixed seeds, and what makes its verdict worth having."""

import os
import subprocess
import sys

import pytest
from soak_support import CI_SEEDS, Drill

from dppfl.schemas.settings.scenario import parse_scenario
from dppfl.soak.batch import simulate_many
from dppfl.soak.invariants.crowd_checks import singled_out
from dppfl.soak.invariants.elimination import learnable
from dppfl.soak.report import Report
from dppfl.soak.simulator.simulation import simulate
from dppfl.soak.worlds import draw_scenario


@pytest.fixture(scope="module")
def found():
    total = Report()
    for report in simulate_many(None, CI_SEEDS, jobs=1):
        total.add(report)
    return total


def test_the_fixed_seeds_hold(found):
    assert found.seeds == len(CI_SEEDS)
    assert [(f.seed, f.invariant, f.detail) for f in found.failures] == []


def test_the_fixed_seeds_meet_every_kind_of_fault_and_outcome(found):
    assert found.faults.keys() >= {
        "lost_message", "lost_heartbeat", "duplicate", "crash", "pause", "partition", "dropout",
        "clock_jump", "ledger_outage", "unknown_outcome", "task_failure", "event_forged",
        "event_replayed", "event_bit_flipped", "lie_second_decision",
        "fork_second_seal", "order_enrol", "order_revoke", "order_amend", "order_abandon",
        "order_retime", "order_stop", "order_safeguard", "order_refused", "huge_update",
        "zero_update", "unchanged_part", "cheat_wrong_mask", "lie_false_link", "lie_wrong_nonce",
    }  # fmt: skip
    outcomes = (
        "committed",
        "skipped",
        "abandoned",
        "regroupings",
        "recoveries",
        "proved",
        "narrow",
    )
    assert all(found.totals[outcome] for outcome in outcomes)
    assert found.refused.keys() >= {"forged", "duplicate", "stale", "malformed", "wrong_role"}
    assert found.drops.keys() >= {"wrong_mask", "bad_proof", "outlier", "lone_change"}
    assert found.checks["commits_despite_cheats"] > 5
    assert found.checks["coalitions_at_threshold"] > 50


def test_chunks_that_are_corrupt_or_withheld_cost_only_their_senders():
    settings = {"clients": 8, "rounds": 10, "crowd": 1, "proofs": "never"}  # Most get to upload.
    scenario = parse_scenario(settings | {"faults": {"lying": 0.2}})
    untold = {"lie_corrupt_vector", "lie_withheld_vector"}
    for report in simulate_many(scenario, range(100), jobs=1):
        assert not report.failures
        if not (untold := untold - report.faults.keys()):
            return
    pytest.fail(f"no seed told {untold}")


def test_the_fixed_seeds_cover_every_mode():
    rules = [draw_scenario(seed).rules for seed in CI_SEEDS]
    assert {each.field for each in rules} == {"auto", "standard", "compact"}
    assert {each.crowd for each in rules} == {None, 1, 2, 3, 4}
    assert {each.proofs for each in rules} == {None, "auto", "always", "never"}
    assert {each.announces_lengths for each in rules} == {True, False}
    assert any(each.clip_ratio for each in rules)
    assert {each.weighting for each in rules} == {"equal", "samples"}
    assert {each.server.optimizer for each in rules} == {"average", "momentum", "adam"}
    assert sum(bool(each.cohort_size) for each in rules) >= 10


def test_a_seed_gives_the_same_timeline_in_another_process():
    def timeline(hash_seed):
        command = [sys.executable, "-m", "dppfl", "soak", "--seeds", "8", "--timeline", "--json"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=True)
        return done.stderr, done.stdout

    first = timeline("1")
    assert "records Commit in round" in first[0]
    assert first == timeline("2")


def test_without_a_crowd_those_that_stay_online_are_counted_despite_heavy_dropout():
    settings = {"clients": 20, "dropout": 0.3, "rounds": 60, "crowd": 1, "proofs": "never"}
    report = simulate(parse_scenario(settings), 1).as_json()  # Seeds give 91% to 98%.
    assert report["passed"] and report["regroupings"] > 30
    assert report["share_counted"] < 0.8
    assert report["share_of_online_counted"] >= 0.95


def test_agents_hold_nothing_more_after_many_rounds():
    # The last check compares each agent with one that has just started, to within 30 objects.
    drill = Drill(clients=3, rounds=100, timing={"train": 0.1})
    assert len(drill.records()) > 100


def test_elimination_finds_exactly_what_can_be_solved_for():
    mask_a, mask_b, share = b"a", b"b", b"share"
    uploads = [{"a": 1, mask_a: 1, share: 1}, {"b": 1, mask_b: 1, share: -1}]
    assert learnable(uploads, set(), 101) == []
    assert learnable([*uploads, {mask_a: 1, mask_b: 1}], set(), 101) == [{"a": 1, "b": 1}]
    assert learnable(uploads, {mask_a, mask_b}, 101) == [{"a": 1, "b": 1}]
    assert len(learnable(uploads, {mask_a, mask_b, share}, 101)) == 2


def test_the_rank_finds_whom_sums_single_out():
    everyone = dict.fromkeys("abcdef", 1)
    assert singled_out([everyone, dict.fromkeys("abc", 1)], 3) == ()
    assert singled_out([everyone, dict.fromkeys("abcd", 1)], 3) == ("e", "f")
    assert singled_out([everyone, dict.fromkeys("abcd", 1)], 2) == ()
    assert singled_out([everyone, everyone | {"c": 2}], 2) == ("c",)
    # No two of these differ by fewer than three clients, and yet all three give 2c + 2d.
    overlapping = [dict.fromkeys(names, 1) for names in ("abcd", "cdef", "abef")]
    assert len(singled_out(overlapping, 3)) == 2
