"""Copies a broker's log into a run's folder, in the form that an embedded run would have left."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import structlog

from dppfl.agents.node.chunks import Assembler
from dppfl.bus.interface import Bus
from dppfl.identity.agent_folder import operator_folder
from dppfl.protocol.contract.certificates import read_certificate
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.connect import disk_bus, remote_bus
from dppfl.runtime.local.folder import saved_settings
from dppfl.runtime.reading import read_between
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.reading import parse_settings
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.wire.decisions import Enrol
from dppfl.schemas.wire.envelope import Event, pack, parse, unpack
from dppfl.schemas.wire.events import Entry, vector_sent_with
from dppfl.schemas.wire.primitives import Frozen, Role, VectorRef
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require
from dppfl.schemas.wire.topics import LOGGED_TOPICS, Partition, Record, Topic
from dppfl.storage.agent_layout import is_agent_folder
from dppfl.storage.files import exclusive, write_atomically
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

_STORE_BYTES = 4 * 1024 * 1024

log = structlog.get_logger()


class _Place(Frozen, frozen=True, array_like=True):
    topic: Topic
    partition: int
    resume: int  # Earlier than `stored` while a vector is still arriving.
    stored: int


class _Progress(Frozen, frozen=True):
    format: int = formats.LOG_COPY
    round: int = 0  # Earlier rounds have closed, so their unfinished vectors will never matter.
    places: tuple[_Place, ...] = ()


def up_to_date(path: Path, topics: Collection[Topic] = LOGGED_TOPICS) -> Path:
    """The run's folder for a run's or an agent's folder, with what its broker has added."""
    if is_agent_folder((agent := operator_folder(path)).root):
        # Settings slipped into a run's folder must not make an auditor connect anywhere.
        if any(RunFolder(path).log.glob("*.log")) or RunFolder(path).model.exists():
            raise InputError(
                f"{path} is a run's folder, but holds {agent.settings_file}: remove it"
            )
        folder, own = agent.run, agent.command_settings()
        url, broker, genesis = own.bus, own.broker, agent.genesis
    elif (saved := _unfinished_run(folder := RunFolder(path))) and saved.bus:
        url, broker, genesis = saved.bus, saved.broker, folder.genesis.read_bytes()
    else:
        return path

    async def copy() -> None:
        async with remote_bus(url, parse(genesis).federation, broker) as bus:
            await copy_log(bus, folder, genesis, topics)

    try:
        asyncio.run(copy())
    except OSError as error:
        raise RunError(f"cannot copy the log into {folder.root}: {error}") from None
    return folder.root


def _unfinished_run(folder: RunFolder) -> Settings | None:
    """The settings of a run in one process that may not have copied its log yet."""
    if folder.model.exists() or not (folder.settings.is_file() and folder.genesis.is_file()):
        return None
    # A folder from someone else must not make an auditor's machine connect anywhere.
    if not RunFolder(folder.root.resolve()).default_private.is_dir():
        return None
    return parse_settings(saved_settings(folder))


async def copy_log(bus: Bus, folder: RunFolder, genesis: bytes, topics: Collection[Topic]) -> None:
    folder.log.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as lock:  # One copier at a time.
        await asyncio.to_thread(lock.enter_context, exclusive(folder.log, wait=True))
        async with disk_bus(folder.log) as disk:
            await _Copy(bus, disk, folder, genesis).run(topics)


