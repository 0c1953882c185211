"""The audit passes on honest runs, and catches every kind of change to one."""

import contextlib
import gc
import random
import sqlite3
import tracemalloc

import numpy as np
import pytest
from audit_support import AS_RELEASED, Drift, Run
from msgspec.structs import replace

from dppfl.audit.model_files import model_file_problem
from dppfl.audit.replay.rounds import replay
from dppfl.audit.trust import Trust, read_checkpoint
from dppfl.protocol.secure_sum.vectors import read_whole, write_whole
from dppfl.schemas.errors import InputError
from dppfl.schemas.wire import decisions, events
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Topic
from dppfl.storage.model_file import load_weights

NOT_PATHLIB = tracemalloc.Filter(False, "*pathlib*")
NAMED_KINDS = [
    *(events.MemberKey, events.Ready, events.Receipts, events.Upload, events.MaskSum),
    *(events.NewModel, events.NewMoments, decisions.Open, decisions.Group, decisions.Seal),
    *(events.Nonce, decisions.Fix, decisions.Challenge, decisions.Judge),
]


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    return Run.make(tmp_path_factory.mktemp("honest") / "run", server={"optimizer": "adam"})


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    return Run.make(tmp_path_factory.mktemp("stranger") / "run", clients=3, rounds=1)


@pytest.fixture
def run(honest, tmp_path):
    return honest.copy(tmp_path / "run")


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


@contextlib.contextmanager
def changed(path, data):
    original = path.read_bytes()
    path.write_bytes(data)
    yield
    path.write_bytes(original)


def swap(run, old, *new):
    topic = old.payload.topic
    run.write(topic, [r for raw in run.read(topic) for r in (new if raw == old.raw else [raw])])


def checkpoint_of(run, height=-1):
    return Trust(checkpoint=read_checkpoint(run.read(Topic.LEDGER)[height]))


def test_an_honest_run_passes_and_says_what_it_trusted(honest):
    verdict = honest.audit()
    assert verdict.outcome == "pass"
    assert verdict.recomputed.numbers() == [1, 2, 3]
    assert not verdict.events.refused and not verdict.misbehaviour
    assert any("--federation" in line for line in verdict.trusted)
    anchored = honest.audit(trust=checkpoint_of(honest, 5))
    assert anchored.outcome == "pass"
    assert not any("give --" in line for line in anchored.trusted)


@pytest.mark.parametrize(
    "settings",
    [
        {"clients": 8, "dropout": 0.25, "member_dropout": 0.2, "seed": 1},
        {"field": "compact", "range": 4.0, "server": {"optimizer": "momentum"}},
        {"members": 5, "threshold": 3, "rounds": 1},
        {"clients": 8, "dropout": 0.25, "seed": 1, **AS_RELEASED},
    ],
    ids=["dropouts", "compact", "3-of-5", "as released"],
)
def test_other_kinds_of_run_pass(tmp_path, settings):
    run, reports = Run.make(tmp_path / "run", Drift(70_000), **settings), []
    verdict = run.audit(on_round=reports.append)
    assert verdict.outcome == "pass"
    assert len(verdict.recomputed) == run.result.rounds_committed
    counted = [[f"client-{index}" for index in each.clients] for each in run.result.rounds]
    assert [list(report.record.counted) for report in reports[1:]] == counted
    unconfirmed = sum(report.record.unconfirmed_sums for report in reports[1:])
    assert len(verdict.unconfirmed_sums) == unconfirmed


def test_a_rejected_cohort_is_left_out_of_the_recomputed_model(tmp_path):
    class Poisoned(Drift):
        def train(self, weights, context):
            weights["weight"] += -9 if context.client == 0 else 0.1
            return weights

        def holdout_score(self, weights):
            return float(weights["weight"][0])

    verdict = Run.make(tmp_path / "run", Poisoned(), clients=8, rounds=1, cohort_size=4).audit()
    assert verdict.outcome == "pass"
    assert len(verdict.cohort_rejected) == 4 and "client-0" in verdict.cohort_rejected
    assert any("hold-out" in line for line in verdict.unchecked)


