"""Repeats the paper's figure 7: time and throughput of 100 to 500 invokes and queries.

    python benchmarks/fabric_transactions.py

It starts its own network, so Fabric's programs must be on PATH. An invoke records a round's signed
opening, from endorsement to commit, and a query reads it back. One federation's decisions form a
chain and cannot overlap, so each transaction of a burst belongs to a federation of its own.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from dppfl.chaincode_adapter.fabric.gateway import Gateway
from dppfl.chaincode_adapter.fabric.records import DECISION, Entry
from dppfl.schemas.wire.envelope import unpack

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from fabric_network import Network, free_ports, running_network, wait_for_height
from ledger_history import History

BURSTS = (100, 200, 300, 400, 500)


async def time_burst(network: Network, count: int) -> tuple[float, float]:
    gateway = Gateway(network.settings())

    async def invoke(history: History) -> None:
        transient = {DECISION: history.accepted[-1]}
        await gateway.commit(
            await gateway.endorse("record", history.federation.hex(), transient=transient)
        )

    async def query(history: History) -> None:
        entry = unpack(await gateway.evaluate("entry", history.federation.hex(), "1"), Entry)
        assert entry.decision == history.accepted[1]

    histories = [History() for _ in range(count)]
    for history in histories:
        history.next("genesis")
    await at_once(invoke, histories[:-1])
    await invoke(histories[-1])
    await wait_for_height(network, histories[-1].federation, 1)
    for history in histories:
        history.next("open")
    seconds = await at_once(invoke, histories), await at_once(query, histories)
    await gateway.close()
    return seconds


async def at_once(call: Callable[[History], Awaitable[None]], over: Sequence[History]) -> float:
    start = time.perf_counter()
    await asyncio.gather(*map(call, over))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median is reported")
    parser.add_argument("--batch-timeout-ms", type=int, default=100)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_network(
            Path(folder), free_ports(), "--batch-timeout-ms", options.batch_timeout_ms
        ) as network,
    ):
        print("| Transactions | Invoke, s | Invokes/s | Query, s | Queries/s |")
        print("|---:|---:|---:|---:|---:|")
        for count in BURSTS:
            runs = [asyncio.run(time_burst(network, count)) for _ in range(options.repeats)]
            invoke, query = map(statistics.median, zip(*runs, strict=True))
            print(
                f"| {count} | {invoke:.2f} | {count / invoke:.0f}"
                f" | {query:.2f} | {count / query:.0f} |"
            )


if __name__ == "__main__":
    main()
