"""The operator's orders: checked against the ledger, signed, sent, and awaited."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from dppfl.agents.node.chunks import records_for
from dppfl.bus.interface import Bus
from dppfl.identity.agent_folder import authority_in, operator_folder
from dppfl.protocol.contract.chain import Chain, link
from dppfl.protocol.contract.state import State
from dppfl.protocol.contract.statements import Verifier
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.connect import remote_bus
from dppfl.runtime.local import folder as local_folder
from dppfl.runtime.order_words import effects, lost_order, risks_of_waiting, why_refused
from dppfl.runtime.reading import LedgerReader, load_bookmark
from dppfl.schemas.errors import InputError, RunError
from dppfl.schemas.settings.reading import parse_settings
from dppfl.schemas.wire.decisions import Order, Safeguard
from dppfl.schemas.wire.envelope import Event, Signer
from dppfl.schemas.wire.primitives import OPERATOR
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.schemas.wire.topics import Topic
from dppfl.storage.files import exclusive, make_private_folder
from dppfl.storage.run_folder import RunFolder
from dppfl.storage.vector_folder import VectorFolder

RECORDING_WAIT_S = 10.0
_POLL_S = 0.1


def give_order(
    path: Path,
    draft: Callable[[State, int], Order | None],
    *,
    private: str | None = None,
    before_sending: Callable[[], None] = lambda: None,
) -> str:
    """Send the order that `draft` makes of the state and a number. Returns what became of it."""

    async def give() -> list[str]:
        async with _open_as_operator(path, private) as (bus, reader, signer):
            sent: list[Order] = []
            while True:
                recorded, (chain, _, refused) = await reader.chain(), await reader.outlook()
                lines = [lost_order(lost, why) for lost, why in refused if lost not in sent]
                number = chain.state.standing.orders + 1
                if (drafted := draft(chain.state, number)) is None:
                    return [*lines, "Nothing was ordered."]
                order = signer.sign(drafted, round=0, sent_ms=unix_ms())
                try:
                    expected = _Change(chain.state, chain.extended(order.raw, Verifier()).state)
                except RefusedError as refusal:
                    raise InputError(why_refused(chain.state, drafted, refusal)) from None
                if not sent:
                    before_sending()
                sent.append(drafted)
                records = records_for(signer, order, VectorFolder(path))
                await bus.publish(Topic.OPERATOR, OPERATOR, list(records))
                if RunFolder(path).settings.is_file():
                    fate = f"takes effect with `dppfl run --out {path}`"
                    return [*lines, f"Order {number} {fate}.", *effects(drafted, *expected)]
                if told := await _fate(reader, recorded, order, expected):
                    return lines + told

    try:
        return "\n".join(asyncio.run(give()))
    except OSError as error:
        raise RunError(f"cannot give the order: {error}") from None


def safeguard_for(
    state: State, number: int, outlier_ratio: float | None, *, proofs: bool
) -> Safeguard | None:
    """None if the ledger has what is asked for already."""
    if outlier_ratio == (state.standing.outlier_ratio or math.inf):
        outlier_ratio = None
    proofs = proofs and not state.standing.proofs_on
    return Safeguard(number, outlier_ratio, proofs) if outlier_ratio or proofs else None


class _Change(NamedTuple):
    before: State
    after: State


async def _fate(
    reader: LedgerReader, chain: Chain, order: Event[Order], expected: _Change
) -> list[str] | None:
    """None if a round or another order has overtaken it, so that it must be drafted again."""
    give_up, number = time.monotonic() + RECORDING_WAIT_S, order.payload.sequence
    while True:
        height = chain.height
        for later in [each async for each in reader.news()]:
            if later.state.standing.orders == number:
                if later.head != link(chain.head, chain.height, order.raw):
                    return None
                # What it did in the end, which the draft's state may not have foretold.
                did = effects(order.payload, chain.state, later.state)
                return [f"Order {number} is on the ledger.", *did]
            chain = later
        if chain.height > height and order.digest not in (await reader.outlook()).accepted:
            return None
        if time.monotonic() > give_up:
            return [
                f"Order {number} waits on the bus, and is recorded once the committer runs.",
                *effects(order.payload, *expected),
                *risks_of_waiting(order.payload, chain.state),
            ]
        await asyncio.sleep(_POLL_S)


@contextlib.asynccontextmanager
async def _open_as_operator(
    path: Path, private: str | None
) -> AsyncIterator[tuple[Bus, LedgerReader, Signer]]:
    if (run := RunFolder(path)).settings.is_file():
        with exclusive(path):
            saved = parse_settings(local_folder.saved_settings(run))
            federation = local_folder.reopen(RunFolder(path.resolve()), private)
            async with federation.open_bus(saved) as bus:
                reader = LedgerReader(bus, Chain.begin(federation.genesis))
                yield bus, reader, federation.signers[OPERATOR]
        return
    if private is not None:
        raise InputError(f"--private is for the folder of a `dppfl run`, and {path} is none")
    folder = operator_folder(path)
    signer, settings = authority_in(folder).signer, folder.command_settings()
    with exclusive(folder.root):
        async with remote_bus(settings.bus, folder.federation, settings.broker) as bus:
            make_private_folder(folder.private.root)
            bookmark = load_bookmark(folder.private.bookmark, folder.genesis)
            reader = LedgerReader(bus, bookmark.chain, bookmark.positions)
            folder.private.bookmark.write_bytes(bookmark.at(await reader.chain()))
            yield bus, reader, signer
