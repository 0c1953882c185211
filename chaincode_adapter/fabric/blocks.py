"""A federation's history as Fabric's own blocks have it, for the audit.

No chaincode is asked. The blocks' hash chain is checked here. Whether a transaction was validly
endorsed and ordered is the word of the auditor's chosen peer, which checked the signatures.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blake3 import blake3
from cryptography.hazmat import asn1
from fabric_protos.common import common_pb2
from fabric_protos.ledger.rwset import rwset_pb2
from fabric_protos.ledger.rwset.kvrwset import kv_rwset_pb2
from fabric_protos.peer import transaction_pb2

from dppfl.chaincode_adapter.fabric.gateway import Gateway, chaincode_action
from dppfl.chaincode_adapter.fabric.records import Entry, Kind, key_of
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.wire.envelope import unpack
from dppfl.schemas.wire.reasons import Refusal, require
from dppfl.schemas.wire.rules import Aggregation


class Placed(NamedTuple):
    """Where a decision stands on the channel."""

    digest: bytes  # BLAKE3 of the signed decision.
    block: int
    transaction_id: str


class Aggregated(NamedTuple):
    how: Aggregation
    ranges: int  # The transactions in which the chaincode computed Z − R.

    @property
    def words(self) -> str:
        if self.how == "digests":
            return "Fabric recorded digests alone"
        ranges = f" in {self.ranges} coordinate ranges" if self.ranges > 1 else ""
        stored = ", and stored the masked uploads" if self.how == "chain+store" else ""
        return f"the chaincode computed Z − R{ranges}{stored}"


@dataclass
class FabricHistory:
    blocks: int = 0
    last_block_hash: bytes = b""
    decisions: list[Placed] = field(default_factory=list)
    rounds: dict[int, Aggregated] = field(default_factory=dict)  # Committed ones, by number.


async def read_history(settings: FabricSettings, federation: bytes) -> FabricHistory:
    """Raises `LedgerUnavailableError` without a peer, and `RefusedError` on a broken chain."""
    history, gateway = FabricHistory(), Gateway(settings)
    try:
        async with aclosing(gateway.blocks()) as blocks:
            async for block in blocks:
                add_block(history, block, settings.chaincode, federation)
    finally:
        await gateway.close()
    return history


@asn1.sequence
class _BlockHeader:
    """Fabric hashes a block's header in this DER form."""

    number: int
    previous_hash: bytes
    data_hash: bytes


def add_block(history: FabricHistory, block: Any, chaincode: str, federation: bytes) -> None:
    header, number = block.header, history.blocks
    linked = (header.number, header.previous_hash) == (number, history.last_block_hash)
    require(linked, Refusal.BROKEN_CHAIN, f"Fabric's block {number} does not follow the last")
    whole = hashlib.sha256(b"".join(block.data.data)).digest() == header.data_hash
    require(whole, Refusal.BROKEN_CHAIN, f"Fabric's block {number} does not match its hash")
    encoded = asn1.encode_der(
        _BlockHeader(number=number, previous_hash=header.previous_hash, data_hash=header.data_hash)
    )
    history.blocks, history.last_block_hash = number + 1, hashlib.sha256(encoded).digest()

    entries, rounds = (key_of(federation, kind, "") for kind in (Kind.ENTRY, Kind.ROUND))
    for write in _valid_writes(block, chaincode):
        if write.key.startswith(entries):
            entry = unpack(write.value, Entry)
            in_turn = entry.height == len(history.decisions)
            require(in_turn, Refusal.BROKEN_CHAIN, f"block {number} has a decision out of turn")
            digest = blake3(entry.decision).digest()
            history.decisions.append(Placed(digest, number, entry.transaction_id))
        elif write.key.startswith(rounds) and "aggregation" in (record := json.loads(write.value)):
            history.rounds[record["number"]] = Aggregated(record["aggregation"], record["ranges"])


def _valid_writes(block: Any, chaincode: str) -> Iterator[Any]:
    """Blocks keep the transactions that lost a race too. Those changed nothing."""
    verdicts = block.metadata.metadata[common_pb2.TRANSACTIONS_FILTER]
    for envelope, verdict in zip(block.data.data, verdicts, strict=True):
        if verdict != transaction_pb2.VALID:
            continue
        payload = common_pb2.Payload.FromString(common_pb2.Envelope.FromString(envelope).payload)
        kind = common_pb2.ChannelHeader.FromString(payload.header.channel_header).type
        if kind != common_pb2.ENDORSER_TRANSACTION:
            continue
        for part in rwset_pb2.TxReadWriteSet.FromString(chaincode_action(payload).results).ns_rwset:
            if part.namespace == chaincode:
                yield from kv_rwset_pb2.KVRWSet.FromString(part.rwset).writes
