"""The model that a run ends with."""

from pathlib import Path

from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import VectorSource, read_whole
from dppfl.runtime.task.frozen_weights import Tensors
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.envelope import parse
from dppfl.storage.model_file import save_model


def save_result(path: Path, state: State, vectors: VectorSource, frozen: Tensors) -> Model:
    """No file is written for a run that committed no round."""
    model = Model(state.layout, read_whole(vectors, state.standing.result))
    if state.standing.committed:
        save_model(path, model, state.charter.metadata, frozen)
    return model


def require_moved(state: State, genesis: bytes) -> None:
    """Rounds that all commit can still have learnt nothing."""
    if state.standing.model.digest == parse(genesis).payload.model.digest:
        cause = "train() changes nothing, or trains a copy that it does not return"
        if state.rules.cohort_size:
            cause = f"the cohort gate has rejected every cohort, or {cause}"
        raise RunError(
            f"nothing was learnt: no weight has moved in {state.standing.committed} rounds: {cause}"
        )
