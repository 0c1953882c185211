"""Looks for secrets where none may be, and for memory that outlives its round."""

import gc
import re
from collections.abc import Iterable, Iterator
from enum import Enum
from types import FunctionType, ModuleType

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.state import State
from dppfl.schemas.wire.envelope import Signer
from dppfl.schemas.wire.primitives import Role
from dppfl.soak.invariants.names import BOUNDED_MEMORY, NO_SECRETS
from dppfl.soak.simulator.clock import demand
from dppfl.soak.simulator.disk import CachedVectors
from dppfl.soak.simulator.host import Host, World
from dppfl.soak.simulator.task import RandomTask

_WINDOW = 8  # Any eight bytes of a secret give it away, and no chance match is to be feared.
_BATCH_BYTES = 1 << 22
_SPARE_OBJECTS = 30  # For counters of refusals, and the last of a few values.
_NOT_ITS_OWN = (
    State,
    Chain,
    Signer,
    RandomTask,
    Host,
    CachedVectors,
    type,
    Enum,
    FunctionType,
    ModuleType,
)


def check_secrets(world: World) -> None:
    witness, parties = world.witness, world.parties
    keys = list(witness.round_keys.values())
    published = {key for each in witness.rounds.values() for key in each.published_keys.values()}
    # A client that leaves its weights as they are holds what the model shows anyway.
    models = [v for ref, v in world.broker.vectors.held.items() if ref.owner == "committer"]
    shown = {model[:_WINDOW].tobytes() for model in models}
    keys += [signer.key.private_bytes_raw() for signer in parties.signers.values()]
    seeds = [
        s
        for name, drawn in witness.drawn.items()
        if parties.roles[name] is Role.CLIENT
        for s in drawn
        if s not in published
    ]
    updates = []
    for secrets in witness.rounds.values():
        seeds += [seed for job, _ in secrets.uploads for seed in (*job.added, *job.subtracted)]
        trained = (local.flat[0] for local in secrets.updates.values())
        updates += [update for update in trained if update.tobytes()[:_WINDOW] not in shown]
    everything = keys + seeds + [update.tobytes() for update in updates]

    logs = [*world.broker.partitions(world.broker.logs), world.ledger.log]
    sent = {record for log in logs for record in log.records}
    demand(not _holds_any(sent, everything), NO_SECRETS, "a secret is on the bus or the ledger")
    demand(not _holds_any(witness.written, seeds), NO_SECRETS, "a member wrote a seed to disk")
    if notes := " ".join(witness.notes):
        spellings = (text for secret in keys + seeds for text in (secret.hex(), repr(secret)[2:-1]))
        numbers = {f"{float(number):.6f}" for number in re.findall(r"\d+\.\d{6,}", notes)}
        leaked = any(text in notes for text in spellings) or any(
            f"{abs(value):.6f}" in numbers for update in updates for value in update
        )
        demand(not leaked, NO_SECRETS, "a secret is in an agent's own log")


def _holds_any(records: Iterable[bytes], secrets: list[bytes]) -> bool:
    marks = np.frombuffer(b"".join(secret[:_WINDOW] for secret in secrets), np.uint64)
    sieve = np.zeros(1 << 22, bool)
    sieve[marks % len(sieve)] = True
    for batch in _batches(records):
        windows = np.ndarray(max(0, len(batch) - _WINDOW + 1), np.uint64, batch, strides=(1,))
        if np.isin(windows[sieve[windows & (len(sieve) - 1)]], marks).any():
            return True
    return False


def _batches(records: Iterable[bytes]) -> Iterator[bytes]:
    batch = bytearray()
    for record in records:
        batch += record
        if len(batch) > _BATCH_BYTES:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)


def check_disk(host: Host) -> None:
    """A node that saw the last round close has moved its bookmark, and deleted older vectors."""
    state = host.node.chain.state
    if host.started_in < state.round.number:
        marked = host.make_node(host.disk.bookmark).chain.state.round.number
        problem = f"{host.name} would read again from round {marked}"
        demand(marked == state.round.number, BOUNDED_MEMORY, problem)
        spent = host.vectors.held.keys() - set(state.standing.kept)
        demand(not spent, BOUNDED_MEMORY, f"{host.name} keeps vectors of closed rounds")


def check_memory(host: Host, secrets: set[bytes]) -> None:
    """When the run has ended, a node must hold no more than one that has only just started."""
    chain, held = host.node.chain, _reachable(host.node)
    newborn = host.make_node(host.node.bookmark.at(chain))
    newborn.start([host.make_agent(chain, newborn.verifier)], chain, {}, host.now())
    newborn.take_commands()
    kept = any(
        isinstance(each, X25519PrivateKey) or (isinstance(each, bytes) and each in secrets)
        for each in held
    )
    demand(not kept, NO_SECRETS, f"{host.name} holds a secret of a closed round in memory")
    extra = len(held) - len(_reachable(newborn))
    problem = f"{host.name} holds {extra} objects of closed rounds"
    demand(extra <= _SPARE_OBJECTS, BOUNDED_MEMORY, problem)


def _reachable(*roots: object) -> list[object]:
    found: dict[int, object] = {}
    pending = list(roots)
    while pending:
        each = pending.pop()
        if id(each) not in found and not isinstance(each, _NOT_ITS_OWN):
            found[id(each)] = each
            pending += gc.get_referents(each)
    return [each for each in found.values() if not isinstance(each, str)]
