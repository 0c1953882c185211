"""`dppfl audit`, `status`, `export` and `prune`, as users call them."""

import errno
import io
import os
import random
import sqlite3
import subprocess
import sys
import tarfile
import threading
import time

import numpy as np
import pytest
from audit_support import Held, Run, cli, cli_json, contents

from dppfl.audit import pruning
from dppfl.audit.archive import FORMAT
from dppfl.schemas.wire import events
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.model_file import load_weights


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    root = tmp_path_factory.mktemp("honest") / "run"
    return Run.make(root, rounds=4, server={"optimizer": "momentum"})


@pytest.fixture(scope="module")
def archive(honest):
    path = honest.root.with_name("run.tar")
    assert cli("export", honest.root, "--out", path).exit_code == 0
    return path


@pytest.fixture
def run(honest, tmp_path):
    return honest.copy(tmp_path / "run")


def test_the_audit_needs_no_torch_and_changes_nothing(run):
    before = contents(run.root)
    script = (
        "import sys; sys.modules['torch'] = None; from dppfl.cli import main;"
        f" main(['audit', {str(run.root)!r}])"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("PASS: 4 models recomputed bit for bit.")
    assert cli("status", run.root).exit_code == 0
    assert contents(run.root) == before


def test_exit_codes_and_json(run):
    code, told = cli_json("audit", run.root)
    assert (code, told["verdict"], told["rounds_recomputed"]) == (0, "pass", [1, 2, 3, 4])
    assert told["federation"] == run.federation.hex()
    run.folder.model.unlink()
    code, told = cli_json("audit", run.root)
    assert (code, told["missing"][0]["place"]) == (3, "model.safetensors")
    run.folder.model.write_bytes(b"\x1b[2J" * 9)
    assert cli_json("audit", run.root)[0] == 1
    assert cli("audit", run.root).stdout.startswith("FAIL: model.safetensors")


def test_a_fingerprint_is_taken_as_openssl_prints_it(honest):
    printed = "sha256 Fingerprint=" + honest.federation.hex(":").upper()
    assert cli("audit", honest.root, "--federation", printed).exit_code == 0
    assert cli("audit", honest.root, "--federation", "00" * 32).exit_code == 1


def test_a_round_a_client_and_a_model(honest, tmp_path):
    target = tmp_path / "two.safetensors"
    options = ("--round", 2, "--client", 3)
    _, told = cli_json("audit", honest.root, *options, "--write-model", target)
    assert told["client"] == {"name": "client-3", "counted": [1, 2, 3, 4], "not_counted": {}}
    timeline = told["round"]["timeline"]
    recorded = [moment["kind"] for moment in timeline if moment["standing"] == "recorded"]
    assert recorded == ["Open", "Group", "Fix", "Challenge", "Judge", "Seal", "Commit"]
    assert (
        " ".join(told["round"]["phase_seconds"]) == "open ready escrow upload proof recover commit"
    )
    # Mean updates of 0.03 and 0.04, the first carried on by momentum.
    np.testing.assert_allclose(load_weights(target)["weight"], 0.03 + 0.027 + 0.04, rtol=1e-5)
    assert "client-3 was counted in rounds 1–4" in cli("audit", honest.root, *options).stdout
    cli("audit", honest.root, "--write-model", tmp_path / "last")
    assert (tmp_path / "last").read_bytes() == honest.folder.model.read_bytes()


def test_a_failed_audit_writes_no_model_and_no_checkpoint(run, tmp_path):
    run.write(Topic.UPLOAD, run.read(Topic.UPLOAD)[1:])
    outputs = ("--write-model", tmp_path / "model", "--save-checkpoint", tmp_path / "checkpoint")
    assert cli("audit", run.root, *outputs).exit_code == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("audit", "{tmp}/nothing"), "does not exist"),
        (("status", "{tmp}"), "not a run's folder"),
        (("audit", "{run}/genesis"), "not an archive"),
        (("audit", "{run}", "--federation", "abc"), "64 hex digits"),
        (("audit", "{run}", "--checkpoint", "{run}/genesis"), "not a signed ledger entry"),
        (("audit", "{run}", "--checkpoint", "{tmp}"), "cannot read the checkpoint"),
        (("audit", "{run}", "--round", "5"), "last round is 4"),
        (("audit", "{run}", "--client", "coordinator"), "not enrolled"),
        (("audit", "{run}", "--write-model", "{run}/model.safetensors"), "exists already"),
        (("export", "{run}", "--out", "{tmp}/no/such.tar"), "not a folder"),
        (("prune", "{run}/genesis"), "is a file"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(honest, tmp_path, arguments, words):
    result = cli(*(each.format(tmp=tmp_path, run=honest.root) for each in arguments))
    assert result.exit_code == 2 and words in result.stderr


def test_any_file_replaced_by_rubbish_gets_a_verdict(run):
    dice = random.Random(0)
    paths = [path for path in run.root.rglob("*") if path.is_file() and path.name != "run.toml"]
    for path in [path for path in paths if path.parent.name not in ("000001", "000002", "000003")]:
        data = path.read_bytes()
        for rubbish in (b"", dice.randbytes(len(data)), data + bytes(64), None):
            if rubbish is None:
                path.unlink()
                os.mkfifo(path)  # Opening it would wait for ever.
            else:
                path.write_bytes(rubbish)
            harmless = path.name == ("genesis" if rubbish is None else "ledger.sqlite")
            assert run.audit().outcome != "pass" or harmless, (path.name, rubbish)
        path.unlink()
        path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("log/upload.log", 1),
        ("genesis", 1),
        ("ledger.sqlite", 2),
        ("model.safetensors", 1),
        (f"log/vectors/000001/client-0.{'0' * 32}", 1),
    ],
)
def test_an_oversized_file_is_not_read_to_its_end(run, name, code):
    (run.root / name).touch()
    os.truncate(run.root / name, 15 * 2**40)  # Sparse, so it takes no room.
    assert cli("audit", run.root).exit_code == code
    (run.root / name).unlink()


