"""The operator's ways past a round that waits and a run that is blocked, on Kafka."""

import asyncio

import pytest
from deployments import TASK, agents_of, cli_beside, count_in, init, run_to_end, running, state_when

from dppfl.schemas.errors import RunError
from dppfl.schemas.wire.reasons import Ending, SkipReason

pytest_plugins = ["broker_fixtures"]
pytestmark = pytest.mark.broker

NEWCOMERS = ["ash", "elm", "oak"]
ENROL_THEM = [f"--name={name}" for name in NEWCOMERS]


@pytest.mark.parametrize("remedy", ["revoke", "enrol", "stop"])
async def test_an_order_acts_at_once_on_a_round_that_waits(kafka, tmp_path, remedy):
    root = init(tmp_path, kafka.url, "--clients", 4, "--set", "deadlines.silence=3", rounds=1000)
    async with running(root, agents_of(4)) as agents:
        await state_when(kafka, root, lambda state: state.standing.committed)
        agents.pop("client-3").cancel()
        await state_when(kafka, root, lambda s: s.standing.committed and s.standing.skips_in_a_row)
        if remedy == "revoke":
            assert "client-3 would leave" in await cli_beside("revoke", root, "client-3", code=2)
            await cli_beside("revoke", root, "client-3", "--alone")
            await state_when(kafka, root, lambda s: s.record and len(s.record.counted) == 3)
        elif remedy == "enrol":
            await cli_beside("enrol", root, *ENROL_THEM)
            waited = SkipReason.FOR_NEWCOMERS
            await state_when(kafka, root, lambda s: s.record and s.record.skip_reason is waited)
            async with running(root, NEWCOMERS):
                await state_when(kafka, root, lambda s: s.record and "ash" in s.record.counted)
            return
        await cli_beside("amend", root, "--stop")
        await asyncio.gather(*agents.values())
    assert "PASS" in await cli_beside("audit", root / "operator")


async def test_a_blocked_run_names_the_client_and_goes_on_with_another_ratio(kafka, tmp_path):
    source = TASK.replace("+ 1}", "+ (3001 if context.client == 1 and context.committed else 1)}")
    root = init(tmp_path, kafka.url, source=source)
    async with running(root) as agents:
        for agent in agents.values():
            with pytest.raises(RunError, match=r"1 of 2 .*client-1 \(outlier\).*`dppfl amend`"):
                await agent
    assert count_in(root / "committer") == count_in(root / "client-0") == 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dppfl.runtime.orders.RECORDING_WAIT_S", 0)
        assert "goes on once" in await cli_beside("amend", root, "--outlier-ratio", "inf")
    await run_to_end(root)
    assert count_in(root / "client-0") == 1 + 3003 / 3
    assert "PASS: 2 models" in await cli_beside("audit", root / "operator")


async def test_a_run_that_a_revocation_ends_goes_on_with_newcomers(kafka, tmp_path, monkeypatch):
    root = init(tmp_path, kafka.url, "--clients", 4, rounds=1000)
    async with running(root, agents_of(4)) as agents:
        await state_when(kafka, root, lambda state: state.standing.committed)
        assert "The run ends" in await cli_beside("revoke", root, "client-2", "client-3")
        for name in agents_of(2):
            with pytest.raises(RunError, match="`dppfl enrol`"):
                await agents[name]
    ended = await state_when(kafka, root, lambda state: state.standing.ending)
    assert ended.standing.ending is Ending.TOO_FEW_CLIENTS_LEFT

    monkeypatch.setattr("dppfl.runtime.orders.RECORDING_WAIT_S", 0)
    await cli_beside("enrol", root, *ENROL_THEM)
    await cli_beside("amend", root, "--rounds", rounds := ended.standing.committed + 1)
    await run_to_end(root, [*agents_of(2), *NEWCOMERS])
    assert count_in(root / "ash") == rounds
    assert "PASS" in await cli_beside("audit", root / "ash")
