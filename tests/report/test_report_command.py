"""`dppfl report`: its files, its tables and what its page says."""

import csv
import io
import json
import re

import pytest
from audit_support import cli, cli_json, contents
from hypothesis import given
from hypothesis import strategies as st
from report_support import Poisoned, Troubled, page_of, patient_run, stopped_run

from dppfl.report import charts as report_charts
from dppfl.report.script_data import KINDS, REASONS
from dppfl.schemas.limits import NAME_PATTERN
from dppfl.schemas.wire import decisions
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.reasons import DropReason
from dppfl.schemas.wire.topics import Topic


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return patient_run(tmp_path_factory.mktemp("report") / "run", Troubled())


@pytest.fixture
def run(original, tmp_path):
    return original.copy(tmp_path / "run")


def test_it_adds_three_files_that_the_audit_does_not_mind(run):
    before = contents(run.root)
    for _ in range(2):
        assert "Audit: pass" in page_of(run)

    after = contents(run.root)
    assert {path.name for path in after.keys() - before.keys()} == {
        "report.html",
        "report.csv",
        "report.json",
    }
    assert before.items() <= after.items()
    assert cli("audit", run.root).exit_code == 0


def test_the_json_table_agrees_with_what_the_run_returned(run):
    before = contents(run.root)
    exit_code, table = cli_json("report", run.root)

    assert (exit_code, table["audit"], table["ending"]) == (0, "pass", "finished")
    assert (table["version"], table["federation"]) == (1, run.result.federation)
    assert [row["outcome"] for row in table["rounds"]][1:3] == ["committed", "skipped"]
    for row, result in zip(table["rounds"], run.result.rounds, strict=True):
        assert row["counted"] == [f"client-{index}" for index in result.clients]
        assert row["dropped"] == {f"client-{index}": why for index, why in result.dropped.items()}
        assert row["validation_score"] == result.validation_accuracy
        assert len(row["enrolled"]) == 5
    assert table["rounds"][0]["epsilon"] == {"lowest": 0.5, "median": 0.75, "highest": 1.0}
    assert contents(run.root) == before


def test_the_csv_table_has_one_row_a_round_whose_parts_add_up(run):
    rows = list(csv.DictReader(io.StringIO(cli("report", run.root, "--csv").stdout)))

    assert [row["counted"] for row in rows] == ["5", "3", "0", "5"]
    assert re.fullmatch(
        r"client-1 \(not_finite\) \| client-. \(cohort_incomplete\)", rows[1]["dropped_clients"]
    )
    assert (rows[1]["sat_out"], rows[1]["splits"], rows[1]["field_bits"]) == ("1", "1", "31")
    assert [row["proof_check"] for row in rows] == ["recomputed", "recomputed", "", "recomputed"]
    assert int(rows[0]["bytes_proof"]) > 0 and rows[0]["seconds_proof"]
    assert (rows[2]["skip_reason"], rows[2]["validation_score"]) == ("too_few_clients", "")
    for row in rows:
        for total in ("seconds", "bytes"):
            parts = [float(cell or 0) for name, cell in row.items() if name.startswith(f"{total}_")]
            assert sum(parts) == pytest.approx(float(row[total]))
    uploads = sum(len(raw) for raw in run.read(Topic.UPLOAD))
    assert sum(int(row["bytes_upload"]) for row in rows) > uploads  # Their vectors count too.


@pytest.mark.parametrize("start", "=+-@\t\r\n '\"")
def test_no_name_can_begin_a_formula_in_the_csv(start):
    assert not re.match(NAME_PATTERN, f"{start}1")


def test_a_run_in_mid_round_gets_a_page_of_its_closed_rounds(run):
    made = run.decisions()
    second_seal = [i for i, each in enumerate(made) if type(each.payload) is decisions.Seal][1]
    run.rewrite_ledger(made[: second_seal + 1])

    page = page_of(run)
    assert "Audit: incomplete" in page and "round 2 is sealed" in page
    assert len(json.loads((run.root / "report.json").read_text())["rounds"]) == 1


@pytest.mark.parametrize("entries", [0, 1, 2])
def test_a_run_that_has_only_begun_gets_a_page(run, entries):
    run.rewrite_ledger(run.decisions()[:entries])

    assert "Audit: incomplete" in page_of(run)
    assert len((run.root / "report.csv").read_text().splitlines()) == 1