def test_an_extended_run_passes_and_its_order_must_be_in_the_log(tmp_path):
    first = Run.make(tmp_path / "run", clients=3, rounds=1)
    earlier = checkpoint_of(first)
    run = Run.make(tmp_path / "run", clients=3, rounds=2, extend=True)
    assert run.audit(trust=earlier).recomputed.numbers() == [1, 2]
    entries = run.read(Topic.LEDGER)
    run.write(
        Topic.LEDGER, entries[: run.height_of(decisions.Commit, 1) + 1]
    )  # It looks finished, but the other ledger goes on.
    assert run.audit().outcome == "incomplete"
    run.write(Topic.LEDGER, entries)
    run.write(Topic.OPERATOR, [])
    assert [gap.event for gap in run.audit().missing] == ["Amend"]


def test_the_order_across_topics_and_within_the_others_does_not_matter(honest):
    for seed in range(3):
        records = honest.records()
        ledger = iter([each for each in records if each[0] is Topic.LEDGER])
        random.Random(seed).shuffle(records)
        mixed = [next(ledger) if each[0] is Topic.LEDGER else each for each in records]
        assert replay(mixed, honest.vectors).outcome == "pass"


def test_a_flipped_bit_in_any_stored_file_fails(run):
    dice = random.Random(0)
    files = [run.folder.genesis, *run.folder.log.glob("*.log"), *run.folder.vectors.glob("*2/*")]
    for path in [*files, *run.folder.vectors.glob("*0/*"), *run.folder.vectors.glob("*3/comm*")]:
        data = path.read_bytes()
        for bit in dice.sample(range(8 * len(data)), 3):
            with changed(path, flipped(data, bit)):
                assert run.audit().outcome == "fail", (path.name, bit)
    assert run.audit().outcome == "pass"


def test_every_bit_of_the_model_file_counts(run):
    path, state = run.folder.model, run.audit().chain.state
    data = path.read_bytes()
    assert model_file_problem(path, state, state.standing.model) is None
    assert "backbone" in load_weights(path)
    for bit in range(8 * len(data)):
        path.write_bytes(flipped(data, bit))
        assert model_file_problem(path, state, state.standing.model), bit
    assert run.audit().failure.place == "model.safetensors"


def test_damage_names_the_event_and_its_sender(run):
    upload, data = run.events(events.Upload, 2)[1], run.path(Topic.UPLOAD).read_bytes()
    run.path(Topic.UPLOAD).write_bytes(flipped(data, 8 * data.index(upload.signature)))
    failure = run.audit().failure
    assert (failure.round, failure.event, failure.sender) == (2, "Upload", upload.sender)


def test_a_flipped_bit_under_a_mended_checksum_fails(run):
    dice = random.Random(1)
    for topic in set(LOGGED_TOPICS) - {Topic.OPERATOR}:
        # Members may send keys for the round after the last, which nothing names.
        values = [raw for raw in run.read(topic) if topic is Topic.LEDGER or parse(raw).round <= 3]
        for index in {0, len(values) - 1, dice.randrange(len(values))}:
            bad = flipped(values[index], dice.randrange(8 * len(values[index])))
            run.write(topic, [*values[:index], bad, *values[index + 1 :]])
            assert run.audit().outcome == "fail", (topic, index)
        run.write(topic, values)


@pytest.mark.parametrize(
    ("table", "column", "where"),
    [
        *(("entries", column, "height = 7") for column in ("head", "digest", "decision")),
        ("state", "value", "key = 'standing'"),
    ],
)
def test_a_flipped_bit_in_the_sqlite_ledger_fails(run, table, column, where):
    with contextlib.closing(sqlite3.connect(run.folder.ledger)) as database, database:
        [value] = database.execute(f"SELECT {column} FROM {table} WHERE {where}").fetchone()
        bad = flipped(value, 8 * len(value) - 20)
        database.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", [bad])
    assert "ledger.sqlite" in str(run.audit().failure)


@pytest.mark.parametrize("kind", NAMED_KINDS)
@pytest.mark.parametrize("change", ["dropped", "swapped", "re-signed", "forged"])
def test_a_changed_event_that_a_decision_names_fails(run, kind, change):
    event = run.events(kind, 2)[0]
    if change == "re-signed" and kind in (events.NewModel, events.NewMoments):
        other = run.events(kind, 1)[0].payload.vector  # Decisions name these by content.
        stand_in = run.resigned(event, vector=replace(other, round=2))
    elif change == "re-signed" and kind is events.Ready:
        announcement = run.resigned(parse(event.payload.announcement), accuracy=1.0)
        stand_in = run.resigned(event, announcement=announcement.raw)
    else:
        stand_in = {
            "dropped": None,
            "swapped": run.events(kind, 1)[0],
            "re-signed": run.resigned(event, sent_ms=5),
            "forged": run.resigned(event, key_of=OPERATOR),
        }[change]
    swap(run, event, *([stand_in.raw] if stand_in else []))
    failure = run.audit().failure
    assert (failure.round, failure.event, failure.sender) == (2, kind.__name__, event.sender)


