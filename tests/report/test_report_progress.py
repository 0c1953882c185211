"""What a run says as it goes, and what it returns of each round."""

import math
import re

import numpy as np
import pytest
from audit_support import AS_RELEASED, PATIENT, Drift, Run, cli_json, mask_wrongly
from report_support import Uneven, page_of

import dppfl


@pytest.fixture
def told(tmp_path, capsys):
    """Runs a task, and gives its result and its progress, with each round's apart."""

    def told(task, **settings):
        result = dppfl.run(task, out=tmp_path / "run", deadlines=PATIENT, **settings)
        return result, re.split(r"^Round \d+ ", capsys.readouterr().err, flags=re.MULTILINE)

    return told


@pytest.mark.parametrize(
    ("settings", "price", "proofs"),
    [
        ({"clients": 4}, "every round needs all 4 clients", "Proofs are on"),
        ({"clients": 5}, "may then need a particular 3", "Proofs are on"),
        ({"clients": 9}, "a few others sit the round out", "Proofs are off until"),
        ({"clients": 4, **AS_RELEASED}, "can reveal a client's update", "Proofs are off for good"),
    ],
)
def test_the_first_lines_give_the_price_and_a_quiet_round_takes_one(told, settings, price, proofs):
    _, (first, round) = told(Drift(), rounds=1, **settings)
    assert price in first and proofs in first
    assert len(round.splitlines()) == 1


def test_those_who_sit_out_are_told_with_the_client_that_they_lack(told):
    result, (_, round) = told(Uneven({(1, 2): math.nan}), clients=9, rounds=1)
    lacked = result.rounds[0].sat_out_for
    assert list(lacked.values()) == [[2], [2]]
    names = ", ".join(f"client-{index}" for index in sorted(lacked))
    assert round.splitlines()[1:] == [
        "    dropped, not finite: client-2",
        f"    {names} sat out, since their cohort lacked client-2",
    ]


def test_a_skipped_round_says_why_the_rest_were_not_counted_either(told):
    _, (_, skipped, _) = told(Uneven({(1, 2): math.nan}), clients=4, rounds=1)
    *_, wait, rest = skipped.splitlines()
    assert wait.endswith("sat out, since its cohort lacked client-2")
    assert rest == "    the others cannot be counted alone (crowd = 2, min_clients = 3)"


def test_many_waiting_cohorts_take_a_few_lines(told):
    failing = {(round, 3 * round): math.nan for round in range(1, 7)}
    failing |= {(7, 3 * round): math.nan for round in range(1, 7)}
    result, (*_, last) = told(Uneven(failing), clients=36, rounds=7)
    lines = [line for line in last.splitlines() if "sat out" in line]
    assert len(lines) == 4 and re.search(r"\d+ more clients of \d cohorts sat out", lines[-1])
    assert len(set(map(tuple, result.rounds[-1].sat_out_for.values()))) > 4


def test_long_updates_outliers_and_shortening_are_named(told, tmp_path):
    task = Uneven({(1, 1): 64, (2, 2): 4096})
    result, (_, first, second) = told(task, clients=9, rounds=2, clip_ratio=2)
    assert "unusually long update: client-1 (64 medians)" in first
    assert "shortened to 2 × the median: client-1" in first
    assert "dropped, update far too long: client-2 (4,096 medians)" in second
    assert (result.rounds[0].long, result.rounds[0].shortened) == ({1: pytest.approx(64)}, [1])
    page = page_of(Run.at(tmp_path / "run"))
    assert "client-1 Up to 64 medians long in round 1. Shortened in round 1." in page
    assert "shortened client's update can be read" in page
    assert cli_json("status", tmp_path / "run")[1]["long"] == {"client-2": pytest.approx(4096)}


def test_a_failed_seal_turns_proofs_on_and_they_name_the_cheat(told, monkeypatch):
    mask_wrongly(monkeypatch, "client-4", [1, 2])
    result, (_, failed, proved) = told(Drift(), clients=9, rounds=1)
    assert failed.startswith("abandoned: its seal failed") and "operator" not in failed
    assert "the masks did not cancel" in failed and "proofs are on from now" in failed
    assert re.search("named as a cheat, .*: client-4\n", proved)
    assert re.search("sat out, since .* client-4\n", proved) and "orphaned" not in proved
    assert [(r.failure, r.proved) for r in result.rounds] == [
        ("nonzero_check", False),
        (None, True),
    ]


def test_the_wide_field_is_told_when_a_round_needs_it(told, tmp_path):
    class Wide(Drift):
        def initial_weights(self):
            return {"large": np.zeros(4, np.float32), "small": np.zeros(4, np.float32)}

        def train(self, weights, context):
            weights["large"] += np.float32(1e6 if context.round in (2, 3) else 1)
            weights["small"] += np.float32(1e-3)
            return weights

        def evaluate(self, weights):
            return 0.0

    result, (_, *rounds) = told(Wide(), clients=3, rounds=4)
    assert [each.bytes_a_parameter for each in result.rounds] == [4, 8, 8, 4]
    widths = [re.findall(r"uploads take (\d) bytes", each) for each in rounds]
    assert widths == [[], ["8"], [], ["4"]]
    page = page_of(Run.at(tmp_path / "run"))
    assert "Audit: pass" in page and "8 bytes a parameter in rounds 2–3" in page
