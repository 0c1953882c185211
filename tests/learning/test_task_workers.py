"""Tasks that start processes of their own."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from safetensors.numpy import load_file

import dppfl
from dppfl.learning.task_files import import_task_file

SCRIPT = [sys.executable, str(Path(sys.executable).with_name("dppfl"))]
MODULE = [sys.executable, "-m", "dppfl"]

TASK = """
import multiprocessing, random
import numpy as np
import helper

class Step:
    def __call__(self, size):
        return size.value * helper.SIZE * random.Random(0).randint(1, 1)

class Task:
    def __init__(self):
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            # The neighbour's class goes first, to a worker that has not met the task's file.
            size = pool.apply_async(helper.Size).get(100)
            self.step = pool.apply_async(Step(), (size,)).get(100)

    def initial_weights(self):
        return {{"w": np.zeros(1)}}

    def train(self, weights, context):
        return {{"w": weights["w"] + self.step}}
"""
LOADER = """
import torch, dppfl

class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.full((2,), float(index)), index % 2

def make():
    loader = torch.utils.data.DataLoader(
        Rows(), 2, num_workers=1, multiprocessing_context="forkserver", persistent_workers=True
    )
    return dppfl.TorchTask(lambda: torch.nn.Linear(2, 2), lambda client: loader)
"""


def write_task(folder, name, method="spawn", size=3):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(TASK.format(method=method))
    (folder / "helper.py").write_text(f"SIZE = {size}\nclass Size:\n    value = SIZE\n")
    return folder / name


def output_of(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def trained(program, task, folder):
    options = ["--task", task, "--clients", "3", "--rounds", "1", "--out", "run", "--json"]
    return json.loads(output_of([*program, "run", *options], folder))


@pytest.mark.parametrize(
    ("program", "name", "method"),
    [
        (SCRIPT, "my-task.v2 é.py", "spawn"),
        (SCRIPT, "random.py", "forkserver"),
        (MODULE, "random.py", "spawn"),
        (MODULE, "numpy.py", "forkserver"),
    ],
)
def test_a_task_files_classes_reach_a_new_worker(tmp_path, program, name, method):
    write_task(tmp_path, name, method)
    assert load_file(trained(program, f"{name}:Task", tmp_path)["model"])["w"] == 9


def test_a_data_loaders_workers_find_a_class_of_a_file_named_torch(tmp_path):
    (tmp_path / "torch.py").write_text(LOADER)
    assert trained(MODULE, "torch.py:make", tmp_path)["rounds_committed"] == 1


def test_two_task_files_of_one_name_keep_apart(tmp_path):
    write_task(tmp_path / "a", "test.py", size=2)
    write_task(tmp_path / "b", "test.py", size=3)
    program = """
import multiprocessing, types, dppfl
from dppfl.learning.user_task import load_user_task

for folder in "aba":
    print(dppfl.run(f"{folder}/test.py:Task", clients=3, rounds=1).weights["w"][0])
steps = [load_user_task(f"{each}/test.py:Task").train.__globals__["Step"] for each in "ab"]
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(*(pool.apply(step(), (types.SimpleNamespace(value=1),)) for step in steps))
"""
    printed = output_of([sys.executable, "-c", program], tmp_path)
    assert printed.split() == ["4.0", "9.0", "4.0", "2", "3"]


def test_a_neighbour_comes_before_a_library_that_is_not_in_use(tmp_path):
    (tmp_path / "pytest.py").write_text("MINE = True")
    file = write_task(tmp_path, "test.py")
    file.write_text("from pytest import MINE\n" + file.read_text())
    assert trained(MODULE, "test.py:Task", tmp_path)["rounds_committed"] == 1


SERVICE = """
import asyncio, concurrent.futures, multiprocessing, pathlib, time
import joblib
from dppfl.cli.deployment._shared import serve

def train():
    forking = multiprocessing.get_context("fork")
    for _ in range(20):
        worker = forking.Process(target=time.sleep, args=(200,))
        worker.start()
        worker.terminate()
        worker.join()
        assert worker.exitcode == -15
    with forking.Pool(2) as pool:
        pool.apply_async(time.sleep, (200,))
    kept = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    kept.submit(abs, 1).result()
    joblib.Parallel(2)([joblib.delayed(abs)(1)])
    print("trained", flush=True)
    time.sleep(200)

serve(pathlib.Path(), lambda: asyncio.to_thread(train))
"""
KEEPS_A_POOL = """
import concurrent.futures, multiprocessing, time
import numpy as np

class Task:
    def initial_weights(self):
        return {"w": np.zeros(1)}

    def train(self, weights, context):
        pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        pool.submit(abs, 1).result()
        print("trained", flush=True)
        time.sleep(200)
"""


def stopped_after_training(command, folder, stop):
    """The exit code, once the process and all that it started have gone."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **options) as process:
        try:
            assert "trained\n" in process.stdout
            workers = psutil.Process(process.pid).children(recursive=True)
            assert workers
            process.send_signal(stop)
            process.wait(60)
            give_up = time.monotonic() + 60
            while any(map(is_alive, workers)):
                assert time.monotonic() < give_up, "a worker outlives its parent"
                time.sleep(0.05)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    return process.returncode


def is_alive(worker):
    try:
        return worker.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_only_its_own_sigterm_stops_an_agent(tmp_path):
    assert stopped_after_training([sys.executable, "-c", SERVICE], tmp_path, signal.SIGTERM) == 0


def test_no_fork_keeps_the_folder_of_a_killed_run(tmp_path):
    (tmp_path / "task.py").write_text(KEEPS_A_POOL)
    command = [*MODULE, "run", "--task", "task.py:Task", "--clients", "3"]
    assert stopped_after_training(command, tmp_path, signal.SIGKILL) == -signal.SIGKILL


COUNTS_ITS_CALLS = """
import torch, dppfl

class Counter:
    calls = 0

def fit(model, data, context):
    model.counter.calls += 1
    model.bias.data += model.counter.calls

def make():
    def model():
        layer = torch.nn.Linear(1, 2)
        layer.bias.data.zero_()
        layer.counter = Counter()
        return layer

    return dppfl.TorchTask(model, lambda client: [(torch.zeros(1), 0)], fit=fit)
"""


def test_a_task_files_classes_are_not_taken_for_dppfls_own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "task.py").write_text(COUNTS_ITS_CALLS)
    result = dppfl.run(f"{tmp_path}/task.py:make", clients=3, rounds=1, out=tmp_path / "run")
    assert result.weights["bias"].tolist() == [1, 1]


def test_several_threads_can_import_one_task_file(tmp_path):
    def late_import(delay):
        time.sleep(delay)
        return import_task_file(file).DONE

    file = tmp_path / "slow.py"
    file.write_text("import time\ntime.sleep(0.2)\nDONE = True\n")
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(late_import, (0, 0.05, 0.1)))
