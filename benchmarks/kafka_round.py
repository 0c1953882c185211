"""Time a round of separate agent processes on a running Kafka, with no training."""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import datetime
from itertools import pairwise
from pathlib import Path

TASK = """
import numpy as np

class Idle:
    def initial_weights(self):
        return {{"w": np.zeros({parameters}, np.float32)}}

    def train(self, weights, context):
        return {{"w": weights["w"] + 0.001}}
"""
DPPFL = [sys.executable, "-m", "dppfl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bus")
    parser.add_argument("--clients", type=int, default=3)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=40)
    options, for_init = parser.parse_known_args()
    if options.rounds < 2:
        parser.error("--rounds must be at least 2, since the first round includes the start")
    with tempfile.TemporaryDirectory() as folder:
        task, root = Path(folder, "task.py"), Path(folder, "fed")
        task.write_text(TASK.format(parameters=options.parameters))
        init = ["init", str(root), f"--task={task}:Idle", f"--bus={options.bus}", *for_init]
        init += [f"--clients={options.clients}", f"--rounds={options.rounds}"]
        subprocess.run([*DPPFL, *init], check=True, capture_output=True)
        running, peak_mib = {}, Counter()
        try:
            for party in sorted(set(root.iterdir()) - {root / "operator"}):
                verb = "bridge" if party.name == "bridge" else "agent"
                with (party / "log").open("w") as log:
                    process = subprocess.Popen([*DPPFL, verb, str(party)], stderr=log)
                running[process.pid] = party, process
            while running:
                if [party.name for party, _ in running.values()] == ["bridge"]:
                    os.kill(next(iter(running)), signal.SIGTERM)
                pid, status, usage = os.wait4(-1, 0)
                party, _ = running.pop(pid)
                if status:
                    raise SystemExit((party / "log").read_text())
                role = party.name.partition("-")[0]
                peak_mib[role] = max(peak_mib[role], usage.ru_maxrss // 1024)
        finally:
            for _, process in running.values():
                process.terminate()
                process.wait()
        stamps = re.findall(r"(\S+) .*round committed", (root / "committer" / "log").read_text())
    times = map(datetime.fromisoformat, stamps)
    seconds = sorted((after - before).total_seconds() for before, after in pairwise(times))
    found = {"median_s": statistics.median(seconds), "slowest_s": seconds[-1], "peak_mib": peak_mib}
    print(json.dumps(vars(options) | found | {"load": round(os.getloadavg()[0], 1)}))


if __name__ == "__main__":
    main()
