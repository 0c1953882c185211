"""What every ledger must do: the embedded one, and the chaincode in memory and on real Fabric."""

import asyncio
from contextlib import aclosing

import pytest
from ledger_history import STEPS, History
from msgspec.structs import replace

from dppfl.chaincode_adapter.embedded import EmbeddedLedger
from dppfl.schemas.wire.reasons import Refusal, RefusedError

pytest_plugins = ["fabric_fixtures"]


@pytest.fixture
def history():
    return History()


@pytest.fixture(params=["embedded", "memory", pytest.param("fabric", marks=pytest.mark.fabric)])
def make_ledger(request, history, tmp_path):
    if request.param == "embedded":
        return lambda: EmbeddedLedger(tmp_path / "ledger.sqlite")
    channel = request.getfixturevalue(request.param)
    return lambda: channel.ledger(history.federation)


@pytest.fixture
async def ledger(make_ledger):
    ledger = make_ledger()
    await ledger.start()
    yield ledger
    await ledger.close()


async def take(ledger, start, count):
    async with asyncio.timeout(60), aclosing(ledger.decisions(start)) as decisions:
        return [await anext(decisions) for _ in range(count)]


async def refusal(ledger, history, decision):
    """Why the ledger refuses a decision, having checked that it changed nothing."""
    with pytest.raises(RefusedError) as refused:
        await ledger.submit(decision, history.vectors)
    assert await ledger.height() == len(history.accepted)
    return refused.value.reason


async def test_decisions_take_heights_in_order(ledger, history):
    assert await ledger.height() == 0
    steps = ("genesis", *STEPS, "open", "skip", "open")
    assert await history.record(ledger, *steps) == list(range(8))
    assert await ledger.height() == 8
    assert await take(ledger, 0, 8) == history.accepted
    assert await take(ledger, 5, 3) == history.accepted[5:]


async def test_a_recorded_decision_returns_its_old_height(ledger, history):
    await history.record(ledger, "genesis", *STEPS, "open")
    history.vectors.held.clear()
    for height, decision in enumerate(history.accepted):
        assert await ledger.submit(decision, history.vectors) == height
    assert await ledger.height() == 6


async def test_followers_wait_for_decisions_to_come(ledger, history):
    followers = [asyncio.create_task(take(ledger, start, 5 - start)) for start in (0, 1, 4)]
    await asyncio.sleep(0.05)
    await history.record(ledger, "genesis", *STEPS)
    assert await asyncio.gather(*followers) == [history.accepted[start:] for start in (0, 1, 4)]


async def test_decisions_outlive_the_client(make_ledger, history):
    for steps in (("genesis", "open", "group"), ("seal", "commit")):
        ledger = make_ledger()
        await ledger.start()
        await history.record(ledger, *steps)
        assert await take(ledger, 0, len(history.accepted)) == history.accepted
        await ledger.close()


async def test_one_decision_sent_many_times_at_once_is_recorded_once(ledger, history):
    await history.record(ledger, "genesis")
    opening = history.next("open")
    heights = await asyncio.gather(*(ledger.submit(opening, history.vectors) for _ in range(12)))
    assert heights == [1] * 12
    assert await ledger.height() == 2


async def test_of_rival_seals_exactly_one_is_recorded(ledger, history):
    await history.record(ledger, "genesis", "open", "group")
    seals = [history.signed(history.seal()) for _ in range(4)]
    outcomes = await asyncio.gather(
        *(ledger.submit(seal, history.vectors) for seal in seals), return_exceptions=True
    )
    assert [o.reason for o in outcomes if o != 3] == [Refusal.WRONG_STEP] * 3
    assert await take(ledger, 3, 1) == [seals[outcomes.index(3)]]


async def test_a_second_seal_or_commit_is_refused(ledger, history):
    await history.record(ledger, "genesis", "open", "group")
    for step in ("seal", "commit"):
        second = history.signed(getattr(history, step)())
        await history.record(ledger, step)
        assert await refusal(ledger, history, second) == Refusal.WRONG_STEP


async def test_a_wrong_grouping_is_refused(ledger, history):
    await history.record(ledger, "genesis", "open")
    group = history.group()
    (a, b), (c, d) = group.groups
    swapped = history.signed(replace(group, groups=((a, c), (b, d))))
    assert await refusal(ledger, history, swapped) == Refusal.WRONG_GROUPING
    assert await ledger.submit(history.signed(group), history.vectors) == 2


async def test_a_wrong_reputation_is_refused(ledger, history):
    await history.record(ledger, "genesis", "open", "group", "seal")
    commit = history.commit()
    raised = replace(commit, reputations=commit.reputations | {"client-0": "0.99"})
    assert await refusal(ledger, history, history.signed(raised)) == Refusal.WRONG_REPUTATION


async def test_the_committer_cannot_speak_for_the_coordinator(ledger, history):
    await history.record(ledger, "genesis")
    opening = history.open()
    in_own_name = history.signed(opening, by="committer")
    assert await refusal(ledger, history, in_own_name) == Refusal.WRONG_ROLE
    forged = history.signed(opening)[:-64] + in_own_name[-64:]
    assert await refusal(ledger, history, forged) == Refusal.FORGED


async def test_a_stranger_or_a_second_genesis_is_refused(ledger, history):
    await history.record(ledger, "genesis")
    assert await refusal(ledger, history, History().next("genesis")) == Refusal.FOREIGN
    again = history.signed(history.genesis())
    assert await refusal(ledger, history, again) == Refusal.WRONG_STEP


@pytest.mark.parametrize("junk", [b"", b"\xc1", b"not msgpack at all"])
async def test_junk_is_refused(ledger, history, junk):
    assert await refusal(ledger, history, junk) == Refusal.MALFORMED
