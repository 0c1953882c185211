"""The model that a run ends with, and the words for a run that has failed."""

from pathlib import Path

from dppfl.protocol.contract.state import State
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import VectorSource, read_whole
from dppfl.report.crowds import why_it_stopped
from dppfl.report.words import plural
from dppfl.runtime.task.frozen_weights import Tensors
from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.reasons import Ending, HaltReason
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


def why_it_failed(state: State) -> str:
    standing, record = state.standing, state.record
    assert standing.ending is not None
    cause = why_it_stopped(state) or f"{standing.ending.words}."
    if standing.ending is Ending.TOO_MANY_SKIPS and record and record.skip_reason:
        skips, reason = standing.skips_in_a_row, record.skip_reason.words
        cause = f"{skips} rounds in a row were skipped ({reason})."
        # Abandoned rounds, and the skips that count for nothing, may lie between them.
        if skips == 1 or skips != record.number - standing.model.round:
            cause = f"it skipped {plural(skips, 'round')} without a commit ({reason})."
    done = f"{standing.committed} of {standing.rounds} rounds committed"
    return f"the run stopped with {done}: {cause}"


def why_it_halted(state: State) -> str:
    halt = state.round.halt
    assert halt is not None
    if halt is HaltReason.HOLDERS_DISAGREE:
        return halt.words
    if state.round.proves:
        return f"{halt.words}, though every upload was proved: a member's mask sum is wrong"
    return f"{halt.words}: an upload or a mask sum is wrong, and without proofs nobody is named"
