"""The built-in task: MNIST, dealt out to the clients."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import SGD, AdamW
from torch.utils.data import TensorDataset

from dppfl.learning.mnist.data import Digits, cache_folder, download, read_folder, read_sample
from dppfl.learning.mnist.models import PIXEL_DEVIATION, PIXEL_MEAN, cnn_step, make_cnn, make_mlp
from dppfl.learning.splits import Indices, dirichlet_split, iid_split
from dppfl.learning.torch.data.batches import Data
from dppfl.learning.torch.task import TorchTask
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.task import MnistSettings, TaskSettings
from dppfl.schemas.task import Context, Weights

MIN_IMAGES_PER_CLIENT = 2
# With fewer images than this, one epoch is too few steps to be worth a round.
FEW_IMAGES_PER_CLIENT = 1000


class MnistTask(TorchTask):
    """Validation and holdout images come out of the training set; test images steer nothing."""

    def __init__(
        self, digits: Digits, source: str, settings: TaskSettings, *, clients: int, seed: int
    ) -> None:
        mnist = settings.mnist
        validation, holdout, shares = _deal(digits.train_labels, mnist, clients, seed)

        def training_images(rows: Indices) -> TensorDataset:
            return _dataset(digits.train_images[rows], digits.train_labels[rows])

        dealt = sum(map(len, shares))
        self._is_small = mnist.model == "mlp"
        self._description = (
            f"{mnist.model.upper()} on {source}: {dealt:,} training images "
            f"({mnist.split} split), {len(digits.test_labels):,} test images"
        )
        super().__init__(
            make_mlp if mnist.model == "mlp" else make_cnn,
            lambda client: training_images(shares[client]),
            training_images(validation),
            test=_dataset(digits.test_images, digits.test_labels),
            holdout=training_images(holdout) if len(holdout) else None,
            seed=seed,
            **_training_options(settings, dealt, clients),
        )

    def describe(self) -> str:
        return self._description + self._describe_privacy()

    def train(self, weights: Weights, context: Context) -> Weights:
        with self._threads():
            return super().train(weights, context)

    def _score(self, weights: Weights, data: Data | None) -> float | None:
        with self._threads():
            return super()._score(weights, data)

    @contextmanager
    def _threads(self) -> Iterator[None]:
        """The MLP's steps are too short to share out: threads would mostly wait for each other."""
        threads = torch.get_num_threads()
        torch.set_num_threads(1 if self._is_small else threads)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def load_mnist_task(settings: TaskSettings, *, clients: int, seed: int) -> MnistTask:
    if settings.data is None and not settings.download:
        digits = read_sample()
        source = "the bundled sample of MNIST (LeCun, Cortes and Burges; --download fetches it all)"
    else:
        folder = cache_folder() if settings.data is None else Path(settings.data)
        if settings.download:
            download(folder, settings.mnist.mirror)
        digits, source = read_folder(folder), "MNIST"
    return MnistTask(digits, source, settings, clients=clients, seed=seed)


def _deal(
    labels: NDArray[np.uint8], mnist: MnistSettings, clients: int, seed: int
) -> tuple[Indices, Indices, list[Indices]]:
    """The rows for validation, for the holdout, and for each client."""
    rng = np.random.default_rng(seed)
    usual = max(1, min(1000, len(labels) // 15))
    set_aside = [mnist.validation or usual, usual if mnist.holdout is None else mnist.holdout]
    validation, holdout, dealt = np.split(rng.permutation(len(labels)), np.cumsum(set_aside))
    if len(dealt) < clients * MIN_IMAGES_PER_CLIENT:
        raise InputError(
            f"`clients` is {clients}, but only {len(dealt):,} training images are left after "
            f"`mnist.validation` and `mnist.holdout`, and each client needs {MIN_IMAGES_PER_CLIENT}"
        )
    if mnist.split == "iid":
        shares = iid_split(len(dealt), clients, rng)
    else:
        shares = dirichlet_split(
            labels[dealt], clients, mnist.alpha, rng, at_least=MIN_IMAGES_PER_CLIENT
        )
    return validation, holdout, [dealt[share] for share in shares]


def _training_options(settings: TaskSettings, images: int, clients: int) -> dict[str, Any]:
    mnist = settings.mnist
    options: dict[str, Any]
    if mnist.training == "gradient":
        options = {"optimizer": partial(SGD, lr=0.1), "batch_size": images}
    elif settings.privacy is not None:
        # Clipping makes steps short, so the rate is as high as the noise allows.
        rate = min(4.0, settings.privacy.epsilon)
        options = {"optimizer": partial(SGD, lr=rate), "batch_size": 256}
    elif mnist.model == "cnn":
        options = {
            "optimizer": partial(AdamW, lr=0.002, betas=(0.9, 0.99), weight_decay=0.1, fused=True),
            "schedule": "cosine",
            "step": partial(cnn_step, bfloat16=mnist.bfloat16),
        }
    else:
        options = {
            "optimizer": partial(SGD, lr=0.05, momentum=0.9, fused=True),
            "epochs": 3 if images / clients < FEW_IMAGES_PER_CLIENT and not mnist.steps else 1,
        }
    chosen = {
        name: value
        for name in ("epochs", "steps", "batch_size", "learning_rate", "schedule")
        if (value := getattr(mnist, name)) is not None
    }
    return options | chosen


def _dataset(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> TensorDataset:
    pixels = torch.from_numpy(images.astype(np.float32)).unsqueeze(1)
    pixels.div_(255).sub_(PIXEL_MEAN).div_(PIXEL_DEVIATION)
    return TensorDataset(pixels, torch.from_numpy(labels.astype(np.int64)))
