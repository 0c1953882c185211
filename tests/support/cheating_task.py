"""A task file with which three clients corrupt their own agents' processes, in every round."""

import os

import numpy as np
from msgspec.structs import replace

from dppfl.agents.jobs import task_jobs, vector_jobs
from dppfl.protocol.secure_sum.proofs import ProofScope

SIZE = 256**2  # So a change of just under 1 to each weight is announced as a length of 256.


def change_of(client):
    """Exact in float32, and different for each set of clients."""
    change = np.full(SIZE, 0.875, np.float32)
    change[client::16] = 1
    return change


def mask_wrongly():
    write = vector_jobs.write_masked

    def with_another_stream(*arguments, added, **others):
        return write(*arguments, added=(*added, os.urandom(32)), **others)

    vector_jobs.write_masked = with_another_stream


def spoil_a_zero_coordinate():
    write = vector_jobs.write_masked

    def spoiling(writer, field, *arguments, **others):
        write_chunk = writer.write

        def spoil(chunk, words):
            if chunk == writer.chunks - 1:
                words[-1] = (int(words[-1]) + 1) % field.prime
            write_chunk(chunk, words)

        writer.write = spoil
        return write(writer, field, *arguments, **others)

    vector_jobs.write_masked = spoiling


def understate_the_length():
    """It announces 256, and proves against a bound that its update does meet."""
    measure, prove = task_jobs.sizes_of, ProofScope.prove
    task_jobs.sizes_of = lambda *models, **how: (replace(measure(*models, **how)[0], length=16),)
    ProofScope.prove = lambda scope, field, sketched, bounds, seeds: prove(
        scope, field, sketched, [4 * bound for bound in bounds], seeds
    )


WRONG_MASK, WRONG_ZERO, TOO_LONG = 1, 4, 7


class Cheating:
    def __init__(self):
        self._cheats = {
            WRONG_MASK: mask_wrongly,
            WRONG_ZERO: spoil_a_zero_coordinate,
            TOO_LONG: understate_the_length,
        }

    def initial_weights(self):
        return {"w": np.zeros(SIZE, np.float32)}

    def train(self, weights, context):
        if cheat := self._cheats.pop(context.client, None):
            cheat()
        return {
            "w": weights["w"] + (3 if context.client == TOO_LONG else change_of(context.client))
        }
