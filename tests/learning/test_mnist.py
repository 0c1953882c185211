import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import msgspec
import numpy as np
import pytest
import torch
from learning_support import average_rounds, context, same_weights

from dppfl.learning.load import load_task
from dppfl.learning.mnist import data as mnist_data
from dppfl.learning.mnist.models import make_mlp
from dppfl.learning.splits import dirichlet_split
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.task import TaskSettings

SAMPLE = mnist_data.read_sample()
ARRAYS = dict(zip(mnist_data.SHA256, (each[:90] for each in vars(SAMPLE).values()), strict=True))
TRAIN_IMAGES, TRAIN_LABELS = list(ARRAYS)[:2]


def task_for(clients=20, seed=0, **settings):
    return load_task(msgspec.convert(settings, TaskSettings), clients=clients, seed=seed)


def idx(array):
    return struct.pack(f">xxBB{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "idx").mkdir()
    for name, array in ARRAYS.items():
        (tmp_path / "idx" / f"{name}.gz").write_bytes(gzip.compress(idx(array)))
    return tmp_path / "idx"


@pytest.fixture
def mirror(folder, monkeypatch):
    for name, array in ARRAYS.items():
        monkeypatch.setitem(mnist_data.SHA256, name, hashlib.sha256(idx(array)).hexdigest())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield {"mirror": f"http://127.0.0.1:{server.server_port}/"}
        server.shutdown()


def test_the_default_task_passes_90_percent_and_credits_the_sample():
    task = task_for()
    assert "sample" in task.describe() and "LeCun" in task.describe()
    assert task.test_score(average_rounds(task, clients=15, rounds=8)) > 0.91


@pytest.mark.parametrize("split", ["iid", "dirichlet"])
def test_no_image_serves_two_purposes(split):
    task = task_for(mnist={"split": split})
    parts = [task._validation, task._holdout, task._test, *map(task.client_dataset, range(20))]
    images = [image.numpy().tobytes() for part in parts for image in part.tensors[0]]
    assert len(set(images)) == len(images) == 9500


def test_a_smaller_alpha_makes_clients_differ_more_and_leaves_none_empty():
    def largest_class(alpha):
        rng = np.random.default_rng(0)
        shares = dirichlet_split(SAMPLE.train_labels, 50, alpha, rng, at_least=2)
        assert min(map(len, shares)) >= 2
        counts = [np.bincount(SAMPLE.train_labels[rows]) for rows in shares]
        return sum(each.max() for each in counts) / len(SAMPLE.train_labels)

    assert largest_class(0.01) > 0.8 > largest_class(0.5) > 0.2 > largest_class(1000)


def test_the_seed_fixes_data_and_model():
    first, again, other = (average_rounds(task_for(seed=seed), rounds=1) for seed in (1, 1, 2))
    assert same_weights(first, again)
    assert not same_weights(first, other)


def test_the_papers_step_is_the_gradient_of_the_mean_loss():
    task = task_for(mnist={"training": "gradient", "learning_rate": 0.3, "split": "dirichlet"})
    model, start = make_mlp(), task.initial_weights()
    model.load_state_dict({name: torch.tensor(array) for name, array in start.items()})
    images, labels = task.client_dataset(4).tensors
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    trained = task.train(task.initial_weights(), context(4))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(trained[name] - start[name], -0.3 * parameter.grad, atol=1e-6)


def test_the_cnn_learns():
    task = task_for(clients=4, mnist={"model": "cnn"})
    assert task.evaluate(average_rounds(task, clients=1, rounds=2)) > 0.85


def test_privacy_applies_to_the_mlp_and_refuses_the_cnn(tmp_path):
    budget = {"epsilon": 8, "delta": 1e-5}
    task, now = task_for(privacy=budget), context(private_folder=tmp_path)
    task.train(task.initial_weights(), now)
    assert task.privacy_spent(now) == (pytest.approx(8), 1e-5)
    with pytest.raises(InputError, match="BatchNorm"):
        task_for(privacy=budget, mnist={"model": "cnn"})


@pytest.mark.parametrize("place", ["", "MNIST/raw"])
@pytest.mark.parametrize("dot", ["-", "."])
def test_unpacked_files_read_like_packed_ones(tmp_path, folder, place, dot):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    for name, array in ARRAYS.items():
        (tmp_path / place / name.replace("-idx", f"{dot}idx")).write_bytes(idx(array))
    for source in (tmp_path, folder):
        read = vars(mnist_data.read_folder(source)).values()
        assert all(map(np.array_equal, read, ARRAYS.values()))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (TRAIN_IMAGES, idx(ARRAYS[TRAIN_IMAGES])[:-1], "damaged"),
        (TRAIN_IMAGES, b"<html>", "not an IDX file of images"),
        (TRAIN_IMAGES, idx(np.zeros((90, 32, 32), np.uint8)), "32 by 32"),
        (TRAIN_LABELS, idx(ARRAYS[TRAIN_LABELS][:80]), "90 training images and 80 labels"),
        (TRAIN_LABELS, idx(np.full(90, 26, np.uint8)), "label 26"),
        (f"{TRAIN_LABELS}.gz", gzip.compress(b"x" * 99, mtime=0)[:-9], "cannot read"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        task_for(data=str(folder))


def test_missing_data_is_named(tmp_path):
    with pytest.raises(InputError, match=f"no {TRAIN_IMAGES}"):
        task_for(data=str(tmp_path))
    with pytest.raises(InputError, match="must be a folder"):
        task_for(data=str(tmp_path / "nowhere"))


def test_files_are_downloaded_once(tmp_path, folder, mirror, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert "90 test images" in task_for(download=True, mnist=mirror).describe()
    assert len(list((tmp_path / "cache/dppfl/mnist").iterdir())) == 4
    for file in folder.iterdir():
        file.unlink()
    assert "90 test images" in task_for(download=True, mnist=mirror).describe()


@pytest.mark.parametrize(
    ("served", "message"),
    [(gzip.compress(b"other", mtime=0), "checksum"), (b"<html>", "gzip"), (None, "404")],
    ids=range(3),
)
def test_a_wrong_download_is_not_kept(tmp_path, folder, mirror, served, message):
    file = folder / f"{TRAIN_LABELS}.gz"
    file.write_bytes(served) if served else file.unlink()
    with pytest.raises(RunError, match=message):
        task_for(data=str(tmp_path / "data"), download=True, mnist=mirror)
    assert [each.name for each in (tmp_path / "data").iterdir()] == [f"{TRAIN_IMAGES}.gz"]


@pytest.mark.parametrize(
    ("mnist", "name"),
    [
        ({"model": "rnn"}, "model"),
        ({"alpha": 0}, "alpha"),
        ({"alpha": 0.1}, "dirichlet"),
        ({"learning_rate": float("inf")}, "learning_rate"),
        ({"learning_rate": float("nan")}, "learning_rate"),
        ({"epoch": 2}, "epoch"),
        ({"training": "gradient", "epochs": 2}, "epochs"),
        ({"bfloat16": True}, "bfloat16"),
        ({"validation": 7400}, "mnist.validation"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(mnist, name):
    with pytest.raises((msgspec.ValidationError, InputError), match=name):
        task_for(mnist=mnist)
