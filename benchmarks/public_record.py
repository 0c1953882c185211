"""What anyone can read in a run's public folder."""

import numpy as np

from dppfl.audit.folder import FolderAudit
from dppfl.protocol.model import Model
from dppfl.protocol.secure_sum.vectors import read_whole
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder


def audited_rounds(folder):
    """The genesis, and then each round."""
    rounds = []
    verdict = FolderAudit(folder=RunFolder(folder), on_round=rounds.append, recompute=False).run()
    assert verdict.failure is None, verdict.failure
    return rounds


def published_models(folder):
    """The first model and each committed one, flat, with the indices of the clients counted."""
    vectors = VectorFolder(RunFolder(folder).vectors)
    for each in audited_rounds(folder):
        state, counted = each.state, each.record.counted if each.record else ()
        if counted or each.number == 0:
            model = Model(state.layout, read_whole(vectors, state.standing.model))
            yield np.concatenate(model.flat), [state.roster.parties[name].index for name in counted]


def upload_size(sealed):
    """The bytes a parameter of each masked vector in an audited round."""
    [size] = {upload.size for upload in sealed.round.uploads.values()}
    return size / sealed.state.layout.parameters
