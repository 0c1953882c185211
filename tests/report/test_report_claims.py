"""The report and the audit's output claim nothing about what was not checked."""

import csv
import io
import json
import re
import tarfile
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from audit_support import AS_RELEASED, Drift, Held, Run, cli, cli_json, mask_wrongly
from report_support import Named, page_of, patient_run

from dppfl.bus.disk import frame
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.model_file import load_weights


class Spending(Drift):
    def privacy_spent(self, context):
        return float(context.round), 1e-5


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return patient_run(tmp_path_factory.mktemp("claims") / "run", Spending(), clients=3, rounds=5)


@pytest.fixture
def run(original, tmp_path):
    return original.copy(tmp_path / "run")


def table_of(run):
    return json.loads((run.root / "report.json").read_text("utf-8"))


def csv_of(run):
    return list(csv.DictReader(io.StringIO((run.root / "report.csv").read_text("utf-8"))))


def spoil(path, at=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def upload_of(run, round):
    return run.vectors.path(run.events(events.Upload, round)[0].payload.vector)


def change_an_upload(run, round):
    spoil(upload_of(run, round))


def replace_an_event(run, round):
    old = run.events(events.MaskSum, round)[0]
    new = run.resigned(old, sent_ms=5).raw
    run.write(Topic.RECOVER, [new if raw == old.raw else raw for raw in run.read(Topic.RECOVER)])


def damage_a_topic(run, round, kind=events.Upload):
    path = run.path(kind.topic)
    spoil(path, path.read_bytes().index(run.events(kind, round)[-1].signature))


def damage_the_ledger(run, round):
    damage_a_topic(run, round, events.Entry)


def damage_a_spare_vector(run, round):
    (upload_of(run, round).parent / f"client-0.{'0' * 32}").write_bytes(b"spare")


def break_the_contract(run, round):
    *made, commit = run.decisions()[: run.height_of(decisions.Commit, round) + 1]
    run.rewrite_ledger([*made, run.resigned(commit, reputations={"client-0": "1"})])


FAULTS = [
    *(change_an_upload, replace_an_event, damage_a_topic, damage_the_ledger),
    *(damage_a_spare_vector, break_the_contract),
]


@pytest.mark.parametrize("round", [3, 5])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_audit_tells_only_of_the_rounds_before_the_failure(run, fault, round):
    fault(run, round)
    last, page = round - 1, page_of(run, exit_code=1)

    score = run.result.rounds[last - 1].validation_accuracy
    for words in (
        f"This page covers rounds 1–{last} only",
        f"{last} models recomputed",
        f"Rounds checked {last}",
        f"Validation score {score:.4g} round {last}, the last one checked",
        f"Highest ε spent {last} rounds 1–{last}",
        f"In the {last} committed rounds checked, no holder stood in",
        f"Whatever follows round {last}",
    ):
        assert words in page
    assert not re.search("run ended|not ended|still going|Missing from|final model[^']", page)
    table = table_of(run)
    assert (len(table["rounds"]), table["ending"], table["model_round"]) == (last, None, None)
    assert [row["audit"] for row in csv_of(run)] == ["fail"] * last

    options = ("--round", round, "--client", 0)
    _, told = cli_json("audit", run.root, *options)
    assert told["rounds_recomputed"] == told["client"]["counted"] == list(range(1, round))
    assert told["checked_through_round"] == told["rounds_committed"] == told["model_round"] == last
    assert (told["ending"], told["unfinished"], told["missing"]) == (None, None, [])
    assert told["round"] == {"number": round, "outcome": "unchecked"}
    text = cli("audit", run.root, *options).stdout
    assert f"Rounds      {last} committed before the audit stopped" in text
    assert f"Round {round}: not checked" in text and f"(the audit checked rounds 1–{last})" in text


def test_a_failure_in_the_first_round_tells_nothing_of_the_run(run):
    change_an_upload(run, 1)
    page = page_of(run, exit_code=1)
    assert "before it had checked any round" in page
    assert not re.search("committed|recomputed|clients", page)


def test_a_wrong_model_file_does_not_get_the_ledgers_score(run):
    spoil(run.folder.model, -1)
    page = page_of(run, exit_code=1)
    assert (
        "5 models recomputed" in page and "no score below is known to be that of the file" in page
    )
    assert "the final model" not in page and "audit stopped" not in page
    assert table_of(run)["model_round"] is None


@pytest.mark.parametrize("is_damaged", [True, False])
def test_an_extended_run_is_not_said_to_end_where_its_log_breaks_off(tmp_path, is_damaged):
    patient_run(tmp_path / "run", clients=3, rounds=1)
    run = patient_run(tmp_path / "run", clients=3, rounds=2, extend=True)
    entries = run.read(Topic.LEDGER)
    ended = run.height_of(decisions.Commit, 1) + 1
    run.write(Topic.LEDGER, entries[:ended] + entries[ended + 1 :] * is_damaged)

    assert not re.search("run ended|1, the final", page_of(run, exit_code=is_damaged))
    assert table_of(run)["ending"] is cli_json("audit", run.root)[1]["ending"] is None


def test_without_the_vectors_nothing_passes(run):
    change_an_upload(run, 3)
    page = page_of(run, "--no-recompute")

    assert "Audit: incomplete, since no vector was read" in page
    assert not re.search("pass|digests|bit for bit", page)
    table = table_of(run)
    assert table["audit"] == "incomplete" and "no vector was read" in table["summary"]
    assert {(row["audit"], row["model_check"]) for row in csv_of(run)} == {("incomplete", "unread")}
    said = cli("report", run.root, "--no-recompute").stderr
    assert said.startswith("INCOMPLETE") and "no vector was read" in said


def test_pruned_rounds_are_named_and_their_models_are_not_vouched_for(run, tmp_path):
    cli("prune", run.root, "--keep", 2, "--keep-models")
    page = page_of(run)

    assert "Audit: pass, with pruned rounds not recomputed" in page and "digests" not in page
    assert "2 models recomputed" in page and "3 models not recomputed (rounds 1–3)" in page
    for round, is_pruned in ((3, True), (4, False)):
        result = cli("audit", run.root, "--round", round, "--write-model", tmp_path / f"{round}")
        assert ("not recomputed" in result.stderr) == is_pruned
        assert ("Its model was not recomputed: pruned" in result.stdout) == is_pruned


def test_a_round_with_a_lost_vector_is_named(run):
    upload_of(run, 2).unlink()
    page = page_of(run)

    assert "4 models recomputed" in page and "1 model not recomputed (round 2)" in page
    _, told = cli_json("audit", run.root)
    assert told["rounds_lacking_vectors"] == [2] and "round 2 not recomputed" in told["summary"]


def test_bytes_that_rest_on_a_cut_topic_are_a_lower_bound(run):
    run.write(Topic.UPLOAD, run.read(Topic.UPLOAD)[:10])
    page = page_of(run)

    assert "Sent, at least" in page and "Events of rounds 4–5 are missing" in page
    assert [row["missing_events"] for row in table_of(run)["rounds"]] == [0, 0, 0, 2, 3]
    assert "lack 2 missing events" in cli("audit", run.root, "--round", 4).stdout


@pytest.mark.parametrize("entries", [0, 10])
def test_a_cut_ledger_with_no_other_copy_does_not_say_that_the_run_has_not_ended(run, entries):
    run.write(Topic.LEDGER, run.read(Topic.LEDGER)[:entries])
    for path in (run.folder.settings, run.folder.ledger):
        path.unlink()
    assert "not ended" not in page_of(run) + cli("audit", run.root).stdout


def test_a_halted_run_is_not_taken_for_a_cut_log(tmp_path, monkeypatch):
    run = patient_run(tmp_path / "run", clients=3, rounds=1, **AS_RELEASED)
    mask_wrongly(monkeypatch, "client-0", [2])
    with pytest.raises(RunError, match="halted"):
        patient_run(run.root, clients=3, rounds=2, extend=True)
    monkeypatch.undo()
    page = page_of(run)
    assert "The run cannot go on by itself" in page and "stops short" not in page


def test_a_finished_run_with_a_cut_ledger_is_not_said_to_be_going(run):
    run.write(Topic.LEDGER, run.read(Topic.LEDGER)[: run.height_of(decisions.Group, 3)])
    page = page_of(run)

    assert "The log stops short of the run's end" in page and "Missing from the log" in page
    assert "round 2, the latest so far" in page
    assert not re.search("still going|not ended", page)


def test_an_agents_model_from_an_earlier_ending_does_not_make_a_live_log_a_cut_one(tmp_path):
    patient_run(tmp_path / "run", clients=3, rounds=1)
    run = patient_run(tmp_path / "run", clients=3, rounds=3, extend=True)
    run.write(Topic.LEDGER, run.read(Topic.LEDGER)[:11])
    (run.root / "model-round-1.safetensors").replace(run.folder.model)
    for path in (run.folder.settings, run.folder.ledger):  # An agent's copy has neither.
        path.unlink()
    assert "The run is still going" in page_of(run)


def test_a_live_run_reads_as_one_however_the_reads_fall(tmp_path):
    task, run = Held(), SimpleNamespace(root=tmp_path / "run")
    runner = threading.Thread(target=patient_run, args=(run.root, task), kwargs={"clients": 3})
    runner.start()
    try:
        assert task.waiting.wait(120)
        page = page_of(run)
        assert "The run is still going, as far as this log tells: round 2 is in training" in page
        assert "round 1, the latest so far" in page
    finally:
        task.released.set()
        pages = []
        while runner.is_alive():
            pages.append(page_of(run))
    assert not any("Missing" in page and "The run ended" not in page for page in pages)


def test_what_a_live_run_has_yet_to_write_is_not_missing(run):
    entries, path = run.read(Topic.LEDGER), run.path(Topic.LEDGER)
    run.write(Topic.LEDGER, entries[:10])  # The other ledger is ahead, and a write is under way.
    path.write_bytes(path.read_bytes() + frame(entries[10])[:50])
    run.folder.model.unlink()

    for said in (page_of(run), cli("audit", run.root).stdout):
        assert "still going" in said and "Missing" not in said
        assert "The newest decisions" in said and "being written to log/ledger.log" in said


def test_a_run_that_ends_during_the_audit_is_not_taken_for_a_cut_one(run):
    entries = run.read(Topic.LEDGER)
    run.write(Topic.LEDGER, entries[:10])
    verdict = run.audit(on_round=lambda report: run.write(Topic.LEDGER, entries))
    assert verdict.is_going and not verdict.missing


def test_a_sender_that_may_have_enrolled_since_the_last_entry_is_not_called_a_stranger(run):
    upload, known = run.events(events.Upload, 5)[0], run.signers["client-0"]
    newcomer = type(known)(known.federation, "newcomer", known.key)
    late = newcomer.sign(upload.payload, round=9, sent_ms=1)
    run.write(Topic.UPLOAD, [*run.read(Topic.UPLOAD), late.raw])
    assert "(not enrolled) 1" in page_of(run)

    run.write(Topic.LEDGER, run.read(Topic.LEDGER)[:10])
    page = page_of(run)
    assert "refused" not in page and "may have enrolled since: 1" in page


def test_the_highest_epsilon_does_not_stand_for_clients_without_one(tmp_path):
    task = Drift()
    task.privacy_spent = lambda context: (2.0, 1e-5) if context.client else None
    run = patient_run(tmp_path / "run", task, clients=3, rounds=1)
    page = page_of(run)
    assert "Highest ε spent 2 1 client reported no ε" in page
    assert "every client" not in page.partition("Privacy spent, ε")[2]
    assert "δ = 1e-05; 1 client reported no ε" in cli("status", run.root).stdout


def test_a_run_in_which_no_weight_moved_is_not_shown_as_a_success(run, tmp_path):
    task = Drift()
    task.train = lambda weights, _: weights
    with pytest.raises(RunError, match="no weight has moved"):
        patient_run(tmp_path / "still", task, clients=3, rounds=2)
    assert "no weight moved in rounds 1–2" in page_of(Run.at(tmp_path / "still"))
    assert "Nothing was learnt" not in page_of(run)


def test_refused_events_are_shown_by_the_sender_that_they_claim(run):
    upload = next(each for each in run.events(events.Upload, 2) if each.sender == "client-0")
    forged = run.resigned(upload, key_of="client-1").raw
    run.write(Topic.UPLOAD, [b"\xc1", forged, forged, *run.read(Topic.UPLOAD)])
    page = page_of(run)

    assert "Audit: pass" in page and "3 events refused" in page
    assert "client-0 2 2 forged" in page and "(unreadable) 1 1 malformed" in page
    assert "client-1 forged sender: round 2" in page


@pytest.mark.parametrize(
    ("name", "tile", "cell"),
    [
        ("accuracy", "Validation accuracy 2.00%", "accuracy"),
        ("1/perplexity", "Validation 1/perplexity 0.02 ", "1/perplexity"),
        (None, "Validation score 0.02 ", "score"),
        (" =1+1;@A1", "Validation =1+1;@A1 0.02 ", "' =1+1;'@A1"),
    ],
)
def test_a_score_carries_its_name_and_only_accuracy_is_a_percentage(tmp_path, name, tile, cell):
    run = patient_run(tmp_path / "run", Named(name) if name else Drift(), clients=3, rounds=1)
    page = page_of(run)

    assert tile in page
    assert ("%" in page) == ("ccuracy" in page) == (name == "accuracy")
    assert (table_of(run)["score_name"], csv_of(run)[0]["score_name"]) == (name or "score", cell)


@pytest.mark.parametrize(("stored", "name"), [("table", "accuracy"), ("dropouts", "score")])
def test_only_a_tables_schema_names_the_score_of_a_released_run(tmp_path, stored, name):
    with tarfile.open(Path(__file__).parents[1] / f"released/{stored}.tar.xz") as packed:
        packed.extractall(tmp_path, filter="data")
    assert cli_json("report", tmp_path / stored)[1]["score_name"] == name
    assert cli_json("status", tmp_path / stored)[1]["score_name"] == name
    assert f"validation {name} " in cli("status", tmp_path / stored).stdout


def test_with_patience_the_headline_and_the_written_model_are_the_best(tmp_path):
    class Peaked(Drift):
        def evaluate(self, weights):
            return [0.0, 0.9, 1.0, 0.9, 0.8][int(weights["steps"])]

    run = patient_run(tmp_path / "run", Peaked(), clients=3, rounds=9, patience=2)

    assert "Validation score 1 round 2, the best model" in page_of(run)
    assert (len(table_of(run)["rounds"]), table_of(run)["model_round"]) == (4, 2)
    result = cli("audit", run.root, "--write-model", tmp_path / "best")
    assert "(round 2, the best model)" in result.stdout
    assert load_weights(tmp_path / "best")["steps"] == 2
