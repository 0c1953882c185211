"""Models as safetensors files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from dppfl.protocol.model import Model, numpy_dtype
from dppfl.schemas.errors import InputError
from dppfl.schemas.task import Weights
from dppfl.storage.files import move_into_place, unfinished_path

METADATA_KEY = "dppfl"


def save_model(
    path: Path, model: Model, metadata: str, frozen: Mapping[str, NDArray[Any]] | None = None
) -> None:
    tensors = dict(frozen or {})
    for tensor, flat in zip(model.layout.tensors, model.flat, strict=True):
        tensors[tensor.name] = flat.reshape(tensor.shape)
    save_weights(path, tensors, metadata)


def save_weights(path: Path, weights: Mapping[str, NDArray[Any]], metadata: str = "") -> None:
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in weights.items()}
    try:
        save_file(tensors, unfinished_path(path), {METADATA_KEY: metadata} if metadata else None)
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    unfinished_path(path).chmod(0o644)
    move_into_place(path)


def load_metadata(path: Path) -> str:
    try:
        with safe_open(path, framework="numpy") as file:
            return str((file.metadata() or {}).get(METADATA_KEY, ""))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from None


def load_weights(path: Path) -> Weights:
    numpy_dtype("bfloat16")  # Teaches NumPy the type, in case the file holds it.
    try:
        return load_file(path)
    except (OSError, SafetensorError, TypeError, ValueError) as error:
        raise InputError(f"cannot read {path} as a safetensors file: {error}") from None