def test_a_ledger_whose_tables_are_endless_views_is_refused(run):
    run.folder.ledger.unlink()
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    database = sqlite3.connect(run.folder.ledger)
    database.executescript(f"CREATE VIEW entries AS {endless}; PRAGMA user_version = 1;")
    database.close()
    assert run.audit().failure.reason == "damaged_ledger"


def test_a_live_run_can_be_watched_audited_exported_and_pruned(tmp_path):
    task, root, checkpoint = Held(), tmp_path / "run", tmp_path / "checkpoint"
    runner = threading.Thread(target=Run.make, args=(root, task), kwargs={"clients": 3})
    runner.start()
    try:
        assert task.waiting.wait(120)
        while (told := cli_json("status", root)[1])["awaited"] != ["client-2"]:
            time.sleep(0.05)  # The others' announcements are on their way to the disk.
        assert (told["round"], told["stage"], told["rounds_committed"]) == (2, "ready", 1)
        assert "Awaited     client-2" in cli("status", root).stdout
        assert root.joinpath("ledger.sqlite-wal").exists()
        before = contents(root).keys()
        code, told = cli_json("audit", root, "--save-checkpoint", checkpoint)
        assert (code, told["rounds_recomputed"], told["missing"]) == (3, [1], [])
        assert cli("export", root, "--out", tmp_path / "live.tar").exit_code == 0
        assert cli_json("audit", tmp_path / "live.tar")[1]["checked"] == told["checked"]
        assert contents(root).keys() == before
        assert cli_json("prune", root, "--keep", 0)[1]["through_round"] == 1
    finally:
        task.released.set()
        while runner.is_alive():  # However the reads fall among the writes, none fails.
            assert cli("audit", root).exit_code in (0, 3)
    code, told = cli_json("audit", root, "--checkpoint", checkpoint)
    assert (code, told["rounds_on_digests_alone"], told["rounds_recomputed"]) == (0, [1], [2, 3])
    assert cli_json("status", root)[1]["ending"] == "finished"


def test_an_archive_audits_like_its_folder_and_opens_with_tar(honest, archive, tmp_path):
    assert cli_json("audit", archive) == cli_json("audit", honest.root)
    assert cli_json("status", archive) == cli_json("status", honest.root)
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    assert cli("audit", tmp_path / "run").exit_code == 0


def test_an_export_takes_no_stray_file_and_follows_no_link(run, tmp_path):
    secret = run.root / "key.pem"
    secret.write_text("PRIVATE KEY")
    long_name = run.folder.vectors / "000001" / f"{'n' * 64}.{'0' * 32}"
    long_name.touch()
    assert cli("export", run.root, "--out", tmp_path / "a.tar").exit_code == 0
    assert b"PRIVATE KEY" not in (tmp_path / "a.tar").read_bytes()
    assert long_name.name in cli("audit", tmp_path / "a.tar").stdout
    run.folder.model.unlink()
    run.folder.model.symlink_to(secret)
    assert cli("export", run.root, "--out", tmp_path / "b.tar").exit_code == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tar", "run"]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("../escaped", {}),
        ("run/log/vectors/000001/../../../../../escaped", {}),
        ("{tmp}/escaped", {}),
        ("run/genesis", {"type": tarfile.SYMTYPE, "linkname": "../../escaped"}),
        ("run/genesis", {"type": tarfile.LNKTYPE, "linkname": "run/archive-format"}),
        ("run/genesis", {"type": tarfile.GNUTYPE_SPARSE}),
        ("run/genesis", {"size": 2**60}),
    ],
)
def test_a_hostile_archive_is_refused_and_writes_nothing(tmp_path, monkeypatch, name, fields):
    scratch, path = tmp_path / "scratch", tmp_path / "hostile.tar"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with tarfile.open(path, "w", format=tarfile.GNU_FORMAT) as tar:
        first = tarfile.TarInfo("run/archive-format")
        first.size = len(FORMAT)
        tar.addfile(first, io.BytesIO(FORMAT))
        member = tarfile.TarInfo(name.format(tmp=tmp_path))
        for field, value in fields.items():
            setattr(member, field, value)
        tar.fileobj.write(member.tobuf(tarfile.GNU_FORMAT))
        tar.addfile(tarfile.TarInfo("run/archive-end"))
    result = cli("audit", path)
    assert result.exit_code == 2 and "hostile.tar" in result.stderr
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["hostile.tar", "scratch"]


