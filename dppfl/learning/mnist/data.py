"""MNIST's images: the bundled sample, a folder of IDX files, or a checked download."""

import gzip
import hashlib
import http.client
import io
import math
import os
import struct
import urllib.request
import zlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dppfl.schemas.errors import InputError, RunError

SIDE = 28
CLASSES = 10
MAX_FILE_BYTES = 2**30
DOWNLOAD_TIMEOUT_SECONDS = 60

# Of the uncompressed bytes, since mirrors compress differently. In the order of Digits' fields.
SHA256 = {
    "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
}


@dataclass(frozen=True)
class Digits:
    train_images: NDArray[np.uint8]
    train_labels: NDArray[np.uint8]
    test_images: NDArray[np.uint8]
    test_labels: NDArray[np.uint8]


def read_sample() -> Digits:
    """Every eighth training image and every fifth test image; mnist_sample.md has the credit."""
    with (
        files(__package__).joinpath("mnist_sample.npz").open("rb") as file,
        np.load(file) as sample,
    ):
        return Digits(**sample)


def read_folder(folder: Path) -> Digits:
    if not folder.is_dir():
        raise InputError(f"`data` must be a folder of MNIST's IDX files, and {folder} is none")
    arrays = []
    for name in SHA256:
        if (path := _find(folder, name)) is None:
            raise InputError(f"{folder} has no {name} or {name}.gz; --download fetches it")
        arrays.append(_read_idx(path, (SIDE, SIDE) if "images" in name else ()))
    for part, images, labels in zip(("training", "test"), arrays[::2], arrays[1::2], strict=True):
        if len(images) != len(labels) or not len(labels):
            raise InputError(f"{folder} has {len(images)} {part} images and {len(labels)} labels")
        if labels.max() >= CLASSES:
            raise InputError(f"{folder} has a {part} label {labels.max()}, which is not a digit")
    return Digits(*arrays)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dppfl" / "mnist"


def download(folder: Path, mirror: str) -> None:
    """Fetch the files that the folder lacks. A file appears only whole and verified."""
    for name, checksum in SHA256.items():
        if _find(folder, name) is not None:
            continue
        url = f"{mirror.rstrip('/')}/{name}.gz"
        try:
            with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
                packed = response.read(MAX_FILE_BYTES)
            with gzip.open(io.BytesIO(packed)) as file:
                if hashlib.sha256(file.read(MAX_FILE_BYTES)).hexdigest() != checksum:
                    raise RunError(f"{url} does not have MNIST's checksum, and was not kept")
            folder.mkdir(parents=True, exist_ok=True)
            partial = folder / f".{name}.{os.getpid()}"
            partial.write_bytes(packed)
            partial.replace(folder / f"{name}.gz")
        except (OSError, EOFError, zlib.error, http.client.HTTPException) as error:
            raise RunError(
                f"could not download {url} to {folder}: {error}. Set `mnist.mirror`, "
                "or point --data at a folder that has the files"
            ) from error


def _find(folder: Path, name: str) -> Path | None:
    """Also finds torchvision's layout, and the dotted names that the original archives hold."""
    candidates = (
        folder / place / f"{spelling}{suffix}"
        for place in ("", "raw", "MNIST/raw")
        for spelling in (name, name.replace("-idx", ".idx"))
        for suffix in ("", ".gz")
    )
    return next((path for path in candidates if path.is_file()), None)


def _read_idx(path: Path, item_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    dimensions = 1 + len(item_shape)
    header = struct.Struct(f">4s{dimensions}I")
    if len(content) < header.size or content[:4] != bytes([0, 0, 8, dimensions]):
        raise InputError(f"{path} is not an IDX file of {'images' if item_shape else 'labels'}")
    _, *shape = header.unpack_from(content)
    if tuple(shape[1:]) != item_shape:
        raise InputError(f"{path} has images of {shape[1]} by {shape[2]} pixels, not {SIDE}")
    if len(content) - header.size != math.prod(shape):
        raise InputError(f"{path} is damaged: it does not hold the {shape[0]:,} items it declares")
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
