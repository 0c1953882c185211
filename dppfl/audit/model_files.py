"""Checking a run's model file against the ledger, and writing out the model of any round."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from dppfl.audit.log_files import StoredVectors
from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model, frozen_digest, numpy_dtype
from dppfl.protocol.secure_sum.vectors import VectorError, VectorWriter, read_whole, write_whole
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.task import Weights
from dppfl.schemas.wire.primitives import VectorRef
from dppfl.storage.model_file import METADATA_KEY, load_weights, save_model
from dppfl.storage.run_folder import RunFolder


def model_file_problem(path: Path, state: State, ref: VectorRef) -> str | None:
    """How the file differs from that model, and from the genesis's frozen tensors and metadata."""
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            names = list(file.keys())
            if any(file.get_slice(name).get_dtype() == "BF16" for name in names):
                numpy_dtype("bfloat16")  # Teaching NumPy the type takes longer than a small audit.
            weights = {name: file.get_tensor(name) for name in names}
    except (SafetensorError, AttributeError, TypeError, ValueError) as error:
        return f"it is not a sound safetensors file ({error!s:.200})"
    for tensor in state.layout.tensors:
        found = weights.get(tensor.name)
        if found is None or (found.dtype.name, found.shape) != (tensor.dtype, tensor.shape):
            return f"it lacks the {tensor.dtype} tensor {tensor.name!r:.80} of shape {tensor.shape}"
    digests = VectorWriter(ref.round, ref.owner, ref.size)
    if write_whole(digests, Model.of(state.layout, weights).data) != ref:
        return f"its weights are not those that round {ref.round} committed"
    if frozen_digest(_frozen(weights, state)) != state.charter.frozen:
        return "its frozen tensors are not those that the genesis names"
    if metadata != ({METADATA_KEY: state.charter.metadata} if state.charter.metadata else {}):
        return "its metadata is not that of the genesis"
    return None


def _frozen(weights: Weights, state: State) -> Weights:
    trained = {tensor.name for tensor in state.layout.tensors}
    return {name: tensor for name, tensor in weights.items() if name not in trained}


def write_round_model(folder: RunFolder, state: State, target: Path) -> bool:
    """Save the model that `state` holds. False if its frozen tensors could not be added.

    Frozen tensors never travel, so only the run's own model file can supply them.
    """
    ref, vectors = state.standing.model, StoredVectors(folder.vectors)
    if not vectors.has(ref):
        raise InputError(f"the model of round {ref.round} is not in the log: pruned, or lost")
    try:
        model = Model(state.layout, read_whole(vectors, ref))
    except VectorError as error:
        raise RunError(str(error)) from None
    frozen: Weights = {}
    if state.charter.frozen and folder.model.is_file():
        frozen = _frozen(load_weights(folder.model), state)
    whole = frozen_digest(frozen) == state.charter.frozen
    try:
        save_model(target, model, state.charter.metadata, frozen if whole else None)
    except ValueError as error:  # An empty tensor may claim a shape that NumPy cannot hold.
        raise InputError(f"cannot write {target}: {error}") from None
    return whole
