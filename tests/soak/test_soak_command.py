"""`dppfl soak`, as its users call it."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from dppfl.agents.member import Member
from dppfl.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = "clients = 5\nrounds = 3\n"


@pytest.fixture
def soak(tmp_path):
    def run(text, *options):
        (path := tmp_path / "scenario.toml").write_text(text)
        return CliRunner().invoke(main, ["soak", str(path), *options])

    return run


@pytest.fixture
def report(soak):
    return lambda text, *options: json.loads(soak(text, "--json", *options).stdout)


def step(**keys):
    return "[[script]]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in keys.items())


def test_a_calm_scenario_counts_everyone_and_times_its_training(report):
    found = report(SMALL + "[timing]\ntrain = 7\ntrain_p99 = 7", "--seeds", "2", "--jobs", "2")
    assert (found["passed"], found["seeds"], found["rounds_committed"]) == (True, 2, 6)
    assert (found["share_counted"], found["regroupings"], found["faults"]) == (1, 0, {})
    assert 7 < found["phase_seconds"]["train"]["p50"] <= found["phase_seconds"]["train"]["p99"] < 8


def test_the_example_shows_its_recovery_and_its_outage(soak, report):
    example = (EXAMPLES / "soak_outage.toml").read_text()
    found = report(example)
    assert found["rounds_committed"] == 4 and found["recoveries"] > 0
    assert found["phase_seconds"]["upload"]["p99"] > 45
    table = soak(example).stdout
    assert "Rounds committed" in table and table.endswith("PASS: 1 of 1 seeds held\n")


def test_the_example_with_a_cheat_fails_one_seal_and_then_names_it(report):
    found = report((EXAMPLES / "soak_cheat.toml").read_text())
    assert found["passed"] and (found["failed_seals"], found["rounds_with_proofs"]) == (1, 9)
    assert found["rounds_committed"] == 9 and found["drop_reasons"]["wrong_mask"] == 3


def test_a_longer_silence_rides_out_a_pause_that_a_shorter_one_does_not(report):
    text = SMALL + step(Fault="Pause", agent="client-1", round=2, phase="train", seconds=25)
    assert report(text)["drop_reasons"] == {"absent": 2, "cohort_incomplete": 2}
    assert report(text, "--set", "deadlines.silence=40")["drop_reasons"] == {}


def test_a_seal_without_enough_members_is_reported_as_a_stall(report):
    deaths = (step(fault="crash", agent=f"member-{n}", round=2, phase="recover") for n in (0, 1))
    found = report(SMALL + "".join(deaths) + step(fault="ledger_outage", round=3))
    assert found["stalls"] == ["seed 0: round 2 waits in its recover phase"]
    assert found["faults"] == {"crash": 2, "scripted_but_never_reached": 1}
    assert found["passed"] and found["rounds_committed"] == 1


def test_deadlines_that_can_never_be_met_fail_and_say_why(soak):
    result = soak(SMALL + "[deadlines]\ntrain = 2\n[timing]\ntrain = 20")
    assert result.exit_code == 1
    assert "breaks 'progress'" in result.stdout and "client-0 is too slow" in result.stdout


def test_a_runs_own_settings_serve_as_a_scenario(report):
    assert report(SMALL + 'task = "mine.py:Task"\nfield = "compact"\nrange = 0.01')["passed"]


def test_a_failure_comes_with_its_timeline_and_the_command_that_repeats_it(monkeypatch):
    monkeypatch.setattr(Member, "_may_answer", lambda _: False)
    result = CliRunner().invoke(main, ["soak", "--first-seed", "3", "--seeds", "1"])
    assert result.exit_code == 1
    assert "records Seal in round" in result.stdout
    assert "Again: dppfl soak --first-seed 3 --seeds 1 --timeline" in result.stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the scenario is empty"),
        ("clients = 2", "`clients`"),
        ("threshold = 4", "threshold (4) exceeds members (3)"),
        ("min_clients = 30", "min_clients (30) exceeds clients (20)"),
        ("[faults]\nlos = 0.1", "unknown setting `faults.los`"),
        ("[faults]\nloss = 30", "`faults.loss`"),
        ("[timing]\ndelay = 2\ndelay_p99 = 1", "delay_p99 must be"),
        ("clients = 1000\nrounds = 1000", "at most 200,000"),
        ("[deadlines]\nsilence = 0.00001", "heartbeats"),
        ("[script]\nround = 1", "[[script]] heading"),
        (step(fault="explode", agent="client-0", round=1), "choose one of crash"),
        (step(fault="crash", round=1), "needs an `agent`"),
        (step(fault="crash", agent="client-20", round=1), "client-0 to client-19"),
        (step(fault="crash", agent="client-0", round=21), "past `rounds`"),
        ('[faults.cheats]\nmember-0 = "wrong_mask"', "there is no client 'member-0'"),
        ('[faults.cheats]\nclient-0 = "bribery"', "wrong_mask"),
        ("clients = 3\ncrowd = 4", "crowd (4) exceeds clients (3)"),
        ("clients = ", "not TOML"),
    ],
)
def test_a_bad_scenario_is_refused_with_its_cause(soak, text, message):
    result = soak(text)
    assert result.exit_code == 2
    assert message in result.stderr
