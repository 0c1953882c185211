"""The audit of a run's folder: the replay, and the folder's other files against its outcome."""

import asyncio
import contextlib
import sqlite3
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from dppfl.audit.audited_round import AuditedRound
from dppfl.audit.log_files import StoredVectors, matches_its_name, read_log
from dppfl.audit.model_files import model_file_problem
from dppfl.audit.prune_mark import pruned_through
from dppfl.audit.replay.rounds import OnRound, Replay, SourceLedger
from dppfl.audit.source_ledgers import FabricSource, SqliteSource, settled_copy
from dppfl.audit.trust import Trust
from dppfl.audit.verdict import FailedAuditError, Finding, RoundSet, Verdict
from dppfl.bus.disk import topic_path
from dppfl.chaincode_adapter.fabric.extra import require_fabric_extra
from dppfl.chaincode_adapter.interface import LedgerUnavailableError
from dppfl.protocol.contract.chain import NO_HEAD, Chain, link
from dppfl.protocol.contract.state import State
from dppfl.protocol.secure_sum.vectors import ForEach, in_order
from dppfl.schemas import limits
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.settings.reading import read_toml
from dppfl.schemas.wire.reasons import DropReason, Refusal, RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.run_folder import RunFolder


@dataclass(kw_only=True, eq=False)
class FolderAudit:
    """Changes nothing in the folder."""

    folder: RunFolder
    trust: Trust = field(default_factory=Trust)
    on_round: OnRound | None = None
    each: ForEach = in_order
    recompute: bool = True  # False reads no vector, so the audit cannot pass.
    fabric: FabricSettings | None = None  # The auditor's own peer, never one that the folder names.
    in_memory: bool = False  # For a full disk: no temporary file, so no check of the SQLite file.

    def run(self) -> Verdict:
        self._verdict = verdict = Verdict()
        self._vectors = StoredVectors(self.folder.vectors)
        self._sources: list[SourceLedger] = []
        # Only a run in one process keeps its settings, ledger and model beside the log.
        self._is_own_folder = self.folder.settings.is_file()
        try:
            self._ledger_bytes = self._ledger_topic_bytes()
            with contextlib.ExitStack() as self._cleanup:
                Replay(
                    vectors=self._vectors if self.recompute else None,
                    trust=self.trust,
                    on_round=self._round_closed,
                    each=self.each,
                    pruned_through=pruned_through(self.folder),
                    open_sources=self._open_sources,
                    seems_cut=self._seems_cut,
                    in_memory=self.in_memory,
                    verdict=verdict,
                ).run(read_log(self.folder, verdict))
            if verdict.chain and not verdict.failure:
                self._check_model_file(verdict.chain)
        except (OSError, sqlite3.Error, MemoryError) as error:
            problem = str(error) or "its model does not fit in memory"
            raise InputError(f"cannot audit {self.folder.root}: {problem}") from None
        return verdict

    def _ledger_topic_bytes(self) -> int:
        path = topic_path(self.folder.log, Topic.LEDGER)
        return path.stat().st_size if path.is_file() else 0

    def _seems_cut(self, state: State) -> bool:
        """Only an ended or halted run has a model file, and a live one may end during the audit."""
        if state.round.halt:
            return False
        if state.standing.orders and not self._is_own_folder:
            return False  # After an order for more rounds, an agent that is down keeps its model.
        return self.folder.model.is_file() and self._ledger_topic_bytes() == self._ledger_bytes

    def _open_sources(self, state: State) -> list[SourceLedger]:
        _require_memory_for(state)
        ledger, verdict = self.folder.ledger, self._verdict
        if self.fabric:
            self._ask_fabric(self.fabric, state.charter.federation)
        if ledger.is_file() and not self.in_memory:
            copy = self._cleanup.enter_context(settled_copy(ledger))
            database = self._cleanup.enter_context(contextlib.closing(sqlite3.connect(copy)))
            self._sources.append(SqliteSource(database, ledger.name))
        elif self.in_memory:
            verdict.unchecked.append(f"{ledger.name}: the disk has no room for a copy.")
        elif self.fabric is None:
            if self._is_own_folder and not _names_fabric(self.folder.settings):
                verdict.lack_file(ledger.name)
            else:
                verdict.unchecked.append(
                    "The ledger behind the committer's entries. If it is Fabric, give --fabric"
                    " to check its blocks."
                )
        return self._sources

    def _ask_fabric(self, settings: FabricSettings, federation: bytes) -> None:
        require_fabric_extra()
        from dppfl.chaincode_adapter.fabric.blocks import read_history

        try:
            history = asyncio.run(read_history(settings, federation))
        except LedgerUnavailableError as error:
            self._verdict.lack(Finding("no_answer", str(error), place="Fabric's blocks"))
            return
        except RefusedError as refusal:
            finding = Finding(refusal.reason, refusal.detail, place="Fabric's blocks")
            raise FailedAuditError(finding) from None
        self._sources.append(FabricSource(history))
        ways: defaultdict[str, RoundSet] = defaultdict(RoundSet)
        for number, aggregated in sorted(history.rounds.items()):
            ways[aggregated.words].add(number)
        self._verdict.checked += [
            f"The hash chain of Fabric's {history.blocks} blocks.",
            *(f"In {rounds}, {words}." for words, rounds in ways.items()),
        ]
        self._verdict.trusted.append("Your Fabric peer checked the endorsers and the orderer.")

    def _round_closed(self, audited: AuditedRound) -> None:
        if audited.number == 0:
            self._check_genesis_file(audited)
            self._check_proof_file(audited.state)
        if self.recompute:
            self._check_unused_vectors(audited)
            self._vectors.forget_before(audited.number)
        earlier = self.folder.earlier_model(audited.number)
        if audited.record and earlier.is_file():
            if problem := model_file_problem(earlier, audited.state, audited.state.standing.model):
                raise FailedAuditError(Finding(Refusal.WRONG_MODEL, problem, place=earlier.name))
            self._verdict.checked.append(f"{earlier.name} is that round's model.")
        if self.on_round:
            self.on_round(audited)

    def _check_genesis_file(self, audited: AuditedRound) -> None:
        """The audit needs none, but agents would take a changed one for the real thing."""
        if not (path := self.folder.genesis).is_file():
            return
        with path.open("rb") as file:
            genesis = file.read(limits.MAX_EVENT_BYTES + 1)
        if link(NO_HEAD, 0, genesis) != audited.head:
            detail = "the file differs from the ledger's first decision"
            raise FailedAuditError(Finding("replaced_event", detail, place=path.name))

    def _check_proof_file(self, state: State) -> None:
        path = topic_path(self.folder.log, Topic.PROOF)
        if state.rules.may_prove and not path.is_file():
            self._verdict.lack_file(str(path.relative_to(self.folder.root)))

    def _check_unused_vectors(self, audited: AuditedRound) -> None:
        """No model rests on these. Their names give their digests, so damage still shows."""
        named = {self._vectors.path(ref) for ref in audited.vectors}
        state, number = audited.state, audited.number
        largest = max(*state.vector_sizes, state.layout.model_bytes, state.moments_bytes)
        for path in self._vectors.files(number):
            if path in named:
                continue
            self._verdict.unused_vectors += 1
            record, owner = audited.record, path.stem
            is_judged = record is not None and record.dropped.get(owner) != DropReason.BAD_UPLOAD
            if is_judged and not matches_its_name(path, largest):
                place = str(path.relative_to(self.folder.root))
                detail = "the file does not match the digest in its name"
                finding = Finding(Refusal.BAD_VECTOR, detail, number, "vector", owner, place)
                raise FailedAuditError(finding)

    def _check_model_file(self, chain: Chain) -> None:
        verdict, path, standing = self._verdict, self.folder.model, chain.state.standing
        if not verdict.ending:
            if path.is_file():
                verdict.unchecked.append(f"{path.name}: the ledger does not reach the run's end.")
        elif path.is_file():
            if problem := model_file_problem(path, chain.state, standing.result):
                verdict.fail(Finding(Refusal.WRONG_MODEL, problem, place=path.name))
            else:
                why = ", which has the best recorded score" if standing.result_is_best else ""
                verdict.checked.append(
                    f"{path.name} is the model of round {standing.result.round}{why}."
                )
        elif self._is_own_folder and standing.committed:
            verdict.lack_file(path.name)
        else:
            verdict.unchecked.append(f"A model file: the folder has no {path.name}.")


def _require_memory_for(state: State) -> None:
    needed = 2 * state.layout.model_bytes + state.moments_bytes
    if needed > (memory := psutil.virtual_memory().total):
        raise InputError(
            f"recomputing this run's model takes {needed / 1e9:,.1f} GB of memory,"
            f" and this machine has {memory / 1e9:,.1f} GB"
        )


def _names_fabric(settings: Path) -> bool:
    try:
        return "fabric" in read_toml(settings)
    except InputError:
        return False
