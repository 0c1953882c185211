"""A run's folder: never overwritten, resumed after any stop, and free of secrets."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from core_tasks import adding, run
from safetensors.numpy import load_file

import dppfl
from dppfl.runtime.log_copy import up_to_date

TASK = """
import numpy as np

class Task:
    def initial_weights(self):
        return {"w": np.zeros(20_000, np.float32)}

    def train(self, weights, context):
        print("a task may print")
        return {"w": weights["w"] + 1}
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def dppfl_run(folder, *options):
    (folder / "task.py").write_text(TASK)
    return subprocess.Popen(
        [sys.executable, "-m", "dppfl", "run", "--out", "run", "--json", *options],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("again", [{}, {"rounds": 3}, {"seed": 1}, {"clients": 6}])
def test_a_finished_run_is_left_alone(tmp_path, again):
    first = run(adding(lambda _: 1), tmp_path, rounds=2)
    before = contents(first.out)
    with pytest.raises(dppfl.InputError, match="new folder"):
        run(adding(lambda _: 5), tmp_path, **{"rounds": 2} | again)
    assert contents(first.out) == before


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/model.safetensors").write_text("precious")
    with pytest.raises(dppfl.InputError, match="not empty"):
        run(adding(lambda _: 1), tmp_path)
    assert list(contents(tmp_path).values()) == [b"precious"]


def test_a_running_run_is_left_alone(tmp_path):
    training, refused = threading.Event(), threading.Event()

    def wait(_):
        training.set()
        return refused.wait(60)

    first = threading.Thread(target=run, args=(adding(wait), tmp_path))
    first.start()
    training.wait(60)
    with pytest.raises(dppfl.InputError, match="in use"):
        run(adding(lambda _: 5), tmp_path)
    refused.set()
    first.join()
    assert load_file(tmp_path / "run/model.safetensors")["w"].tolist() == [1] * 3


def test_an_extended_run_equals_one_that_never_stopped(tmp_path):
    task, server = adding(lambda at: at.seed % 7), {"optimizer": "adam"}
    whole = run(task, tmp_path / "whole", rounds=5, server=server)
    earlier = run(task, tmp_path, rounds=2, server=server).model.read_bytes()
    extended = run(task, tmp_path, rounds=5, extend=True)
    assert [each.number for each in extended.rounds] == [1, 2, 3, 4, 5]
    assert extended.model.read_bytes() == whole.model.read_bytes()
    assert (extended.out / "model-round-2.safetensors").read_bytes() == earlier


def test_a_run_that_failed_goes_on_once_the_task_is_mended(tmp_path):
    with pytest.raises(dppfl.RunError):
        run(adding(lambda at: 1 if at.round == 1 else 1 / 0), tmp_path, rounds=2)
    with pytest.raises(dppfl.InputError, match="differs from the run's, at tensor 'w'"):
        run(adding(lambda _: 1, [0, 0]), tmp_path, rounds=2)
    assert run(adding(lambda _: 1), tmp_path, rounds=2).weights["w"].tolist() == [2] * 3


def test_a_run_killed_again_and_again_commits_each_round_once(tmp_path):
    options = ["--task", "task.py:Task", "--clients", "6", "--rounds", "40"]
    options += ["--set", "deadlines.silence=0.2"]
    for delay in (0, 0.004, 0.009, 0.015, 0.022):
        process = dppfl_run(tmp_path, *options)
        next(line for line in process.stderr if "committed" in line)
        time.sleep(delay)
        process.send_signal(signal.SIGKILL)
        process.communicate()
        assert process.returncode == -signal.SIGKILL
    output, errors = dppfl_run(tmp_path).communicate()
    assert "Resuming at round" in errors
    summary = json.loads(output)
    assert summary["rounds_committed"] == sum(each["committed"] for each in summary["rounds"]) == 40
    assert set(load_file(summary["model"])["w"]) == {40}


def test_an_interrupted_training_ends_before_the_task_is_used_again(tmp_path):
    busy, overlaps = threading.Lock(), []

    def step(context):
        overlaps.append(busy.locked())
        with busy:
            if len(overlaps) == 1:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(1)
        return 1

    task = adding(step)
    with pytest.raises(KeyboardInterrupt):
        run(task, tmp_path)
    assert run(task, tmp_path).weights["w"].tolist() == [1] * 3
    assert not any(overlaps)


def test_a_copy_needs_its_own_keys_and_a_moved_run_keeps_its_own(tmp_path):
    task, keys = adding(lambda _: 1), tmp_path / "run.private"
    first = run(task, tmp_path)
    more = {"rounds": 2, "extend": True, "out": tmp_path / "copy", "private": keys}
    shutil.copytree(first.out, tmp_path / "copy")
    with pytest.raises(dppfl.InputError, match="copy it to"):
        run(task, tmp_path, **more)
    shutil.rmtree(first.out)
    next(keys.glob("*/rounds.jsonl")).write_text("damaged")
    assert [each.number for each in run(task, tmp_path, **more).rounds] == [1, 2]


def test_a_stop_while_saving_loses_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("dppfl.runtime.result.save_model", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(adding(lambda _: 1), tmp_path, rounds=2)
    result = run(adding(lambda _: 1), tmp_path, rounds=2)
    assert load_file(result.model)["w"].tolist() == [2] * 3


@pytest.mark.parametrize("writes", range(2, 100, 7))
def test_a_full_disk_stops_the_run_and_it_resumes(tmp_path, monkeypatch, writes):
    write, room = os.pwrite, iter(range(writes, -1, -1))

    def filling_up(descriptor, data, offset):
        left = next(room, None)
        if left is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Like a real disk, it takes half of the last write. A member's sector is in place already.
        whole = left or len(data) == 512
        return write(descriptor, data if whole else data[: len(data) // 2], offset)

    settings = {"rounds": 6, "deadlines": {"silence": 0.15}}
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", filling_up)
        with pytest.raises(dppfl.RunError, match="No space left on device"):
            run(adding(lambda _: 1), tmp_path, **settings)
    assert run(adding(lambda _: 1), tmp_path, **settings).weights["w"].tolist() == [6] * 3


def test_no_secret_is_in_the_folder_and_no_round_key_outlives_its_round(tmp_path, monkeypatch):
    urandom, secrets = os.urandom, []

    def recording(size):
        secrets.append(urandom(size))
        return secrets[-1]

    monkeypatch.setattr(os, "urandom", recording)
    result = run(adding(lambda _: 1), tmp_path, rounds=2)
    private = tmp_path / "run.private"
    round_secrets = [secret for secret in secrets if len(secret) == 32]
    assert len(round_secrets) >= 2 * (5 * 4 + 3)
    stored = b"".join(contents(result.out).values())
    keys = b"".join(path.read_bytes() for path in private.glob("*/member-*/round-key"))
    assert keys and not any(keys)
    assert not [secret for secret in round_secrets if secret in stored]
    assert private.stat().st_mode & 0o077 == 0


def test_agent_settings_planted_in_a_run_are_not_followed(tmp_path):
    folder = run(adding(lambda _: 1), tmp_path).out
    (folder / "agent.toml").write_text('bus = "mqtt://127.0.0.1:1"')
    with pytest.raises(dppfl.InputError, match="remove it"):
        up_to_date(folder)


def test_exit_codes(tmp_path):
    options = ["--task", "task.py:Task", "--clients", "3", "--dropout", "1"]
    nothing = dppfl_run(tmp_path, *options, "--set", "max_skips=1")
    assert (nothing.communicate()[0], nothing.returncode) == ("", 1)
    wrong = dppfl_run(tmp_path, "--clients", "2")
    assert "`clients`" in wrong.communicate()[1]
    assert wrong.returncode == 2
