"""The decisions of whole runs, today's and released ones, given to the chaincode in memory."""

import json
import pickle
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from audit_support import Run
from core_tasks import adding
from ledger_history import ledger_on, states_after
from memory_channel import MemoryChannel

from dppfl.chaincode_adapter.fabric.records import Kind, key_of
from dppfl.protocol.contract.state import State

pytest_plugins = ["fabric_fixtures", "released_code"]

# Makes the pickled calls, and pickles the stored values after each, or the reason for a refusal.
RELEASED_CHAINCODE = """
import pathlib, pickle, sys, types
from dppfl.chaincode_adapter.fabric_chaincode import Chaincode, ChaincodeError

path, values, after = pathlib.Path(sys.argv[1]), {}, []
try:
    for call in pickle.loads(path.read_bytes()):
        writes = {}
        transaction = types.SimpleNamespace(get=values.get, put=writes.__setitem__, **call)
        Chaincode(frozenset([transaction.organisation]))(transaction)
        after.append(values := values | writes)
except ChaincodeError as error:
    after = str(error)
path.write_bytes(pickle.dumps(after))
"""


async def record(channel, run, start=0):
    decisions = run.decisions()
    async with ledger_on(channel, decisions[0].federation) as ledger:
        for decision in decisions[start:]:
            await ledger.submit(decision.raw, run.vectors)


def with_released_chaincode(release, channel, scratch):
    kept = ("id", "organisation", "arguments", "transient")
    calls = [{name: getattr(each, name) for name in kept} for each in channel.valid]
    (path := scratch / "calls").write_bytes(pickle.dumps(calls))
    release.python("-c", RELEASED_CHAINCODE, path)
    return pickle.loads(path.read_bytes())


async def test_a_rounds_record_is_strict_json_whatever_the_rules_put_into_it(memory, tmp_path):
    task = adding(lambda context: 1e6 if context.client == 0 else 1e-9)
    settings = {"clip_ratio": 2, "outlier_ratio": float("inf"), "deadlines": {"silence": 60}}
    run = Run.make(tmp_path / "run", task, rounds=1, **settings)
    await record(memory, run)
    answer = memory.query("round", run.federation.hex(), "1")
    described = json.loads(answer, parse_constant=pytest.fail)
    fit = described["fit"]
    assert (fit["shortened"], list(fit["long"])) == (["client-0"], ["client-0"])
    assert (described["proved"], described["failure"], described["ranges"]) == (True, None, 1)


@pytest.mark.parametrize("name", ["dropouts", "cohorts"])
async def test_it_takes_over_from_the_released_chaincode_at_any_step(
    release, memory, tmp_path, name
):
    run = released_run(name, tmp_path)
    await record(memory, run)
    federation = run.decisions()[0].federation
    *_, final = states_after(event.raw for event in run.decisions())
    stored = with_released_chaincode(release, memory, tmp_path)
    assert len(stored) == len(run.decisions())
    head = key_of(federation, Kind.HEAD)
    for height, values in enumerate(stored, 1):
        upgraded = MemoryChannel()
        upgraded.values = values
        await record(upgraded, run, start=height)
        assert upgraded.values[head] == memory.values[head]
        assert state_on(upgraded, federation) == final


def released_run(name, folder):
    with tarfile.open(Path(__file__).parents[1] / f"released/{name}.tar.xz") as packed:
        packed.extractall(folder, filter="data")
    return Run(folder / name, {"committer": SimpleNamespace(federation=None)})  # It has no keys.


def state_on(channel, federation):
    return State.load(lambda key: channel.values.get(key_of(federation, Kind.STATE, key)))


async def test_the_released_chaincode_refuses_a_new_federation(release, memory, tmp_path):
    await record(memory, Run.make(tmp_path / "run", rounds=1))
    assert with_released_chaincode(release, memory, tmp_path).startswith("malformed")
