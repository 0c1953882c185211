"""The contract as Fabric chaincode. One deployment serves any number of federations.

Decisions and vectors arrive as transient data, which enters no block. Fabric's membership says
only who may spend the channel's space; what is recorded rests on the agents' own signatures.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from msgspec.structs import replace

from dppfl.chaincode_adapter.fabric.ranges import Plan, Range, plan_for
from dppfl.chaincode_adapter.fabric.records import (
    DECISION,
    Entry,
    Head,
    Kind,
    Receipt,
    Status,
    key_of,
)
from dppfl.chaincode_adapter.fabric.shim import ChaincodeError, Transaction
from dppfl.protocol.contract import apply as contract
from dppfl.protocol.contract.chain import NO_HEAD, link
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.protocol.contract.values import RoundRecord
from dppfl.protocol.secure_sum.vectors import Bytes, MissingVectorError, check_chunk
from dppfl.schemas import formats
from dppfl.schemas.wire.decisions import Commit
from dppfl.schemas.wire.envelope import pack, unpack
from dppfl.schemas.wire.primitives import DIGEST_BYTES, VectorRef
from dppfl.schemas.wire.reasons import Refusal, RefusedError, require


@dataclass(frozen=True)
class _TransientVectors:
    transient: Mapping[str, bytes]

    def has(self, ref: VectorRef) -> bool:
        return all(ref.chunk_digest(index).hex() in self.transient for index in range(ref.chunks))

    def read(self, ref: VectorRef, index: int) -> Bytes:
        data = self.transient.get(ref.chunk_digest(index).hex())
        if data is None:
            raise MissingVectorError(ref)
        return check_chunk(ref, index, np.frombuffer(data, np.uint8))


@dataclass(frozen=True)
class _Sums:
    """A commit that the contract accepts as far as digests go."""

    state: State
    commit: Commit
    plan: Plan

    @property
    def claim(self) -> bytes:
        """Names the vectors and their sums, and stays the same when a committer signs anew."""
        return blake3(pack([ref.digest for ref in self.plan.vectors + self.commit.sums])).digest()


class _Federation:
    """One federation's part of the ledger, within one transaction."""

    def __init__(self, transaction: Transaction, federation: bytes) -> None:
        self._transaction = transaction
        self._federation = federation
        self._verifier = Verifier()

    def record(self) -> bytes:
        decision = self._decision()
        if receipt := self._receipt(decision):
            return pack(receipt)
        head, state = self._head(), self._state()
        writes = contract.apply(state, decision, self._verifier)
        if sums := self._sums_in(state, decision):
            if unchecked := self._unchecked(sums):
                detail = f"the range from chunk {unchecked[0][0]} has not been checked"
                raise RefusedError(Refusal.BAD_VECTOR, detail)
            self._add_up(sums, sums.plan.last)

        for key, value in writes.items():
            self._put(pack(value), Kind.STATE, key)
        if closed := writes.get("record"):
            self._put(_describe(closed, head.height, sums), Kind.ROUND, closed.number)
        entry = pack(Entry(head.height, self._transaction.id, decision))
        self._put(entry, Kind.ENTRY, head.height)
        self._put(str(head.height).encode(), Kind.HEIGHT, blake3(decision).hexdigest())
        linked = link(head.head, head.height, decision)
        self._put(pack(Head(height=head.height + 1, head=linked)), Kind.HEAD)
        self._transaction.event = (self._federation.hex(), entry)
        return pack(Receipt(head.height, is_new=True))

    def plan(self) -> bytes:
        """What is left to send for a commit, or its receipt if it is recorded."""
        if receipt := self._receipt(self._decision()):
            return pack(receipt)
        sums = self._pending_sums()
        return pack(replace(sums.plan, earlier=self._unchecked(sums)))

    def check_range(self, first: str) -> bytes:
        sums = self._pending_sums()
        chunks = next((part for part in sums.plan.earlier if str(part[0]) == first), None)
        if chunks is None:
            raise ChaincodeError(Status.BAD_CALL, f"no range starts at chunk {first!r:.20}")
        self._add_up(sums, chunks)
        self._put(sums.claim, Kind.RANGE, first)
        return b""

    def status(self) -> bytes:
        return _readable(self._head())

    def round(self, number: str) -> bytes:
        return self._existing(Kind.ROUND, number)

    def entry(self, height: str) -> bytes:
        return self._existing(Kind.ENTRY, height)

    def upload(self, round: str, client: str, chunk: str) -> bytes:
        return self._existing(Kind.UPLOAD, round, client, chunk)

    def _decision(self) -> bytes:
        decision = self._transaction.transient.get(DECISION)
        if decision is None:
            raise ChaincodeError(Status.BAD_CALL, f"the transient data has no {DECISION!r}")
        # Without this, a genesis could take another federation's place.
        require(self._verifier.parse(decision).federation == self._federation, Refusal.FOREIGN)
        return decision

    def _receipt(self, decision: bytes) -> Receipt | None:
        height = self._get(Kind.HEIGHT, blake3(decision).hexdigest())
        return Receipt(int(height), is_new=False) if height else None

    def _head(self) -> Head:
        if not (stored := self._get(Kind.HEAD)):
            return Head(height=0, head=NO_HEAD)
        found = unpack(stored, dict[str, Any]).get("format")
        require(
            found == formats.CHAINCODE_RECORDS, Refusal.UNKNOWN_VERSION, f"chaincode format {found}"
        )
        return unpack(stored, Head)

    def _state(self) -> State | None:
        return State.load(lambda key: self._get(Kind.STATE, key))

    def _sums_in(self, state: State | None, decision: bytes) -> _Sums | None:
        commit = self._verifier.parse(decision).payload
        if state is None or not isinstance(commit, Commit):
            return None
        pools = contract.pools_in(state, commit, self._verifier)
        vectors = [ref for pool in pools for ref in pool.vectors]
        return _Sums(state, commit, plan_for(state.rules.aggregation, vectors))

    def _pending_sums(self) -> _Sums:
        decision, state = self._decision(), self._state()
        contract.apply(state, decision, self._verifier)
        if sums := self._sums_in(state, decision):
            return sums
        raise ChaincodeError(Status.BAD_CALL, "only a commit has sums to check")

    def _unchecked(self, sums: _Sums) -> tuple[Range, ...]:
        claim = sums.claim
        return tuple(part for part in sums.plan.earlier if self._get(Kind.RANGE, part[0]) != claim)

    def _add_up(self, sums: _Sums, part: Range) -> None:
        vectors, chunks = _TransientVectors(self._transaction.transient), range(*part)
        contract.check_sums(sums.state, sums.commit, self._verifier, vectors, chunks)
        if sums.plan.aggregation == "chain+store":
            for client, upload in sums.state.round.uploads.items():
                for chunk in chunks:
                    data = vectors.read(upload, chunk).tobytes()
                    self._put(data, Kind.UPLOAD, upload.round, client, chunk)

    def _get(self, kind: Kind, *parts: str | int) -> bytes | None:
        return self._transaction.get(key_of(self._federation, kind, *parts))

    def _put(self, value: bytes, kind: Kind, *parts: str | int) -> None:
        self._transaction.put(key_of(self._federation, kind, *parts), value)

    def _existing(self, kind: Kind, *parts: str) -> bytes:
        if value := self._get(kind, *parts):
            return value
        raise ChaincodeError(Status.NOT_FOUND, f"this federation has no {kind} {' '.join(parts)}")


