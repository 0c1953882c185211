"""Follow docs/deployment.md on three network namespaces with delay, loss and a partition.

Runs the guide's `# on HOST` blocks as they stand, as root, with `dppfl` on PATH. Each host has a
home of its own, and `scp` is replaced by a copy between those homes.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from lossy_network import Network

REPOSITORY = Path(__file__).resolve().parent.parent
HOSTS = {"hub": "10.0.0.1", "north": "10.0.0.2", "south": "10.0.0.3"}
PRELUDE = 'scp() { local to=${!#}; cp "${@:1:$#-1}" "../${to/://}"; }\n'


def partition(network: Network, log: Path, seconds: float) -> None:
    while not (log.exists() and "round=2" in log.read_text()):
        time.sleep(0.2)
    print(f"=== south is cut off for {seconds:g} s", flush=True)
    network.cut_off = {"south"}
    time.sleep(seconds)
    network.cut_off = set()
    print("=== south is back", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delay", type=float, default=0.1, help="seconds, in each direction")
    parser.add_argument("--loss", type=float, default=0.05, help="in each direction")
    parser.add_argument("--partition", type=float, default=40, help="seconds")
    options = parser.parse_args()
    guide = (REPOSITORY / "docs" / "deployment.md").read_text()
    root = Path(tempfile.mkdtemp(prefix="dppfl-hosts-"))
    print(f"=== the hosts' homes are in {root}", flush=True)
    for host in HOSTS:
        (root / host).mkdir()
        (root / host / "dppfl").symlink_to(REPOSITORY)

    with contextlib.ExitStack() as stack:
        network = stack.enter_context(Network(HOSTS, options.delay, options.loss).running())
        watched = root / "hub" / "coordinator.log"
        arguments = (network, watched, options.partition)
        threading.Thread(target=partition, args=arguments, daemon=True).start()
        for host, block in re.findall(r"```sh\n# on (\w+)\n(.*?)```", guide, re.DOTALL):
            print(f"=== on {host}\n{block}", end="", flush=True)
            command = network.command(host, "bash", "-ec", PRELUDE + block)
            shell = subprocess.Popen(command, cwd=root / host, process_group=0)
            stack.callback(stop_group, shell.pid)
            if shell.wait():
                raise SystemExit(f"that block exited with {shell.returncode}")

        models = [root / "hub/own/committer", *root.glob("*/own/*-[0-9]")]
        give_up = time.monotonic() + 120
        paths = [folder / "run" / "model.safetensors" for folder in models]
        while not all(path.exists() for path in paths) and time.monotonic() < give_up:
            time.sleep(1)
        if len({path.read_bytes() for path in paths}) != 1:
            raise SystemExit("the parties' models differ")
        print(f"=== {len(paths)} equal models; {network.carried:,} packets, {network.lost:,} lost")


def stop_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)


if __name__ == "__main__":
    main()
