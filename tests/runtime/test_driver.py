"""The asyncio driver, where it differs from the simulator's."""

import errno

import pytest
from core_tasks import adding, run

from dppfl.agents.node import commands
from dppfl.runtime.driver import Driver


@pytest.mark.parametrize("failing", [commands.Store, commands.ShowChain])
def test_nothing_that_was_to_follow_a_failed_write_is_carried_out(failing, tmp_path, monkeypatch):
    """A key would be announced that is not stored, or the bookmark pass a round with no history."""
    carry_out, failed, afterwards = Driver._carry_out, [], []

    def fail_once(driver, command):
        if failed:
            afterwards.append(command)
        elif isinstance(command, failing) and driver.node.chain.state.record:
            failed.append(command)
            driver._loop.call_soon(driver._obey)  # As any reader or sender may, before the end.
            raise OSError(errno.ENOSPC, "the disk is full")
        carry_out(driver, command)

    monkeypatch.setattr(Driver, "_carry_out", fail_once)
    with pytest.raises(Exception, match="the disk is full"):
        run(adding(lambda _: 1), tmp_path, rounds=2)
    assert not [c for c in afterwards if isinstance(c, commands.SaveBookmark | commands.Store)]
