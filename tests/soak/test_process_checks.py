"""The checks that end a soak of real processes must be able to fail."""

import numpy as np
import pytest
from deployments import init
from safetensors.numpy import save_file

from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.chain import Chain
from dppfl.protocol.contract.values import RoundRecord
from dppfl.schemas.wire.reasons import DropReason, HaltReason
from dppfl.soak.processes import pool as process_pool
from dppfl.soak.processes.checks import ExpectedModel, Fairness, audit_problems, memory_problems
from dppfl.soak.processes.task import PARAMETERS


@pytest.mark.parametrize(("leak_bytes", "problems"), [(0, 0), (400_000, 1)])
def test_growing_memory_is_found(tmp_path, leak_bytes, problems):
    agent = process_pool.Process("client-0", [], tmp_path / "log")
    agent._lives = [[500 * 2**20], [70 * 2**20 + leak_bytes * round for round in range(100)]]
    assert len(list(memory_problems([agent]))) == problems


def test_a_model_that_counts_a_round_too_many_is_found(tmp_path):
    root = init(tmp_path, "kafka://127.0.0.1:9092")
    for name in ("committer", "client-0", "client-1", "client-2"):
        tally = np.full(PARAMETERS, 1 / 3 if name == "client-1" else 0.0)
        save_file({"tally": tally}, AgentFolder(root / name).run.model)
    state = Chain.begin(AgentFolder(root / "operator").genesis).state
    [problem] = ExpectedModel(3).problems(state, root)
    assert "client-1's model" in problem


@pytest.mark.parametrize("options", [(), ("--set", "field=compact", "--set", "range=2")])
def test_a_wrong_model_is_found_even_if_all_agree_on_it(tmp_path, options):
    root = init(tmp_path, "kafka://127.0.0.1:9092", *options)
    for name in ("committer", "client-0", "client-1", "client-2"):
        save_file({"tally": np.ones(PARAMETERS)}, AgentFolder(root / name).run.model)
    state = Chain.begin(AgentFolder(root / "operator").genesis).state
    assert len(list(ExpectedModel(3).problems(state, root))) == 4


def closed(counted="", **facts):
    usual = {"number": 1, "outcome": "committed", "dropped": {}, "waves": (), "capped": ()}
    return RoundRecord(counted=tuple(counted), model=b"", **usual | facts)


def test_rounds_that_single_a_client_out_are_found():
    fairness = Fairness("abcdef")
    for counted in ("abcdef", "abcd", "ef"):
        fairness.round_closed(closed(counted))
    assert not list(fairness.crowd_problems(2))
    fairness.round_closed(closed("abcef"))
    assert list(fairness.crowd_problems(2)) == ["the rounds' sums single out d"]


def test_blame_among_honest_processes_is_found():
    fairness = Fairness("abc")
    fairness.round_closed(closed(dropped={"a": DropReason.LEFT_BEFORE_PROOF}))
    fairness.round_closed(closed(dropped={"b": DropReason.WRONG_MASK}))
    fairness.round_closed(closed(outcome="abandoned", failure=HaltReason.SUM_TOO_LONG))
    blamed, failed = fairness.blame_problems()
    assert "blames b" in blamed and "sum too long" in failed


def test_an_audit_that_does_not_pass_is_found(tmp_path):
    [problem] = audit_problems(tmp_path)
    assert "dppfl audit exited with" in problem