def test_dropped_or_swapped_ledger_entries_fail(run):
    entries = run.read(Topic.LEDGER)
    for bad in (
        entries[1:],
        entries[:4] + entries[5:],
        [*entries[:4], entries[5], entries[4], *entries[6:]],
    ):
        run.write(Topic.LEDGER, bad)
        assert run.audit().failure.reason == "broken_chain"


def test_swapped_vectors_fail(run):
    first, second = (run.vectors.path(e.payload.vector) for e in run.events(events.Upload, 2)[:2])
    first.write_bytes(second.read_bytes())
    failure = run.audit().failure
    assert (failure.reason, failure.round, failure.sender) == ("bad_vector", 2, first.stem)


@pytest.mark.parametrize("what", ["model", "moments", "sums"])
def test_a_committer_that_publishes_a_wrong_result_fails(run, what):
    *earlier, commit = run.decisions()
    if what == "sums":
        [total] = commit.payload.sums
        wrong = (replace(total, chunk_digests=bytes(32)),)
    else:
        data = read_whole(run.vectors, getattr(commit.payload, what))
        data.view(np.uint32)[0] ^= 1
        wrong = write_whole(run.vectors.create(3, "committer", len(data)), data)
        [header] = run.events(events.NewModel if what == "model" else events.NewMoments, 3)
        swap(run, header, run.resigned(header, vector=wrong).raw)
    run.rewrite_ledger([*earlier, run.resigned(commit, **{what: wrong})])
    verdict = run.audit()
    failure = verdict.failure
    assert (failure.round, failure.event, failure.sender) == (3, "Commit", "committer")
    assert failure.reason == ("wrong_sum" if what == "sums" else "wrong_model")
    assert verdict.recomputed.numbers() == [1, 2]
    assert replay(run.records(), None).outcome == "incomplete"  # Only the vectors can show it.


@pytest.mark.parametrize(
    ("height", "changes", "reason"),
    [
        (2, {"groups": (("client-0", "client-1", "client-2", "client-3"),)}, "wrong_grouping"),
        (7, {"reputations": {"client-0": "1"}}, "wrong_reputation"),
        (6, {"key_of": "committer"}, "forged"),
    ],
)
def test_a_recorded_decision_that_breaks_the_contract_fails(run, height, changes, reason):
    recorded = run.decisions()
    run.rewrite_ledger([*recorded[:height], run.resigned(recorded[height], **changes)])
    failure = run.audit().failure
    assert (failure.reason, failure.sender) == (reason, recorded[height].sender)


def test_a_second_history_fails_against_a_checkpoint_or_beside_the_first(run, honest):
    *earlier, commit = run.decisions()
    run.rewrite_ledger([*earlier, run.resigned(commit, score=0.99)])
    assert run.audit().outcome == "pass"
    assert run.audit(trust=checkpoint_of(honest)).failure.reason == "fork"
    run.write(Topic.LEDGER, [*run.read(Topic.LEDGER), honest.read(Topic.LEDGER)[-1]])
    assert run.audit().failure.reason == "fork"


def test_an_abandoned_seal_is_listed(run):
    *earlier, seal, _ = run.decisions()
    order = run.signers[OPERATOR].sign(decisions.Abandon(1, seal.digest), round=0, sent_ms=1)
    finish = decisions.Amend(2, 2, earlier[0].payload.deadlines)
    orders = [order, run.signers[OPERATOR].sign(finish, round=0, sent_ms=2)]
    run.write(Topic.OPERATOR, [each.raw for each in orders])
    run.rewrite_ledger([*earlier, seal, *orders])
    verdict = run.audit()
    assert (verdict.outcome, verdict.abandoned.numbers()) == ("pass", [3])


def test_a_client_revoked_after_the_seal_still_counts(run):
    *earlier, commit = run.decisions()
    order = run.signers[OPERATOR].sign(
        decisions.Revoke(1, "client-0", alone=True), round=0, sent_ms=1
    )
    run.write(Topic.OPERATOR, [order.raw])
    run.rewrite_ledger([*earlier, order, commit])
    assert run.audit().outcome == "pass"


