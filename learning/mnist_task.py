"""The built-in task: MNIST, dealt out to the clients."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from dppfl.learning import mnist_data
from dppfl.learning.mnist_data import Digits
from dppfl.learning.mnist_models import make_mlp
from dppfl.learning.splits import dirichlet_split, iid_split
from dppfl.learning.torch_task import TorchTask
from dppfl.schemas.errors import InputError
from dppfl.schemas.task_settings import MnistSettings, TaskSettings

PIXEL_MEAN, PIXEL_DEVIATION = 0.1307, 0.3081
MIN_IMAGES_PER_CLIENT = 2


class MnistTask(TorchTask):
    """Validation and holdout images come out of the training set; test images steer nothing."""

    def __init__(
        self, digits: Digits, source: str, settings: MnistSettings, *, clients: int, seed: int
    ) -> None:
        self._digits = digits
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(digits.train_labels))
        usual = max(1, min(1000, len(order) // 15))
        sizes = [
            settings.validation or usual,
            usual if settings.holdout is None else settings.holdout,
        ]
        validation, holdout, dealt = np.split(order, np.cumsum(sizes))
        if len(dealt) < clients * MIN_IMAGES_PER_CLIENT:
            raise InputError(
                f"`clients` is {clients}, but {source} leaves only {len(dealt):,} training images "
                f"after `mnist.validation` and `mnist.holdout`; each needs {MIN_IMAGES_PER_CLIENT}"
            )
        if settings.split == "iid":
            shares = iid_split(len(dealt), clients, rng)
        else:
            labels = digits.train_labels[dealt]
            shares = dirichlet_split(
                labels, clients, settings.alpha, rng, at_least=MIN_IMAGES_PER_CLIENT
            )
        self._rows = [dealt[share] for share in shares]
        self._description = (
            f"{settings.model.upper()} on {source}: {len(dealt):,} training images "
            f"({settings.split} split), {len(digits.test_labels):,} test images"
        )
        gradient = settings.training == "gradient"
        super().__init__(
            make_mlp,
            self.client_dataset,
            self._training_images(validation),
            test=_dataset(digits.test_images, digits.test_labels),
            holdout=self._training_images(holdout) if len(holdout) else None,
            epochs=1 if gradient else settings.epochs or (3 if len(dealt) / clients < 1000 else 1),
            batch_size=len(dealt) if gradient else settings.batch_size or 32,
            optimizer=partial(
                torch.optim.SGD,
                lr=settings.learning_rate or (0.2 if gradient else 0.05),
                momentum=0 if gradient else 0.9,
            ),
            seed=seed,
        )

    def client_dataset(self, client: int) -> TensorDataset:
        return self._training_images(self._rows[client])

    def describe(self) -> str:
        return self._description

    def _training_images(self, rows: NDArray[np.intp]) -> TensorDataset:
        return _dataset(self._digits.train_images[rows], self._digits.train_labels[rows])


def load_mnist_task(settings: TaskSettings, *, clients: int, seed: int) -> MnistTask:
    if settings.data is None and not settings.download:
        digits = mnist_data.read_sample()
        source = "the bundled sample of MNIST (LeCun, Cortes and Burges; --download fetches it all)"
    else:
        folder = mnist_data.cache_folder() if settings.data is None else Path(settings.data)
        if settings.download:
            mnist_data.download(folder, settings.mnist.mirror)
        digits, source = mnist_data.read_folder(folder), "MNIST"
    return MnistTask(digits, source, settings.mnist, clients=clients, seed=seed)


def _dataset(images: NDArray[np.uint8], labels: NDArray[np.uint8]) -> TensorDataset:
    pixels = torch.from_numpy(images.astype(np.float32)).unsqueeze(1)
    pixels.div_(255).sub_(PIXEL_MEAN).div_(PIXEL_DEVIATION)
    return TensorDataset(pixels, torch.from_numpy(labels.astype(np.int64)))