def test_a_cut_damaged_or_later_archive_is_refused(archive, tmp_path):
    data, path = archive.read_bytes(), tmp_path / "bad.tar"
    for bad, words in (
        (data[: len(data) // 2], "cut short"),
        (data[:-1536], "cut short"),
        (data.replace(b"run/log/seal.log", b"run/log/teal.log"), "damaged at byte"),
        (data.replace(FORMAT, b"dppfl archive 2\n"), "later format"),
        (b"", "not an archive"),
    ):
        path.write_bytes(bad)
        result = cli("audit", path)
        assert result.exit_code == 2 and words in result.stderr


def test_pruning_keeps_the_last_round_whole_and_the_run_extensible(tmp_path):
    settings = {"clients": 3, "server": {"optimizer": "momentum"}}
    run = Run.make(tmp_path / "run", **settings)
    before = contents(run.root)
    _, planned = cli_json("prune", run.root, "--dry-run")
    assert contents(run.root) == before
    assert cli_json("prune", run.root)[1] == planned | {"deleted": True}
    assert sum(map(bool, before.values())) - planned["files"] + 1 == sum(
        map(bool, contents(run.root).values())
    )
    result = cli("audit", run.root)
    assert result.exit_code == 0 and "rounds 1–2 pruned, and not recomputed" in result.stdout
    assert cli_json("prune", run.root, "--keep", 2)[1]["files"] == 0
    assert "pruned" in cli("audit", run.root, "--round", 1, "--write-model", tmp_path / "m").stderr
    cli("prune", run.root, "--keep", 0)
    run = Run.make(run.root, rounds=4, extend=True, **settings)
    verdict = run.audit()
    assert (verdict.outcome, verdict.recomputed.numbers()) == ("pass", [4])
    (run.root / "model-round-3.safetensors").write_bytes(run.folder.model.read_bytes())
    cli("export", run.root, "--out", tmp_path / "run.tar")
    _, told = cli_json("audit", tmp_path / "run.tar")
    assert told["failure"]["place"] == "model-round-3.safetensors"


def test_pruning_can_keep_every_model(run, tmp_path):
    cli("prune", run.root, "--keep", 0, "--keep-models")
    assert cli("audit", run.root, "--round", 1, "--write-model", tmp_path / "one").exit_code == 0
    assert not list(run.folder.vectors.glob("*/client-*"))


def test_an_auditor_with_a_fingerprint_takes_no_pruning_on_trust(run, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    cli("audit", run.root, "--save-checkpoint", checkpoint)
    cli("prune", run.root)
    code, told = cli_json("audit", run.root, "--federation", run.federation.hex())
    assert (code, [gap["round"] for gap in told["missing"]]) == (3, [1, 2, 3])
    assert cli("audit", run.root, "--checkpoint", checkpoint).exit_code == 0
    run.vectors.path(run.events(events.NewModel, 3)[0].payload.vector).unlink()
    assert cli("audit", run.root).exit_code == 3  # Pruning would have kept it.


@pytest.mark.parametrize("content", [b"", bytes(8 * 15)])
def test_nothing_is_pruned_unless_it_passed(run, content):
    run.vectors.path(run.events(events.Upload, 2)[0].payload.vector).write_bytes(content)
    before = contents(run.root)
    result = cli("prune", run.root)
    assert result.exit_code == 1 and "nothing was pruned" in result.stderr
    assert contents(run.root) == before


def test_pruning_deletes_nothing_through_a_link(run, tmp_path):
    outside = (run.folder.vectors / "000001").rename(tmp_path / "outside")
    (run.folder.vectors / "000001").symlink_to(outside)
    before = contents(outside)
    assert cli("prune", run.root).exit_code == 0
    assert contents(outside) == before


def test_pruning_works_on_a_full_disk(run, monkeypatch):
    files, mark_pruned = len(contents(run.root)), pruning.mark_pruned

    def mark_once_there_is_room(folder, through):
        if len(contents(run.root)) >= files:
            raise OSError(errno.ENOSPC, "No space left on device")
        mark_pruned(folder, through)

    with monkeypatch.context() as patch:
        patch.setattr(pruning, "mark_pruned", mark_once_there_is_room)
        patch.setattr("tempfile.tempdir", str(run.root / "nowhere"))
        assert cli("prune", run.root).exit_code == 0
    assert run.audit().digests_only.numbers() == [1, 2, 3]