@pytest.mark.parametrize("topic", [t for t in LOGGED_TOPICS if t is not Topic.OPERATOR])
@pytest.mark.parametrize("torn", [True, False])
def test_a_cut_tail_is_incomplete_and_fails_against_a_checkpoint(run, honest, topic, torn):
    values = run.read(topic)
    run.write(topic, values[: len(values) // 2 + 1])
    if torn:
        run.path(topic).write_bytes(run.path(topic).read_bytes()[:-9])
    verdict = run.audit()
    assert verdict.outcome == "incomplete" and verdict.missing
    assert run.audit(trust=checkpoint_of(honest)).outcome == "fail"


def test_a_lost_vector_leaves_only_its_own_round_unchecked(run, honest):
    upload = run.events(events.Upload, 2)[0]
    run.vectors.path(upload.payload.vector).write_bytes(b"cut")
    verdict = run.audit()
    assert (verdict.outcome, verdict.recomputed.numbers()) == ("incomplete", [1, 3])
    assert [(gap.round, gap.sender) for gap in verdict.missing] == [(2, upload.sender)]
    assert run.audit(trust=checkpoint_of(honest)).outcome == "fail"


@pytest.mark.parametrize("name", ["model.safetensors", "ledger.sqlite", "log/operator.log"])
def test_a_lost_file_is_incomplete(run, name):
    (run.root / name).unlink()
    assert [gap.place for gap in run.audit().missing] == [name]


def test_junk_is_counted_by_claimed_sender_and_forgers_are_named(run, stranger):
    upload, earlier = run.events(events.Upload, 2)[0], run.events(events.Upload, 1)[1]
    forger = next(f"client-{n}" for n in range(5) if f"client-{n}" != upload.sender)
    extra = [
        b"\xc1junk",
        upload.raw,
        run.resigned(upload, key_of=forger).raw,
        run.resigned(earlier, round=2).raw,
        run.events(events.Ready, 1)[0].raw,
        stranger.read(Topic.UPLOAD)[0],
    ]
    run.write(Topic.UPLOAD, [*extra, *run.read(Topic.UPLOAD)])
    entries = run.read(Topic.LEDGER)
    late = run.resigned(parse(entries[2]), sent_ms=7).raw
    foreign = stranger.read(Topic.LEDGER)[0]
    run.write(Topic.LEDGER, [b"", *entries[:5], foreign, late, *entries[5:], b"junk"])
    verdict = run.audit()
    assert verdict.outcome == "pass"
    assert verdict.events.duplicates == 2
    assert verdict.events.refused[upload.sender]["forged"] == 1
    assert sum(each.total() for each in verdict.events.refused.values()) == 7
    blamed = {(name, fault) for name, faults in verdict.misbehaviour.items() for fault in faults}
    assert blamed == {(forger, "forged_sender"), (earlier.sender, "replayed_upload")}


def test_a_foreign_log_fails_against_the_trusted_fingerprint(run, honest, stranger):
    assert stranger.audit(trust=Trust(honest.federation)).failure.reason == "foreign"
    assert stranger.audit(trust=checkpoint_of(honest)).outcome == "fail"
    run.write(Topic.LEDGER, stranger.read(Topic.LEDGER) + run.read(Topic.LEDGER))
    assert run.audit().outcome == "fail"
    assert run.audit(trust=Trust(honest.federation)).outcome == "pass"


def test_a_checkpoint_that_the_committer_did_not_sign_is_refused(honest):
    forged = honest.resigned(honest.events(events.Entry)[3], key_of="coordinator")
    with pytest.raises(InputError, match="not the committer's"):
        honest.audit(trust=Trust(checkpoint=forged))


def test_memory_does_not_grow_with_the_rounds(tmp_path):
    run, held = Run.make(tmp_path / "run", clients=3, rounds=25), []

    def note(report):
        if report.number in (5, 25):
            gc.collect()
            # Paths intern their names, and that table grows in leaps.
            traces = tracemalloc.take_snapshot().filter_traces([NOT_PATHLIB]).traces
            held.append(sum(trace.size for trace in traces))

    run.audit()  # Fills the interpreter's own caches.
    tracemalloc.start()
    try:
        assert len(run.audit(on_round=note).rechecked_proofs) == 25
    finally:
        tracemalloc.stop()
    one_round = sum(len(raw) for _, raw in run.records()) / 25
    assert held[1] - held[0] < 2 * one_round
