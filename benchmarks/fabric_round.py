"""Times what Fabric adds to a round, against the embedded ledger.

    python benchmarks/fabric_round.py [--clients 20] [--parameters 100000]

It starts its own network, so Fabric's programs must be on PATH. Training is a single addition,
which leaves the protocol's own time.
"""

import argparse
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import dppfl

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from fabric_network import free_ports, running_network


@dataclass
class Drift:
    parameters: int

    def initial_weights(self) -> dict[str, Any]:
        return {"w": np.zeros(self.parameters, np.float32)}

    def train(self, weights: dict[str, Any], context: Any) -> dict[str, Any]:
        return {"w": weights["w"] + np.float32(context.client)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=9, help="timed, after one to warm up")
    parser.add_argument("--batch-timeout-ms", type=int, default=100)
    options = parser.parse_args()

    def round_seconds(out: Path, **settings: Any) -> list[float]:
        result = dppfl.run(
            Drift(options.parameters),
            clients=options.clients,
            rounds=options.rounds + 1,
            out=out,
            progress=False,
            **settings,
        )
        assert all(len(each.clients) == options.clients for each in result.rounds)
        return [each.seconds for each in result.rounds[1:]]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        timings = {"embedded": round_seconds(folder / "embedded")}
        launch = (free_ports(), "--batch-timeout-ms", options.batch_timeout_ms)
        with running_network(folder / "network", *launch) as network:
            for how in ("digests", "chain", "chain+store"):
                timings[f"Fabric, {how}"] = round_seconds(
                    folder / how, config=network.settings_file(), aggregation=how
                )

    print("| Ledger | Median round, s | Slowest, s | Added, s |\n|---|---:|---:|---:|")
    for ledger, seconds in timings.items():
        median = statistics.median(seconds)
        added = median - statistics.median(timings["embedded"])
        print(f"| {ledger} | {median:.2f} | {max(seconds):.2f} | {added:.2f} |")


if __name__ == "__main__":
    main()
