"""Time round 10 and round 1,000 of one run, and then a restart. Prints one JSON object."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from round_dppfl import NoTraining, add_setting_options, chosen_settings, traffic

import dppfl


class Watched(NoTraining):
    """Also notes the process's memory as each round begins."""

    def __init__(self, clients: int, parameters: int) -> None:
        super().__init__(clients, parameters)
        self.resident_mib: dict[int, int] = {}

    def train(self, weights: dict, context: dppfl.Context) -> dict:
        if context.client == 0:
            self.resident_mib[context.round] = psutil.Process().memory_info().rss >> 20
        return super().train(weights, context)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10)
    parser.add_argument("--parameters", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=1000)
    add_setting_options(parser)
    options = parser.parse_args()

    task, last = Watched(options.clients, options.parameters), options.rounds
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"clients": options.clients, "out": Path(scratch, "run"), "progress": False}
        settings |= chosen_settings(options)
        seconds = [each.seconds for each in dppfl.run(task, rounds=last, **settings).rounds]
        restarted = time.perf_counter()
        dppfl.run(task, rounds=last + 1, extend=True, **settings)
        sent = traffic(settings["out"])
    figures = {
        "around_round_10_s": statistics.median(seconds[:20]),
        "last_rounds_s": statistics.median(seconds[-20:]),
        "round_10_mib": task.resident_mib[10],
        "last_round_mib": task.resident_mib[last],
        "restart_to_training_s": task.clocks[last + 1][0] - restarted,
        **sent,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
