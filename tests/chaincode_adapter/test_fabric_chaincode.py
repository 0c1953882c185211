"""What Fabric does beyond any ledger: aggregation on the chain, membership, and blocks."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest
from blake3 import blake3
from fabric_network import wait_for_height
from ledger_history import STEPS, History
from msgspec.structs import replace
from structlog.testing import capture_logs

from dppfl.chaincode_adapter.fabric.blocks import FabricHistory, add_block, read_history
from dppfl.chaincode_adapter.fabric.gateway import FabricError, Gateway
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.schemas.wire.reasons import Refusal, RefusedError

pytest_plugins = ["fabric_fixtures"]
pytestmark = pytest.mark.fabric

CHUNK_LENGTH = 2**16
IN_THREE_RANGES = {"clients": 4, "parameters": 20 * CHUNK_LENGTH}  # Ranges of 9, 9 and 3 chunks.


@asynccontextmanager
async def sealed(network, **options):
    history = History(**options)
    ledger = FabricLedger(network.settings(), history.federation)
    try:
        await history.record(ledger, "genesis", "open", "group", "seal")
        yield history, ledger
    finally:
        await ledger.close()


@pytest.fixture
async def gateway(fabric):
    gateway = Gateway(fabric.settings())
    yield gateway
    await gateway.close()


def query(network, *arguments, flags=()):
    call = json.dumps({"Args": arguments})
    return network.peer_command(
        "chaincode", "query", "-C", "dppfl", "-n", "dppfl", "-c", call, *flags
    )


def round_record(network, history):
    return json.loads(query(network, "round", history.federation.hex(), "1").stdout)


async def test_fabrics_own_command_shows_a_round(fabric):
    async with sealed(fabric) as (history, ledger):
        commit = history.commit()
        await ledger.submit(history.accept(history.signed(commit)), history.vectors)
    record = round_record(fabric, history)
    assert (record["outcome"], record["counted"]) == ("committed", history.clients)
    assert (record["aggregation"], record["ranges"], record["height"]) == ("chain", 1, 4)
    assert record["sums"] == [commit.sums[0].digest.hex()]
    assert record["model"] == commit.model.digest.hex()
    status = json.loads(query(fabric, "status", history.federation.hex()).stdout)
    assert (status["height"], status["head"]) == (5, history.chain.head.hex())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("round", "00" * 32, "1"), "this federation has no round 1"),
        (("round", "00" * 32), "round takes FEDERATION NUMBER"),
        (("round", "mine", "1"), "64 hex digits"),
        (("rounds",), "no function 'rounds'"),
        (("record", "00" * 32), "the transient data has no"),
    ],
)
def test_a_wrong_query_says_what_is_wrong(fabric, arguments, message):
    assert message in query(fabric, *arguments).stderr


@pytest.mark.parametrize(
    ("options", "wrong_at"),
    [({}, 3), (IN_THREE_RANGES, 10 * CHUNK_LENGTH), (IN_THREE_RANGES, -5)],
    ids=["one transaction", "middle range", "last range"],
)
async def test_a_wrong_sum_is_refused_and_the_right_one_accepted(fabric, options, wrong_at):
    async with sealed(fabric, **options) as (history, ledger):
        with pytest.raises(RefusedError) as refused:
            await ledger.submit(history.signed(history.commit(wrong_at)), history.vectors)
        assert refused.value.reason == Refusal.WRONG_SUM
        assert await history.record(ledger, "commit") == [4]
    assert round_record(fabric, history)["ranges"] == (3 if options else 1)


async def test_vectors_must_be_given_and_be_the_sealed_ones(fabric, gateway):
    async with sealed(fabric) as (history, _):
        transient = {"decision": history.signed(history.commit())}
    federation = history.federation.hex()
    with pytest.raises(FabricError, match=r"bad_vector.*is missing"):
        await gateway.endorse("record", federation, transient=transient)
    transient |= {ref.chunk_digests.hex(): bytes(ref.size) for ref in history.vectors.held}
    with pytest.raises(FabricError, match=r"bad_vector.*does not match"):
        await gateway.endorse("record", federation, transient=transient)


async def test_ranges_cannot_be_skipped_or_borrowed_from_another_claim(fabric, gateway):
    async with sealed(fabric, **IN_THREE_RANGES) as (history, ledger):
        federation, right = history.federation.hex(), history.commit()
        skipping = {"decision": history.signed(right)}
        with pytest.raises(FabricError, match="from chunk 0 has not been checked"):
            await gateway.endorse("record", federation, transient=skipping)

        # This claim is right in the first two ranges, and gets them checked.
        total = history.vectors.held[right.sums[0]].copy()
        total[-1] ^= 1
        with pytest.raises(RefusedError, match="chunk 20"):
            claim = replace(right, sums=(history.store("committer", total),))
            await ledger.submit(history.signed(claim), history.vectors)
        with pytest.raises(FabricError, match="from chunk 0 has not been checked"):
            await gateway.endorse("record", federation, transient=skipping)


async def test_a_restarted_committer_sends_only_the_ranges_that_are_left(fabric):
    async with sealed(fabric, **IN_THREE_RANGES) as (history, ledger):
        commit, read = history.commit(), history.vectors.read
        asked = set()

        def read_until_crash(ref, chunk):
            if chunk >= 18:
                raise SystemError("the committer dies")
            return read(ref, chunk)

        history.vectors.read = read_until_crash
        with pytest.raises(SystemError):
            await ledger.submit(history.signed(commit), history.vectors)
        history.vectors.read = lambda ref, chunk: asked.add(chunk) or read(ref, chunk)
        assert await ledger.submit(history.signed(commit, sent_ms=1), history.vectors) == 4
    assert asked == {18, 19, 20}


async def block_bytes(gateway):
    async with aclosing(gateway.blocks()) as blocks:
        return [block.SerializeToString() async for block in blocks]


@pytest.mark.parametrize("aggregation", ["chain", "chain+store", "digests"])
async def test_uploads_enter_blocks_only_when_asked_for(fabric, gateway, aggregation):
    async with sealed(fabric, aggregation=aggregation) as (history, ledger):
        upload = history.vectors.held[history.state.round.uploads["client-2"]].tobytes()
        await history.record(ledger, "commit")
    stored = aggregation == "chain+store"
    assert any(upload in block for block in await block_bytes(gateway)) == stored
    answer = query(fabric, "upload", history.federation.hex(), "1", "client-2", "0", flags=["-x"])
    assert answer.stdout.strip() == (upload.hex() if stored else "")
    assert round_record(fabric, history)["aggregation"] == aggregation
    assert (await read_history(fabric.settings(), history.federation)).rounds[1].how == aggregation


async def test_a_round_too_wide_for_a_transaction_is_recorded_by_digests(fabric):
    async with sealed(fabric, clients=160, parameters=CHUNK_LENGTH) as (history, ledger):
        with capture_logs() as logs:
            await history.record(ledger, "commit")
    assert (logs[0]["asked"], logs[0]["done"]) == ("chain", "digests")
    record = round_record(fabric, history)
    assert (record["aggregation"], record["ranges"]) == ("digests", 0)


async def test_a_caller_from_outside_can_read_but_not_write(fabric):
    history = History()
    genesis = history.next("genesis")
    outsider = FabricLedger(fabric.settings("auditor"), history.federation)
    insider = FabricLedger(fabric.settings("org2"), history.federation)
    with pytest.raises(FabricError, match="AuditorMSP may not write"):
        await outsider.submit(genesis, history.vectors)
    assert await outsider.height() == 0
    await insider.submit(genesis, history.vectors)
    assert await outsider.height() == 1
    await asyncio.gather(outsider.close(), insider.close())


async def test_federations_on_one_channel_keep_apart(fabric):
    histories = [History(), History()]
    ledgers = [FabricLedger(fabric.settings(), history.federation) for history in histories]
    with pytest.raises(RefusedError, match="foreign"):
        await ledgers[0].submit(History().next("genesis"), histories[0].vectors)
    await asyncio.gather(
        *(h.record(ledger, "genesis", *STEPS) for h, ledger in zip(histories, ledgers, strict=True))
    )
    for history, ledger in zip(histories, ledgers, strict=True):
        member = FabricLedger(fabric.settings("org2"), history.federation)
        async with aclosing(member.decisions(0)) as decisions:
            assert [await anext(decisions) for _ in range(5)] == history.accepted
        await asyncio.gather(member.close(), ledger.close())


async def test_a_transaction_that_lost_a_race_is_no_part_of_the_history(fabric, gateway):
    history = History()
    ledger = FabricLedger(fabric.settings(), history.federation)
    await history.record(ledger, "genesis")
    # Both are endorsed and both enter a block, but only the first is valid.
    winner, loser = history.signed(history.open()), history.signed(history.open())
    await wait_for_height(fabric, history.federation, 1)
    endorsed = [
        await gateway.endorse("record", history.federation.hex(), transient={"decision": decision})
        for decision in (winner, loser)
    ]
    await gateway.commit(endorsed[0])
    with pytest.raises(FabricError, match="MVCC_READ_CONFLICT"):
        await gateway.commit(endorsed[1])
    await ledger.close()

    found = await read_history(fabric.settings(), history.federation)
    assert [placed.digest for placed in found.decisions[1:]] == [blake3(winner).digest()]
    assert found.decisions[1].transaction_id == endorsed[0].transaction_id


@pytest.mark.parametrize("damage", ["content", "header", "gap"])
async def test_altered_blocks_are_noticed(gateway, damage):
    blocks = [block async for block in gateway.blocks()]
    if damage == "content":
        blocks[1].data.data[0] += b"\0"
    elif damage == "header":
        blocks[2].header.previous_hash = bytes(32)
    else:
        del blocks[1]
    history = FabricHistory()
    with pytest.raises(RefusedError, match="broken_chain"):
        for block in blocks:
            add_block(history, block, "dppfl", bytes(32))