def _readable(value: object) -> bytes:
    plain = msgspec.to_builtins(value, builtin_types=(bytes,))
    return json.dumps(plain, default=bytes.hex).encode()


def _describe(closed: RoundRecord, height: int, sums: _Sums | None) -> bytes:
    described = msgspec.structs.asdict(closed) | {"height": height}
    if sums:
        checked = sums.plan.aggregation != "digests"
        described["aggregation"] = sums.plan.aggregation
        described["ranges"] = len(sums.plan.earlier) + 1 if checked else 0
    return _readable(described)


# Each function's arguments, after the federation.
_FUNCTIONS: dict[str, tuple[Callable[..., bytes], tuple[str, ...]]] = {
    "record": (_Federation.record, ()),
    "check_range": (_Federation.check_range, ("FIRST_CHUNK",)),
    "plan": (_Federation.plan, ()),
    "status": (_Federation.status, ()),
    "round": (_Federation.round, ("NUMBER",)),
    "entry": (_Federation.entry, ("HEIGHT",)),
    "upload": (_Federation.upload, ("ROUND", "CLIENT", "CHUNK")),
}
_FOR_WRITERS = ("record", "check_range", "ping")


@dataclass(frozen=True)
class Chaincode:
    writers: frozenset[str]  # The organisations whose transactions this peer endorses.

    def __call__(self, transaction: Transaction) -> bytes:
        name, *arguments = [raw.decode(errors="replace") for raw in transaction.arguments] or [""]
        if name in _FOR_WRITERS and transaction.organisation not in self.writers:
            writers = ", ".join(sorted(self.writers))
            message = f"{transaction.organisation} may not write; the writers are {writers}"
            raise ChaincodeError(Status.NOT_A_WRITER, message)
        if name == "ping":
            return b""
        if name not in _FUNCTIONS:
            message = f"no function {name!r:.40}; there are {', '.join(_FUNCTIONS)}, ping"
            raise ChaincodeError(Status.BAD_CALL, message)
        function, expected = _FUNCTIONS[name]
        if len(arguments) != 1 + len(expected):
            raise ChaincodeError(Status.BAD_CALL, " ".join((name, "takes FEDERATION", *expected)))
        try:
            return function(_Federation(transaction, _federation(arguments[0])), *arguments[1:])
        except RefusedError as error:
            raise ChaincodeError(Status.REFUSED, str(error)) from None


def _federation(text: str) -> bytes:
    try:
        federation = bytes.fromhex(text.replace(":", ""))  # OpenSSL prints it with colons.
    except ValueError:
        federation = b""
    if len(federation) != DIGEST_BYTES:
        raise ChaincodeError(Status.BAD_CALL, f"FEDERATION is {2 * DIGEST_BYTES} hex digits")
    return federation
