"""The ledger on Hyperledger Fabric, as one party sees it through its own organisation's peer."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import cached_property, partial
from typing import TypeVar

import structlog

from dppfl.chaincode_adapter.fabric.gateway import Endorsed, FabricError, Gateway
from dppfl.chaincode_adapter.fabric.ranges import Plan, Range
from dppfl.chaincode_adapter.fabric.records import DECISION, Entry, Receipt, Status
from dppfl.protocol.secure_sum.vectors import VectorError, VectorSource
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.wire.decisions import Commit
from dppfl.schemas.wire.envelope import parse, unpack
from dppfl.schemas.wire.reasons import Refusal, RefusedError

log = structlog.get_logger()
T = TypeVar("T")

_RACE_PAUSES_S = (0.01, 0.03, 0.1, 0.3, 1.0)
_OUTAGE_PAUSE_S = 0.5
_OUTAGE_REMINDER_S = 30
_ENTRY_POLL_S = 0.2
_RANGES_AT_ONCE = 2
# An orderer that dies with a transaction in hand tells nobody, and the peer would wait for ever.
_COMMIT_WAIT_S = 10.0
_SLOWEST_BYTES_PER_S = 1e6


class FabricLedger:
    """Reading waits out any outage, and logs why. Submitting raises `FabricError`."""

    def __init__(self, settings: FabricSettings, federation: bytes) -> None:
        self._settings = settings
        self._federation = federation.hex()
        self._outage: tuple[str, float] | None = None  # What was last logged, and when.

    @cached_property
    def _gateway(self) -> Gateway:
        return Gateway(self._settings)

    async def start(self) -> None:
        await self.height()
        log.info("reached Fabric", peer=self._settings.peer, federation=self._federation)

    async def close(self) -> None:
        if gateway := vars(self).pop("_gateway", None):
            await gateway.close()

    async def height(self) -> int:
        while True:
            try:
                status = await self._gateway.evaluate("status", self._federation)
            except FabricError as error:
                await self._wait_out(error)
            else:
                self._outage = None
                return int(json.loads(status)["height"])

    async def submit(self, decision: bytes, vectors: VectorSource) -> int:
        event = parse(decision)
        if not isinstance(event.payload, Commit):
            return await self._record({DECISION: decision})
        plan = await self._plan(decision)
        if isinstance(plan, Receipt):
            return plan.height
        try:
            await self._check_ranges(decision, plan, vectors)
        except RefusedError:
            # The same commit may have landed meanwhile, from a try whose outcome was unknown.
            if isinstance(known := await self._plan(decision), Receipt):
                return known.height
            raise
        height = await self._record(await _transient(decision, plan, plan.last, vectors))
        if plan.aggregation != plan.asked:
            log.warning(
                "the round is too large for the aggregation that was asked for",
                round=event.round,
                asked=plan.asked,
                done=plan.aggregation,
            )
        return height

    async def decisions(self, start: int) -> AsyncGenerator[bytes, None]:
        height, after = start, None
        while True:
            try:
                if after is None:
                    # Events are resumed after a known transaction, not from the channel's start.
                    anchor = await self._entry(max(0, start - 1))
                    after = anchor.transaction_id
                    if start == 0:
                        height = 1
                        yield anchor.decision
                async with aclosing(self._gateway.events(after)) as events:
                    async for event in events:
                        self._outage, after = None, event.transaction_id
                        if event.name != self._federation:
                            continue
                        entry = unpack(event.payload, Entry)
                        if entry.height != height:
                            detail = f"Fabric sent decision {entry.height} in place of {height}"
                            raise RefusedError(Refusal.BROKEN_CHAIN, detail)
                        height += 1
                        yield entry.decision
            except FabricError as error:
                await self._wait_out(error)

    async def _entry(self, height: int) -> Entry:
        while await self.height() <= height:
            await asyncio.sleep(_ENTRY_POLL_S)
        return unpack(await self._gateway.evaluate("entry", self._federation, str(height)), Entry)

    async def _plan(self, commit: bytes) -> Plan | Receipt:
        answer = await self._retry_races(
            lambda: self._gateway.evaluate("plan", self._federation, transient={DECISION: commit})
        )
        found: Plan | Receipt = unpack(answer, Plan | Receipt)  # type: ignore[arg-type]
        return found

    async def _check_ranges(self, commit: bytes, plan: Plan, vectors: VectorSource) -> None:
        room = asyncio.Semaphore(_RANGES_AT_ONCE)

        async def check(part: Range) -> None:
            async with room:
                transient = await _transient(commit, plan, part, vectors)
                endorsed = await self._gateway.endorse(
                    "check_range", self._federation, str(part[0]), transient=transient
                )
                del transient
            await self._commit(endorsed)

        try:
            async with asyncio.TaskGroup() as group:
                for part in plan.earlier:
                    group.create_task(self._retry_races(partial(check, part)))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _record(self, transient: dict[str, bytes]) -> int:
        async def attempt() -> int:
            endorsed = await self._gateway.endorse("record", self._federation, transient=transient)
            receipt = unpack(endorsed.result, Receipt)
            if receipt.is_new:
                await self._commit(endorsed)
            return receipt.height

        return await self._retry_races(attempt)

    async def _commit(self, endorsed: Endorsed) -> None:
        # Giving up early on stored uploads would put a second copy of them into the blocks.
        wait_s = _COMMIT_WAIT_S + len(endorsed.payload) / _SLOWEST_BYTES_PER_S
        await self._gateway.commit(endorsed, wait_s)

    async def _retry_races(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try again after a race, and turn the contract's refusal back into `RefusedError`."""
        pauses = iter(_RACE_PAUSES_S)
        while True:
            try:
                return await attempt()
            except FabricError as error:
                # Another organisation's refusal proves nothing: its peer may be a block behind.
                own = error.responses.get(self._settings.trusted_organisation)
                if own and own.status == Status.REFUSED:
                    reason, _, detail = str(own).partition(": ")
                    raise RefusedError(Refusal(reason), detail) from None
                if not error.may_be_a_race or (pause := next(pauses, None)) is None:
                    raise
            await asyncio.sleep(pause)

    async def _wait_out(self, error: FabricError) -> None:
        reason, now = str(error), time.monotonic()
        logged, when = self._outage or ("", now)
        if reason != logged or now - when > _OUTAGE_REMINDER_S:
            log.warning("waiting for Fabric", reason=reason)
            self._outage = (reason, now)
        await asyncio.sleep(_OUTAGE_PAUSE_S)


async def _transient(
    decision: bytes, plan: Plan, part: Range, vectors: VectorSource
) -> dict[str, bytes]:
    def read() -> dict[str, bytes]:
        return {
            ref.chunk_digest(chunk).hex(): vectors.read(ref, chunk).tobytes()
            for ref in plan.vectors
            for chunk in range(*part)
        }

    try:
        return {DECISION: decision} | await asyncio.to_thread(read)
    except VectorError as error:
        raise RefusedError(Refusal.BAD_VECTOR, str(error)) from None