def test_a_run_that_committed_nothing_says_why(tmp_path):
    page = page_of(stopped_run(tmp_path / "run"))
    for words in (
        "No round has committed",
        "itself failed: every client failed",
        "task error",
        "0 of 3",
    ):
        assert words in page


def test_a_failed_audit_is_on_the_page_and_in_the_exit_status(run):
    made = run.decisions()
    run.rewrite_ledger([*made[:-1], run.resigned(made[-1], reputations={"client-0": "1"})])

    page = page_of(run, exit_code=1)
    assert "Audit: fail" in page and "Do not rely on this run" in page


def test_the_log_of_another_federation_fails(run):
    assert "Audit: pass" in page_of(run, "--federation", run.result.federation)
    assert "Audit: fail" in page_of(run, "--federation", "0" * 64, exit_code=1)


def test_an_abandoned_round_and_a_revoked_client_are_shown(run):
    *made, seal, _ = run.decisions()
    orders = (decisions.Revoke(1, "client-0", alone=True), decisions.Abandon(2, seal.digest))
    signed = [run.signers[OPERATOR].sign(order, round=0, sent_ms=1) for order in orders]
    run.rewrite_ledger([*made, seal, *signed])

    page = page_of(run)
    assert "abandoned the seal of round 4" in page and "client-0 (revoked)" in page
    assert "An order exposed client-0" in page and "singles out nobody but client-0" in page


def test_cohort_verdicts(tmp_path):
    run = patient_run(tmp_path / "run", Poisoned(), clients=8, rounds=2, cohort_size=4)

    for row in cli_json("report", run.root)[1]["rounds"]:
        good, bad = row["cohorts"]
        assert (good["verdict"], bad["verdict"], bad["cohort"]) == ("accepted", "rejected", 2)
        assert bad["score_alone"] < row["holdout_score"] < good["score_alone"]
    assert "Cohort 2 0 2 0 client-4," in page_of(run)
    assert "Only whole cohorts are counted" in page_of(run) and "splits" not in page_of(run)


def test_out_names_one_file_or_a_folder(run, tmp_path):
    assert cli("report", run.root, "--out", tmp_path / "a" / "Rounds.CSV").exit_code == 0
    assert cli("report", run.root, "--out", tmp_path / "b").exit_code == 0

    assert [path.name for path in (tmp_path / "a").iterdir()] == ["Rounds.CSV"]
    assert (tmp_path / "a/Rounds.CSV").read_bytes() == (tmp_path / "b/report.csv").read_bytes()


def test_an_archive_gets_a_folder_beside_it(run, tmp_path):
    assert cli("export", run.root, "--out", tmp_path / "run.tar").exit_code == 0
    assert cli("report", tmp_path / "run.tar").exit_code == 0
    assert "Audit: pass" in (tmp_path / "run-tar-report/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{run} --out {tmp}/patients.csv", "is not a report"),
        ("{run} --out {run}/model.safetensors", "does not end in .html"),
        ("{run} --out {run}/genesis", "is no folder"),
        ("{run} --csv --json", "not both"),
        ("{tmp}/nowhere", "does not exist"),
        ("{tmp}", "not a run's folder"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(run, tmp_path, arguments, cause):
    (tmp_path / "patients.csv").write_text("round,age\n1,50\n")
    before = contents(tmp_path)
    result = cli("report", *(each.format(run=run.root, tmp=tmp_path) for each in arguments.split()))

    assert result.exit_code == 2 and cause in result.stderr
    assert contents(tmp_path) == before


def test_every_reason_is_explained():
    assert REASONS.keys() == set(DropReason)
    assert {kind for kind, _ in REASONS.values()} <= KINDS.keys()


@given(st.lists(st.none() | st.floats(-1e300, 1e300), min_size=1, max_size=8))
def test_any_scores_stay_inside_the_plot(scores):
    chart = report_charts.lines({"score": scores}, "{:g}".format)
    if chart is None:
        assert set(scores) == {None}
        return
    assert all(0 <= float(place) <= 100 for place in re.findall(r"[^ML ]+", chart.marks[0].path))
    labels = [label for _, label in chart.values]
    assert 2 <= len(set(labels)) == len(labels) <= 8


def test_a_long_line_is_thinned_and_keeps_a_dip_of_one_round():
    scores = [1.0] * 50_000
    scores[31_337] = 0.0
    path = report_charts.lines({"score": scores}, str).marks[0].path
    assert path.count("L") < 1100 and "62.67 100.00" in path
