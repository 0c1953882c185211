"""Time Flower's SecAgg+ rounds at their best: one process, no network, no disk, no training.

Run it with a Python that has `flwr` 1.42. Prints one JSON object.
"""

import argparse
import json
import logging
import math
import os
import statistics
import time

import numpy as np

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

from flwr import app, common, server
from flwr.client.mod import secaggplus_mod
from flwr.common.secure_aggregation import secaggplus_constants as secagg
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import SecAggPlusWorkflow, constant
from flwr.supercore.task_identity import TaskIdentity

FIRST_NODE = 10
SAMPLES = 1000  # Flower's default largest weight, at which it quantises most finely.


class Federation:
    """Stands in for Flower's transport: each message is a function call on its client."""

    def __init__(self, updates: list[np.ndarray], dropouts: int) -> None:
        self.nodes = range(FIRST_NODE, FIRST_NODE + len(updates))
        self.dropouts = self.nodes[:dropouts]
        self.contexts = {node: _context(node) for node in self.nodes}
        # Serialised beforehand, so that this counts as training and not as Flower's protocol.
        self.results = {
            node: fitres_to_recorddict(
                common.FitRes(
                    common.Status(common.Code.OK, ""),
                    common.ndarrays_to_parameters([update]),
                    SAMPLES,
                    {},
                ),
                keep_input=False,
            )
            for node, update in zip(self.nodes, updates, strict=True)
        }

    def send_and_receive(self, messages: list[app.Message], **_: object) -> list[app.Message]:
        return [reply for message in messages if (reply := self.answer(message))]

    def answer(self, message: app.Message) -> app.Message | None:
        node = message.metadata.dst_node_id
        # One record serves several messages, and the client changes it.
        settings = app.ConfigRecord(dict(message.content[secagg.RECORD_KEY_CONFIGS]))
        uploading = settings[secagg.Key.STAGE] == secagg.Stage.COLLECT_MASKED_VECTORS
        if uploading and node in self.dropouts:
            return None
        message.content = app.RecordDict(
            dict(message.content, **{secagg.RECORD_KEY_CONFIGS: settings})
        )
        return secaggplus_mod(
            message,
            self.contexts[node],
            lambda asked, _: app.Message(self.results[node], reply_to=asked),
        )


def _context(node: int) -> app.Context:
    return app.Context(1, node, {}, app.RecordDict(), {})


def time_round(updates: list[np.ndarray], dropouts: int) -> tuple[float, float]:
    federation, context = Federation(updates, dropouts), server.LegacyContext(_context(1))
    for node in federation.nodes:
        context.client_manager.register(GridClientProxy(node, federation, 1))
    context.state[constant.MAIN_CONFIGS_RECORD] = app.ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    context.state[constant.MAIN_PARAMS_RECORD] = app.ArrayRecord([np.zeros_like(updates[0])])
    neighbours = int(2 * math.log2(len(updates))) | 1
    workflow = SecAggPlusWorkflow(neighbours, neighbours // 2 + 1, max_weight=float(SAMPLES))

    wall, cpu = time.perf_counter(), time.process_time()
    workflow(federation, context)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    [model] = context.state[constant.MAIN_PARAMS_RECORD].to_numpy_ndarrays()
    mean = sum(update.astype(np.float64) for update in updates[dropouts:]) / len(updates[dropouts:])
    if np.abs(model - mean).max() > 1e-5:
        raise SystemExit("Flower's round did not give the mean")
    return wall, cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--parameters", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dropout", type=float, default=0.0)
    options = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = 1, 1, 1

    generator = np.random.default_rng(0)
    updates = [
        2 * generator.random(options.parameters, np.float32) - 1 for _ in range(options.clients)
    ]
    dropouts = round(options.dropout * options.clients)
    walls, cpus = zip(*(time_round(updates, dropouts) for _ in range(options.rounds)), strict=True)
    print(json.dumps({"wall_s": statistics.median(walls), "cpu_s": statistics.median(cpus)}))


if __name__ == "__main__":
    main()
