import subprocess
import sys

import msgspec
import pytest

from dppfl.learning.load import load_task, prepare_task
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.task import TaskSettings

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from neighbour_of_a_task import SIZE

@dataclass
class Plain:
    clients: int = -1
    def initial_weights(self):
        return {"size": SIZE}
    def train(self, weights, context):
        return weights

instance = Plain()
number = 3

def factory(seed, client, data, metadata="none"):
    return Plain((seed, client, data, metadata))

def needy(folder):
    return Plain()

def broken():
    return {}["key"]

def torch_task():
    import torch
    from dppfl.learning.torch.task import TorchTask
    def rows(client):
        return [(torch.zeros(2), 0)] * [5, 0][client]
    return TorchTask(lambda: torch.nn.Linear(2, 2), rows)
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_a_task.py").write_text("SIZE = 7")
    (tmp_path / "my task.py").write_text(SOURCE)
    return tmp_path / "my task.py"


def load(client=None, metadata=None, **settings):
    settings = msgspec.convert(settings, TaskSettings)
    return load_task(settings, clients=5, seed=9, client=client, metadata=metadata)


def test_an_instance_a_class_and_a_factory_are_all_tasks(file):
    assert load(task=f"{file}:instance").initial_weights() == {"size": 7}
    assert load(task=f"{file}:Plain").clients == 5
    assert load(task=f"{file}:factory", data="d").clients == (9, None, "d", "none")
    assert load(2, "m", task=f"{file}:factory", data="d").clients == (9, 2, "d", "m")


@pytest.mark.parametrize(
    ("name", "more", "message"),
    [
        ("", {}, "FILE.py:NAME"),
        (":Plane", {}, "no 'Plane'; it defines the task Plain, instance"),
        (":number", {}, "int has no initial_weights or train method"),
        (":needy", {}, "needs an argument 'folder'"),
        (":factory", {}, "needs `data`"),
        (":broken", {}, r"(?s)in broken.*KeyError"),
        (":instance", {"data": "d"}, "would ignore it"),
        (":instance", {"csv": "rows.csv"}, "`csv` cannot be combined with `task`"),
        (":instance", {"mnist": {"epochs": 2}}, "`mnist` cannot be combined with `task`"),
        (":instance", {"privacy": {"epsilon": 1, "delta": 1e-5}}, "`privacy` needs a TorchTask"),
    ],
)
def test_a_wrong_task_is_refused_with_the_cause(file, name, more, message):
    with pytest.raises(InputError, match=message):
        load(task=f"{file}{name}", **more)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "does not exist"),
        ("def f(:", "SyntaxError"),
        ("\nimport not_installed", r"(?s)line 2.*not_installed"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_file_that_fails_to_import_shows_the_users_own_frames(file, source, message):
    file.write_text(source) if source else file.unlink()
    with pytest.raises(InputError, match=message) as refusal:
        load(task=f"{file}:task")
    assert "user_task.py" not in str(refusal.value)


def test_only_local_clients_data_is_opened_and_it_is_checked_at_once(file):
    task = load(client=0, task=f"{file}:torch_task")
    with pytest.raises(InputError, match=r"client_dataset\(1\)` is empty"):
        prepare_task(task, TaskSettings(), range(2))
    with pytest.raises(InputError, match=r"(?s)client 2 cannot start.*IndexError"):
        load(client=2, task=f"{file}:torch_task")


def test_a_numpy_task_does_not_import_torch(file):
    program = f"""
import sys
from dppfl.learning.load import TaskSettings, load_task
load_task(TaskSettings(task={f"{file}:instance"!r}), clients=3, seed=0)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