class _Copy:
    """Keeps what the federation's parties signed. Judging it is left to the audit."""

    def __init__(self, bus: Bus, disk: Bus, folder: RunFolder, genesis: bytes) -> None:
        self._bus, self._disk = bus, disk
        self._path = folder.copy_progress
        self._vectors = VectorFolder(folder.vectors)
        self._state = Chain.begin(genesis).state
        parties = self._state.roster.parties
        self._keys = {name: {(party.role, party.public_key)} for name, party in parties.items()}
        self._junk: Counter[Refusal] = Counter()
        self._assembler = Assembler(self._vectors, self._junk)
        self._arriving: dict[VectorRef, tuple[Partition, int]] = {}
        self._unstored: dict[Topic, list[bytes]] = {}
        self._unstored_bytes = 0

        progress = _Progress()
        if self._path.exists():
            with contextlib.suppress(RefusedError):  # Repeats in the copy do no harm.
                progress = unpack(self._path.read_bytes(), _Progress)
        if progress.format != formats.LOG_COPY:
            raise InputError(f"{self._path} has format {progress.format}: upgrade dppfl")
        self._round = progress.round
        self._resume = {(at.topic, at.partition): at.resume for at in progress.places}
        self._stored = {(at.topic, at.partition): at.stored for at in progress.places}

    async def run(self, topics: Collection[Topic]) -> None:
        if not any((await self._disk.ends([Topic.LEDGER])).values()):  # The copy was deleted.
            self._resume, self._stored = {}, {}
        # The ledger's end is taken first, so the copy holds all that its entries name. The
        # orders' end is taken last, so they name every client whose events the copy holds.
        ledger = await self._bus.ends([Topic.LEDGER])
        others = await self._bus.ends(set(topics) - {Topic.LEDGER, Topic.OPERATOR})
        orders = await self._bus.ends([Topic.OPERATOR])
        for partition, end in (ledger | others | orders).items():
            if self._stored.get(partition, 0) > end:
                raise RunError(
                    f"the broker has lost part of the {partition[0]} topic since the last copy"
                )
        try:
            for start, ends in (({}, orders), (self._resume, others), (self._resume, ledger)):
                async for record in read_between(self._bus, dict(start), ends):
                    self._take(record)
                    if self._unstored_bytes > _STORE_BYTES:
                        await self._store()
                await self._store()
        finally:
            self._assembler.give_up(lambda _: True)
        if self._junk:
            log.warning("skipped junk on the broker", **{str(k): n for k, n in self._junk.items()})

    def _take(self, record: Record) -> None:
        partition = record.partition
        content = self._assembler.take(record, self._state)
        if isinstance(content, VectorRef):
            self._arriving.pop(content, None)
        elif content is None:
            return
        elif event := self._authentic(partition[0], content):
            self._note(event, record)
            if record.position >= self._stored.get(partition, 0):
                self._unstored.setdefault(partition[0], []).append(content)
                self._unstored_bytes += len(content)
                self._stored[partition] = record.next_position
        self._resume[partition] = record.next_position

    def _authentic(self, topic: Topic, raw: bytes) -> Event[Any] | None:
        try:
            event = parse(raw)
            require(event.federation == self._state.charter.federation, Refusal.FOREIGN)
            require(event.payload.topic is topic, Refusal.WRONG_TOPIC)
            keys = self._keys.get(event.sender, ())
            allowed = (key for role, key in keys if role in event.payload.roles)
            require(any(map(event.is_signed_by, allowed)), Refusal.FORGED)
        except RefusedError as refusal:
            self._junk[refusal.reason] += 1
            return None
        return event

    def _note(self, event: Event[Any], record: Record) -> None:
        if isinstance(event.payload, Entry):
            self._round = max(self._round, event.round)
        elif isinstance(event.payload, Enrol):
            for certificate in event.payload.certificates:
                with contextlib.suppress(RefusedError):
                    subject = read_certificate(certificate, self._state.charter.authority)
                    self._keys.setdefault(subject.name, set()).add(
                        (Role.CLIENT, subject.public_key)
                    )
        elif (vector := vector_sent_with(event.payload)) and not self._vectors.has(vector):
            self._assembler.expect(vector, record.partition)
            self._arriving.setdefault(vector, (record.partition, record.position))

    async def _store(self) -> None:
        for topic, events in self._unstored.items():
            await self._disk.publish(topic, "", events)
        self._unstored, self._unstored_bytes = {}, 0
        self._vectors.forget_before(2**53)
        resume = dict(self._resume)
        for vector, (partition, position) in self._arriving.items():
            if vector.round >= self._round:
                resume[partition] = min(resume[partition], position)
        places = tuple(_Place(*at, resume[at], self._stored.get(at, 0)) for at in resume)
        write_atomically(self._path, pack(_Progress(round=self._round, places=places)))
