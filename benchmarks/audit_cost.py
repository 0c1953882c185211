"""Times the audit against the run that it checks, and the other commands that read a run.

    python benchmarks/audit_cost.py [CLIENTS,PARAMETERS,ROUNDS ...]

The task adds a constant and does no training, so all of the run's time is protocol work. Each
figure is of a whole process, start-up included.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = ["20,1000,20", "20,1000,200", "200,1000,20", "20,1000000,2", "20,1000000,20"]
TASK = """
import numpy as np

class Constant:
    def initial_weights(self):
        return {{"weight": np.zeros({parameters}, np.float32)}}

    def train(self, weights, context):
        weights["weight"] += 0.001 * context.client
        return weights
"""


def measured(*arguments: object) -> str:
    command = [sys.executable, "-m", "dppfl", *map(str, arguments)]
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return f"{seconds:6.2f} s, {cpu:6.2f} s of CPU, {usage.ru_maxrss / 1024:4.0f} MiB"


def main() -> None:
    for size in sys.argv[1:] or SIZES:
        clients, parameters, rounds = map(int, size.split(","))
        with tempfile.TemporaryDirectory() as scratch:
            task, run, archive = (Path(scratch, name) for name in ("task.py", "run", "run.tar"))
            task.write_text(TASK.format(parameters=parameters))
            terms = ("--task", f"{task}:Constant", "--clients", clients, "--rounds", rounds)
            print(f"{clients} clients, {parameters:,} parameters, {rounds} rounds")
            print("  run          ", measured("run", "--out", run, *terms))
            print("  audit        ", measured("audit", run))
            print("  status       ", measured("status", run))
            print("  export       ", measured("export", run, "--out", archive))
            print("  audit archive", measured("audit", archive))
            print("  prune        ", measured("prune", run))
            print(f"  log           {archive.stat().st_size / 1e6:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
