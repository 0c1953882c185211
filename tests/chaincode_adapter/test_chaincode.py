"""The chaincode's own logic, beyond what test_ledger_conformance.py asks of any ledger.

A test that takes `channel` runs in memory, which shows nothing about Fabric, and on real Fabric.
One that takes `memory` looks into the stored values, or changes them.
"""

import asyncio
import json
from contextlib import aclosing

import pytest
from ledger_history import STEPS, CrowdHistory, History, ledger_on, sealed
from msgspec.structs import replace
from structlog.testing import capture_logs

from dppfl.chaincode_adapter.fabric.gateway import FabricError
from dppfl.chaincode_adapter.fabric.records import Entry, Kind, key_of
from dppfl.schemas.wire.envelope import pack, unpack
from dppfl.schemas.wire.reasons import Refusal, RefusedError

pytest_plugins = ["fabric_fixtures"]

CHUNK_LENGTH = 2**16
IN_THREE_RANGES = {"clients": 4, "parameters": 20 * CHUNK_LENGTH}  # Ranges of 9, 9 and 3 chunks.


@pytest.fixture
async def gateway(channel):
    gateway = channel.gateway()
    yield gateway
    await gateway.close()


def round_record(channel, history):
    return json.loads(channel.query("round", history.federation.hex(), "1"))


async def test_queries_show_a_round_and_the_head(channel):
    async with sealed(channel) as (history, ledger):
        commit = history.commit()
        await ledger.submit(history.accept(history.signed(commit)), history.vectors)
    record = round_record(channel, history)
    assert (record["outcome"], record["counted"]) == ("committed", history.clients)
    assert (record["aggregation"], record["ranges"], record["height"]) == ("chain", 1, 4)
    assert record["sums"] == [commit.sums[0].digest.hex()]
    assert record["model"] == commit.model.digest.hex()
    status = json.loads(channel.query("status", history.federation.hex()))
    assert (status["height"], status["head"]) == (5, history.chain.head.hex())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("round", "00" * 32, "1"), "this federation has no round 1"),
        (("round", "00" * 32), "round takes FEDERATION NUMBER"),
        (("round", "mine", "1"), "64 hex digits"),
        (("entry", "00" * 32, "0"), "this federation has no entry 0"),
        (("status", "00" * 31), "64 hex digits"),
        (("rounds",), "no function 'rounds'"),
        (("record", "00" * 32), "the transient data has no"),
    ],
)
def test_a_wrong_query_says_what_is_wrong(channel, arguments, message):
    with pytest.raises(FabricError, match=message):
        channel.query(*arguments)


@pytest.mark.parametrize(
    ("options", "wrong_at"),
    [({}, 3), (IN_THREE_RANGES, 10 * CHUNK_LENGTH), (IN_THREE_RANGES, -5)],
    ids=["one transaction", "middle range", "last range"],
)
async def test_a_wrong_sum_is_refused_and_the_right_one_accepted(channel, options, wrong_at):
    async with sealed(channel, **options) as (history, ledger):
        with pytest.raises(RefusedError) as refused:
            await ledger.submit(history.signed(history.commit(wrong_at)), history.vectors)
        assert refused.value.reason == Refusal.WRONG_SUM
        assert await history.record(ledger, "commit") == [4]
    assert round_record(channel, history)["ranges"] == (3 if options else 1)


async def test_vectors_must_be_given_and_be_the_sealed_ones(channel, gateway):
    async with sealed(channel) as (history, _):
        transient = {"decision": history.signed(history.commit())}
    federation = history.federation.hex()
    with pytest.raises(FabricError, match=r"bad_vector.*is missing"):
        await gateway.endorse("record", federation, transient=transient)
    transient |= {ref.chunk_digests.hex(): bytes(ref.size) for ref in history.vectors.held}
    with pytest.raises(FabricError, match=r"bad_vector.*does not match"):
        await gateway.endorse("record", federation, transient=transient)


async def test_ranges_cannot_be_skipped_or_borrowed_from_another_claim(channel, gateway):
    async with sealed(channel, **IN_THREE_RANGES) as (history, ledger):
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


