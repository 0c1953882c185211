"""A real Fabric network, started by the launcher that users run."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from dppfl.chaincode_adapter.fabric.gateway import FabricError, Gateway
from dppfl.chaincode_adapter.fabric.ledger import FabricLedger
from dppfl.schemas.settings.fabric_file import read_fabric_settings

LAUNCHER = Path(__file__).parents[2] / "compose" / "local" / "fabric"
PROGRAMS = ("peer", "orderer", "osnadmin", "configtxgen", "cryptogen")
PORT_COUNT = 6
LIFETIME_S = 900  # Ends a network whose test process was killed.


@dataclass
class Network:
    folder: Path

    def settings_file(self, party="org1"):
        return self.folder / f"{party}.toml"

    def settings(self, party="org1"):
        return read_fabric_settings(self.settings_file(party))

    def kill(self, node):
        """The launcher starts the node again a second later."""
        os.kill(int((self.folder / node / "pid").read_text()), signal.SIGKILL)

    def ledger(self, federation, party="org1"):
        return FabricLedger(self.settings(party), federation)

    def gateway(self, party="org1"):
        return Gateway(self.settings(party))

    def query(self, *arguments, hex=False):
        """Through Fabric's own command, as the docs show it."""
        script = '. "$0/org1.env" && exec peer chaincode query -C dppfl -n dppfl -c "$@"'
        call = [json.dumps({"Args": arguments}), *(["--hex"] if hex else [])]
        done = subprocess.run(
            ["sh", "-c", script, self.folder, *call], capture_output=True, text=True
        )
        if done.returncode:
            raise FabricError(done.stderr)
        return done.stdout.strip()


def launcher_environment():
    return os.environ | {"PATH": f"{os.environ['PATH']}{os.pathsep}{Path(sys.executable).parent}"}


def require_programs():
    if missing := [name for name in PROGRAMS if not shutil.which(name)]:
        pytest.skip(f"Fabric's programs are not on PATH: {', '.join(missing)}")


def free_ports():
    """The first of a run of free ports, below those that the kernel hands to connections."""
    while True:
        first = random.SystemRandom().randrange(20_000, 30_000)
        with suppress(OSError):
            for port in range(first, first + PORT_COUNT):
                socket.create_server(("127.0.0.1", port)).close()
            return first


@contextmanager
def running_network(folder, *arguments):
    require_programs()
    command = [sys.executable, LAUNCHER, folder, *map(str, arguments)]
    if shutil.which("timeout"):
        command = ["timeout", str(LIFETIME_S), *command]
    with subprocess.Popen(
        command, env=launcher_environment(), stdout=subprocess.PIPE, text=True
    ) as launcher:
        try:
            assert "Fabric is ready" in launcher.stdout.readline()
            yield Network(folder)
        finally:
            launcher.terminate()


async def wait_for_height(network, federation, height):
    """Until the second organisation's peer has that many of a federation's decisions."""
    ledger = network.ledger(federation, "org2")
    async with aclosing(ledger.decisions(height - 1)) as decisions:
        await anext(decisions)
    await ledger.close()
