"""Small real runs for the audit's tests and fuzzing, and ways to tamper with them."""

import dataclasses
import json
import shutil
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
from click.testing import CliRunner
from msgspec.structs import replace

import dppfl
from dppfl.agents.jobs.proof_jobs import Prove
from dppfl.agents.jobs.vector_jobs import MaskUpdate
from dppfl.audit.folder import FolderAudit
from dppfl.audit.log_files import LEDGER_FIRST
from dppfl.bus.disk import MAGIC, frame, read_records, topic_path
from dppfl.cli import main
from dppfl.protocol.contract.chain import NO_HEAD, link
from dppfl.runtime.local.folder import reopen
from dppfl.schemas.wire.envelope import parse
from dppfl.schemas.wire.events import Entry
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

PATIENT = {"silence": 60, "join": 60}
# No cohorts, no lengths and no proofs: a round has four decisions, and a majority is enough.
AS_RELEASED = {"crowd": 1, "field": "standard", "proofs": "never", "outlier_ratio": float("inf")}


class Drift:
    """Every client pulls the weights its own way."""

    def __init__(self, parameters=6):
        self.parameters = parameters

    def initial_weights(self):
        return {
            "weight": np.zeros(self.parameters, np.float32),
            "half": np.ones((2, 2), ml_dtypes.bfloat16),
            "steps": np.zeros((), np.int64),
        }

    def train(self, weights, context):
        weights["weight"] += np.float32(0.01 * (context.client + context.round))
        weights["steps"] += 1
        return weights

    def evaluate(self, weights):
        return float(np.tanh(abs(weights["weight"][0])))

    def frozen_weights(self):
        return {"backbone": np.arange(3, dtype=np.float32)}

    def metadata(self):
        return "drift"


class Held(Drift):
    """Client 2 trains in round 2 only once it is let go."""

    def __init__(self):
        super().__init__()
        self.waiting, self.released = threading.Event(), threading.Event()

    def train(self, weights, context):
        if (context.round, context.client) == (2, 2):
            self.waiting.set()
            self.released.wait(120)
        return super().train(weights, context)


def mask_wrongly(patch, client, rounds):
    """The client leaves one stream out of its mask."""
    honest = MaskUpdate.run

    def run(job, workspace):
        if job.client == client and job.state.round.number in rounds:
            job = dataclasses.replace(job, added=job.added[1:])
        return honest(job, workspace)

    patch.setattr(MaskUpdate, "run", run)


def prove_wrongly(patch, client, rounds):
    """The client's upload is sound, and its proof is made with other seeds."""
    honest = Prove.run

    def run(job, workspace):
        if job.client == client and job.state.round.number in rounds:
            job = dataclasses.replace(job, seeds=tuple(bytes(len(seed)) for seed in job.seeds))
        return honest(job, workspace)

    patch.setattr(Prove, "run", run)


def cli(*arguments):
    """Any exception but an exit is a traceback that a user would see."""
    return CliRunner().invoke(main, [str(each) for each in arguments], catch_exceptions=False)


def cli_json(*arguments):
    result = cli(*arguments, "--json")
    return result.exit_code, json.loads(result.stdout)


def contents(root):
    return {path: path.is_file() and path.read_bytes() for path in Path(root).rglob("*")}


class Run:
    """A run's folder, with every party's key."""

    def __init__(self, root, signers, result=None):
        self.root, self.signers, self.result = root, signers, result
        self.folder = RunFolder(root)
        self.vectors = VectorFolder(self.folder.vectors, durable=False)
        self.federation = signers["committer"].federation

    @classmethod
    def make(cls, root, task=None, **settings):
        settings = {"clients": 5, "rounds": 3} | settings
        result = dppfl.run(task or Drift(), out=str(root), progress=False, **settings)
        return cls.at(root, result)

    @classmethod
    def at(cls, root, result=None):
        return cls(root, reopen(RunFolder(root), None).signers, result)

    def copy(self, root):
        return Run(shutil.copytree(self.root, root), self.signers, self.result)

    def audit(self, **options):
        return FolderAudit(folder=self.folder, **options).run()

    def path(self, topic):
        return topic_path(self.folder.log, topic)

    def read(self, topic):
        return [record.value for record in read_records(self.path(topic), topic)]

    def write(self, topic, values):
        """With sound checksums, as someone who means to deceive would."""
        self.path(topic).write_bytes(MAGIC + b"".join(map(frame, values)))

    def records(self):
        return [(topic, raw) for topic in LEDGER_FIRST for raw in self.read(topic)]

    def events(self, kind, round=None):
        found = map(parse, self.read(kind.topic))
        return [e for e in found if type(e.payload) is kind and round in (None, e.round)]

    def decisions(self):
        return [parse(entry.payload.decision) for entry in self.events(Entry)]

    def height_of(self, kind, round):
        made = self.decisions()
        return next(h for h, e in enumerate(made) if (type(e.payload), e.round) == (kind, round))

    def cut_after(self, height, *orders):
        """The ledger up to this decision, and then these orders of the operator's."""
        signed = [self.signers[OPERATOR].sign(order, round=0, sent_ms=1) for order in orders]
        self.write(Topic.OPERATOR, [each.raw for each in signed])
        self.rewrite_ledger([*self.decisions()[: height + 1], *signed])

    def resigned(self, event, *, key_of=None, round=None, sent_ms=None, **changes):
        signer = self.signers[event.sender]
        if key_of:
            signer = type(signer)(signer.federation, signer.name, self.signers[key_of].key)
        return signer.sign(
            replace(event.payload, **changes),
            round=event.round if round is None else round,
            wave=event.wave,
            sent_ms=sent_ms or event.sent_ms,
        )

    def rewrite_ledger(self, decisions):
        """What a crooked committer can do: sign a sound chain over any decisions."""
        head, entries = NO_HEAD, []
        for height, decision in enumerate(decisions):
            entry = Entry(height, head, decision.raw)
            signed = self.signers["committer"].sign(entry, round=decision.round, sent_ms=1 + height)
            entries.append(signed.raw)
            head = link(head, height, decision.raw)
        self.write(Topic.LEDGER, entries)
        for path in (self.folder.ledger, self.folder.settings, self.folder.model):
            path.unlink(missing_ok=True)