async def test_a_restarted_committer_sends_only_the_ranges_that_are_left(channel):
    async with sealed(channel, **IN_THREE_RANGES) as (history, ledger):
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


async def test_a_round_too_wide_for_a_transaction_is_recorded_by_digests(channel):
    async with sealed(channel, clients=160, parameters=CHUNK_LENGTH) as (history, ledger):
        with capture_logs() as logs:
            await history.record(ledger, "commit")
    assert (logs[0]["asked"], logs[0]["done"]) == ("chain", "digests")
    record = round_record(channel, history)
    assert (record["aggregation"], record["ranges"]) == ("digests", 0)


async def test_a_caller_from_outside_can_read_but_not_write(channel):
    history = History()
    genesis = history.next("genesis")
    outsider = channel.ledger(history.federation, "auditor")
    insider = channel.ledger(history.federation, "org2")
    with pytest.raises(FabricError, match="AuditorMSP may not write"):
        await outsider.submit(genesis, history.vectors)
    assert await outsider.height() == 0
    await insider.submit(genesis, history.vectors)
    assert await outsider.height() == 1
    await asyncio.gather(outsider.close(), insider.close())


async def test_federations_on_one_channel_keep_apart(channel):
    histories = [History(), History()]
    ledgers = [channel.ledger(history.federation) for history in histories]
    with pytest.raises(RefusedError, match="foreign"):
        await ledgers[0].submit(History().next("genesis"), histories[0].vectors)
    await asyncio.gather(
        *(h.record(ledger, "genesis", *STEPS) for h, ledger in zip(histories, ledgers, strict=True))
    )
    for history, ledger in zip(histories, ledgers, strict=True):
        member = channel.ledger(history.federation, "org2")
        async with aclosing(member.decisions(0)) as decisions:
            assert [await anext(decisions) for _ in range(5)] == history.accepted
        await asyncio.gather(member.close(), ledger.close())


async def test_an_entry_is_found_by_the_fingerprint_as_openssl_prints_it(channel):
    async with sealed(channel) as (history, _):
        answer = channel.query("entry", history.federation.hex(":").upper(), "2", hex=True)
    entry = unpack(bytes.fromhex(answer), Entry)
    assert (entry.height, entry.decision) == (2, history.accepted[2])


async def test_a_skipped_round_names_no_aggregation(channel):
    history = History()
    ledger = channel.ledger(history.federation)
    await history.record(ledger, "genesis", "open", "skip")
    await ledger.close()
    record = round_record(channel, history)
    assert (record["outcome"], record["height"]) == ("skipped", 2)
    assert "aggregation" not in record


async def test_a_seal_that_would_leave_under_a_crowd_outside_is_refused(channel):
    history = CrowdHistory(clients=10, crowd=3)
    async with ledger_on(channel, history.federation) as ledger:
        await history.record(ledger, "genesis", "open", "group")
        groups = history.state.round.waves[0]
        broken = next(group for group in groups if len(group) == 2)
        whole = [group for group in groups if group != broken]
        with pytest.raises(RefusedError) as refused:
            await ledger.submit(history.signed(history.seal_of(whole, broken[0])), history.vectors)
        assert (refused.value.reason, await ledger.height()) == (Refusal.WRONG_GROUPING, 3)

        *sealed_groups, beside = whole
        lawful = history.signed(history.seal_of(sealed_groups, broken[0]))
        await ledger.submit(history.accept(lawful), history.vectors)
        await history.record(ledger, "commit")
    (wait,) = round_record(channel, history)["waits"]
    assert (set(wait["clients"]), wait["awaited"]) == (set(beside), [broken[0]])


async def test_only_a_sound_commits_own_ranges_can_be_checked(channel, gateway):
    async with sealed(channel, **IN_THREE_RANGES) as (history, _):
        commit = history.commit()
    raised = replace(commit, reputations=commit.reputations | {"client-0": "0.99"})
    for payload, first, message in (
        (commit, "1", "no range starts at chunk '1'"),
        (commit, "18", "no range starts at chunk '18'"),  # The last goes with the commit itself.
        (commit, "0", "bad_vector.*is missing"),
        (raised, "0", "wrong_reputation"),
    ):
        with pytest.raises(FabricError, match=message):
            await gateway.endorse(
                "check_range",
                history.federation.hex(),
                first,
                transient={"decision": history.signed(payload)},
            )


