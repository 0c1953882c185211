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
from public_record import audited_rounds, upload_size

import dppfl
from dppfl.schemas.wire.topics import Topic

# Holders answer on the last one too, so a client's share of these errs on the high side.
CLIENTS_TOPICS = (Topic.READY, Topic.UPLOAD, Topic.PROOF)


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


def add_setting_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--proofs", choices=("auto", "always", "never"))
    parser.add_argument("--field", choices=("auto", "standard", "compact"))
    parser.add_argument("--settings", type=json.loads, default={}, help="more settings, as JSON")


def chosen_settings(options: argparse.Namespace) -> dict[str, object]:
    chosen = {name: value for name in ("proofs", "field") if (value := getattr(options, name))}
    if options.field == "compact":
        chosen["range"] = 2  # Every weight lies between −1 and 1.
    return chosen | options.settings


def traffic(out: Path) -> dict[str, float]:
    """What a client sends in the run's last round: its masked vector, and that with its events."""
    last = [each for each in audited_rounds(out) if each.record][-1]
    senders = {event.sender for event in last.timeline if event.kind == "Upload"}
    sent = sum(last.bytes_sent[topic] for topic in CLIENTS_TOPICS) / len(senders)
    parameters = last.state.layout.parameters
    return {
        "vector_bytes_per_parameter": upload_size(last),
        "sent_bytes_per_parameter": sent / parameters,
        "proved": last.record.proved,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=9)
    add_setting_options(parser)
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
            **chosen_settings(options),
        )
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        sent = traffic(out)

    last = result.rounds[-1]
    mean = sum(task.local[client].astype(np.float64) for client in last.clients) / len(last.clients)
    error = float(np.abs(result.weights["w"] - mean).max())
    if error > 1e-5:
        raise SystemExit(f"the model is {error} away from the counted clients' mean")
    spans = np.array([np.subtract(end, start) for start, end in pairwise(task.clocks.values())])
    figures = {
        "wall_s": statistics.median(spans[:, 0]),
        "cpu_s": statistics.median(spans[:, 1]),
        "rounds_s": [round(span, 4) for span in spans[:, 0]],
        **sent,
        "peak_mib": peak_mib,
        "error": error,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
