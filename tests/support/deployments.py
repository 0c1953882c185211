"""Deployed federations for the tests: founded by the command line, and run on one event loop."""

import asyncio
import contextlib
import urllib.error
import urllib.request

from brokers import opened
from click.testing import CliRunner

from dppfl.cli import main
from dppfl.identity.agent_folder import AgentFolder
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.deployed.agent import DeployedAgent
from dppfl.runtime.reading import LedgerReader
from dppfl.storage.model_file import load_weights

AGENTS = ["coordinator", "committer", *(f"{r}-{k}" for r in ("member", "client") for k in range(3))]

TASK = """
import numpy as np

class Count:
    def initial_weights(self):
        return {"w": np.zeros(70_000)}

    def train(self, weights, context):
        return {"w": weights["w"] + 1}
"""
SCORED_TASK = f"""{TASK}
    def evaluate(self, weights):
        return -abs(weights["w"][0] - 9)
"""


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


async def cli_beside(*arguments, code=0):
    """A command has an event loop of its own, so it runs on a thread beside the agents'."""
    return await asyncio.to_thread(cli, *arguments, code=code)


def task_in(folder, source=TASK):
    (folder / "task.py").write_text(source)
    return f"{folder / 'task.py'}:Count"


def init(folder, bus, *options, rounds=2, code=0, source=TASK):
    root = folder / "fed"
    task = task_in(folder, source)
    usual = {"--clients": 3, "--rounds": rounds, "--bus": bus, "--task": task}
    common = [part for pair in usual.items() if pair[0] not in options for part in pair]
    output = cli("init", root, *common, *options, code=code)
    return output if code else root


def run_agent(path, **overrides):
    folder = AgentFolder(path)
    return DeployedAgent(folder, folder.settings(overrides)).run()


@contextlib.asynccontextmanager
async def running(root, names=AGENTS):
    tasks = {name: asyncio.create_task(run_agent(root / name)) for name in names}
    try:
        yield tasks
    finally:
        for task in tasks.values():
            task.cancel()
        await asyncio.gather(*tasks.values(), return_exceptions=True)


async def run_to_end(root, names=AGENTS):
    async with running(root, names) as tasks:
        await asyncio.gather(*tasks.values())


def count_in(path):
    """The rounds that went into a party's model, each of which added 1 to every weight."""
    [value] = set(load_weights(AgentFolder(path).run.model)["w"].tolist())
    return value


def agents_of(clients):
    return [*AGENTS[:-3], *(f"client-{index}" for index in range(clients))]


def federation_of(root):
    return AgentFolder(root / "operator").federation.hex()


async def states_until(kafka, root, condition):
    """Each state of the ledger from its start, up to the first that meets the condition."""
    states = []
    async with opened(kafka.url, federation_of(root)) as bus:
        reader = LedgerReader(bus, Chain.begin(AgentFolder(root / "operator").genesis))
        async with contextlib.aclosing(reader.follow()) as chains:
            async for chain in chains:
                states.append(chain.state)
                if condition(chain.state):
                    return states
    raise AssertionError("a ledger is followed for ever")


async def state_when(kafka, root, condition):
    return (await states_until(kafka, root, condition))[-1]


def get(port, path):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}") as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""
