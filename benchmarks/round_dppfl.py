"""Time whole dppfl rounds without training, through `dppfl.run`. Prints one JSON object."""

import argparse
import json
import resource
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np

import dppfl


class NoTraining:
    """Returns ready-made weights, and notes the clocks whenever a new round reaches it."""

    def __init__(self, clients: int, parameters: int) -> None:
        generator = np.random.default_rng(0)
        self.local = [2 * generator.random(parameters, np.float32) - 1 for _ in range(clients)]
        self.clocks: dict[int, tuple[float, float]] = {}

    def initial_weights(self) -> dict[str, np.ndarray]:
        return {"w": np.zeros_like(self.local[0])}

    def train(
        self, weights: dict[str, np.ndarray], context: dppfl.Context
    ) -> dict[str, np.ndarray]:
        self.clocks.setdefault(context.round, (time.perf_counter(), time.process_time()))
        return {"w": self.local[context.client]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as JSON")
    options = parser.parse_args()

    task = NoTraining(options.clients, options.parameters)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        # A round is timed from its first training call to the next round's, so one more is run.
        result = dppfl.run(
            task,
            clients=options.clients,
            rounds=options.rounds + 1,
            out=out,
            progress=False,
            **options.settings,
        )
        last = result.rounds[-1]
        uploads = (out / "log/vectors" / f"{last.number:06d}").glob("client-*")
        upload_bytes = max(path.stat().st_size for path in uploads)

    mean = sum(task.local[client].astype(np.float64) for client in last.clients) / len(last.clients)
    error = float(np.abs(result.weights["w"] - mean).max())
    if error > 1e-5:
        raise SystemExit(f"the model is {error} away from the counted clients' mean")
    spans = np.array([np.subtract(end, start) for start, end in pairwise(task.clocks.values())])
    figures = {
        "wall_s": statistics.median(spans[:, 0]),
        "cpu_s": statistics.median(spans[:, 1]),
        "rounds_s": [round(span, 4) for span in spans[:, 0]],
        "vector_bytes_per_parameter": upload_bytes / options.parameters,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "error": error,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
