"""Clients that misbehave. Tamperers break the protocol; poisoners keep it, and send harm."""

import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from grouping_alone import SPOILT_BYTES
from msgspec.structs import replace as replace_fields

from dppfl.agents.base import Publish
from dppfl.agents.client import Client
from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.runtime import agent_factory
from dppfl.schemas.wire.events import Announcement, Upload


class FalseCommitment(Client):
    """Commits to other seeds than those that it puts in escrow."""

    fault = "bad_commitment"

    def _sign(self, payload, wave=None):
        if isinstance(payload, Announcement):
            payload = replace_fields(payload, commitment=os.urandom(32))
        return super()._sign(payload, wave)


class _ChangesItsMasking(Client):
    def step(self, given, now):
        effects = super().step(given, now)
        return [self._changed(each) if isinstance(each, MaskUpdate) else each for each in effects]


@dataclass(frozen=True, repr=False)
class _MaskAndSpoil(MaskUpdate):
    def run(self, workspace):
        vector = super().run(workspace)
        with workspace.vectors.paths[-1].open("r+b") as file:
            file.write(bytes(SPOILT_BYTES))
        return vector


class CorruptUpload(_ChangesItsMasking):
    """Delivers other bytes than those whose digests it signs."""

    fault = "bad_upload"

    def _changed(self, job):
        return _MaskAndSpoil(**vars(job))


class WrongMask(_ChangesItsMasking):
    """Signs a vector with a mask that nobody holds. Only a proof can tell whose it is."""

    def _changed(self, job):
        return replace(job, added=(*job.added, os.urandom(32)))


class ReplayedUpload(Client):
    """Uploads honestly once, and from the next round on signs that same upload again."""

    fault = "replayed_upload"
    _first = None

    def _sign(self, payload, wave=None):
        if isinstance(payload, Upload):
            self._first = self._first or payload
            payload = self._first if self._first.vector.round < payload.vector.round else payload
        return super()._sign(payload, wave)


class ForgedSender(Client):
    """Sends its upload in the name of the client before it, whose key it lacks."""

    fault = "forged_sender"

    def _publish(self, payload, wave=None):
        if not isinstance(payload, Upload):
            return super()._publish(payload, wave)
        now, clients = self.state.round, self.state.clients
        victim = clients[clients.index(self.name) - 1]
        announcement = now.entrants[victim].announcement if victim in now.entrants else bytes(32)
        forged = replace(self.signer, name=victim).sign(
            Upload(announcement, replace_fields(payload.vector, owner=victim)),
            round=now.number,
            wave=now.wave,
            sent_ms=self.now.unix_ms,
        )
        return self._effects.append(Publish(forged))


TAMPERERS = {
    "false commitment": FalseCommitment,
    "corrupt upload": CorruptUpload,
    "replayed upload": ReplayedUpload,
    "forged sender": ForgedSender,
}


@contextmanager
def played_by(agents):
    """In runs inside this block, these classes play the clients with these indices."""
    by_name = {f"client-{index}": agent for index, agent in agents.items()}

    def make_client(signer, *arguments):
        return by_name.get(signer.name, Client)(signer, *arguments)

    with patch.object(agent_factory, "Client", make_client):
        yield


def scaled(factor):
    def train(task, weights, context):
        trained = task.train({name: array.copy() for name, array in weights.items()}, context)
        return {name: old + factor * (trained[name] - old) for name, old in weights.items()}

    return train


def flipped_labels(task, weights, context):
    """Trains with 9 − y for each label y."""
    _, labels = task.client_dataset(context.client).tensors
    labels.copy_(9 - labels)
    try:
        return task.train(weights, context)
    finally:
        labels.copy_(9 - labels)


def noise(task, weights, context):
    random = np.random.default_rng(context.seed)
    return {
        name: old + random.standard_normal(old.shape, old.dtype) for name, old in weights.items()
    }


POISONS = {
    "scaled × 100": scaled(100),
    "flipped × −4": scaled(-4),
    "flipped labels": flipped_labels,
    "noise, σ = 1": noise,
}


class Poisoned:
    """The task, with `poison` in place of some clients' training."""

    def __init__(self, task, poison, clients):
        self._task, self._poison, self._clients = task, poison, clients
        self.initial_weights = task.initial_weights
        self.holdout_score, self.test_score = task.holdout_score, task.test_score

    def train(self, weights, context):
        if context.client in self._clients:
            return self._poison(self._task, weights, context)
        return self._task.train(weights, context)