async def test_only_a_commit_has_a_plan(channel, gateway):
    history = History()
    transient = {"decision": history.next("genesis")}
    with pytest.raises(FabricError, match="only a commit has sums"):
        await gateway.evaluate("plan", history.federation.hex(), transient=transient)


async def test_with_digests_alone_a_wrong_sum_is_left_to_the_audit(channel):
    async with sealed(channel, aggregation="digests") as (history, ledger):
        wrong = history.signed(history.commit(wrong_at=3))
        history.vectors.held.clear()
        assert await ledger.submit(wrong, history.vectors) == 4
    assert round_record(channel, history)["ranges"] == 0


async def test_uploads_stored_in_ranges_are_read_back_whole(channel):
    options = {"aggregation": "chain+store", "parameters": 3 * CHUNK_LENGTH}  # Four chunks.
    async with sealed(channel, **options) as (history, ledger):
        uploads = history.state.round.uploads
        await history.record(ledger, "commit")
    record = round_record(channel, history)
    assert (record["aggregation"], record["ranges"]) == ("chain+store", 2)
    for client, upload in uploads.items():
        asked = ("upload", history.federation.hex(), "1", client)
        stored = "".join(channel.query(*asked, chunk, hex=True) for chunk in "0123")
        assert bytes.fromhex(stored) == history.vectors.held[upload].tobytes()


@pytest.mark.parametrize("aggregation", ["chain", "chain+store", "digests"])
async def test_no_vector_is_written_but_the_uploads_asked_for(memory, aggregation):
    async with sealed(memory, aggregation=aggregation) as (history, ledger):
        uploads = set(history.state.round.uploads.values())
        await history.record(ledger, "commit")
    written = b"".join(memory.values.values())
    found = {ref for ref, data in history.vectors.held.items() if data.tobytes() in written}
    assert found == (uploads if aggregation == "chain+store" else set())


@pytest.mark.parametrize("function", ["record", "check_range", "ping"])
async def test_every_function_that_writes_is_barred_to_an_outsider(channel, function):
    outsider = channel.gateway("auditor")
    with pytest.raises(FabricError, match=r"403, AuditorMSP may not write.*Org1MSP, Org2MSP"):
        await outsider.endorse(function, "00" * 32, transient={})
    await outsider.close()


async def test_a_ping_and_a_repeat_write_nothing(memory):
    async with sealed(memory) as (history, _):
        repeat = {"decision": history.accepted[1]}
    for arguments in (["ping"], ["record", history.federation.hex()]):
        transaction, _ = memory.simulate("Org1MSP", arguments, repeat)
        assert (transaction.writes, transaction.event) == ({}, None)


async def test_of_two_decisions_endorsed_for_one_height_the_second_is_invalid(memory):
    history = History()
    await history.record(memory.ledger(history.federation), "genesis", "open")
    first, second = (
        memory.simulate("Org1MSP", ["record", history.federation.hex()], {"decision": decision})[0]
        for decision in (history.signed(history.group()), history.signed(history.skip()))
    )
    assert key_of(history.federation, Kind.HEAD) in first.writes.keys() & second.reads.keys()
    memory.commit(first)
    with pytest.raises(FabricError, match="MVCC_READ_CONFLICT"):
        memory.commit(second)


@pytest.mark.parametrize(
    ("key", "named"),
    [((Kind.HEAD,), "chaincode format 2"), ((Kind.STATE, "charter"), "ledger state format 2")],
)
async def test_values_of_a_later_format_are_refused(memory, key, named):
    async with sealed(memory) as (history, ledger):
        memory.values[key_of(history.federation, *key)] = pack({"format": 2, "unheard of": 1})
        with pytest.raises(RefusedError) as refused:
            await history.record(ledger, "commit")
    assert (refused.value.reason, refused.value.detail) == (Refusal.UNKNOWN_VERSION, named)
