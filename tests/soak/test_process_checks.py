"""The checks that end a soak of real processes must be able to fail."""

import numpy as np
import pytest
from deployments import init
from safetensors.numpy import save_file

from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.chain import Chain
from dppfl.soak.processes import pool as process_pool
from dppfl.soak.processes.checks import ExpectedModel, audit_problems, memory_problems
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


def test_an_audit_that_does_not_pass_is_found(tmp_path):
    [problem] = audit_problems(tmp_path)
    assert "dppfl audit exited with" in problem
