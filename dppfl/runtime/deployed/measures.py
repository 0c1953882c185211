"""What an agent's /metrics says of the run."""

from collections import Counter
from collections.abc import Collection, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dppfl.protocol.contract.chain import Chain
from dppfl.schemas.wire.phases import Stage
from dppfl.schemas.wire.reasons import DropReason, Refusal


def measures_of(
    chain: Chain, moved_at: float, refusals: Counter[Refusal], missed: Collection[str] | None
) -> Iterator[Metric]:
    """Only the coordinator knows who is `missed`."""
    state, standing, record = chain.state, chain.state.standing, chain.state.record
    counted = len(record.counted) if record else 0
    for name, meaning, value in (
        ("round", "The current round's number", state.round.number),
        ("rounds_committed", "Rounds committed so far", standing.committed),
        ("rounds_wanted", "Rounds that the run is to commit", standing.rounds),
        ("skips_in_a_row", "Rounds skipped since the last commit", standing.skips_in_a_row),
        ("proofs_on", "Whether clients must prove their lengths", standing.proofs_on),
        ("clients_enrolled", "Clients that may take part", len(state.clients)),
        ("clients_counted", "Clients counted in the last round", counted),
        ("clients_exposed", "Clients that an order has singled out", len(state.roster.exposed)),
        ("cohorts", "Cohorts into which the clients are split", len(state.roster.cohorts)),
        ("ledger_height", "Decisions on the ledger", chain.height),
        ("ledger_moved_timestamp_seconds", "When the last one was read", moved_at),
    ):
        yield GaugeMetricFamily(f"dppfl_{name}", meaning, value)
    if missed is not None:
        meaning = "Silent clients, while the round cannot open without them"
        yield GaugeMetricFamily("dppfl_clients_awaited", meaning, len(missed))

    stages = GaugeMetricFamily("dppfl_stage", "1 for the current round's stage", labels=["stage"])
    for stage in Stage:
        stages.add_metric([stage], stage is state.round.stage and not standing.ending)
    yield stages

    reasons = Counter(record.dropped.values() if record else ())
    left_out = GaugeMetricFamily(
        "dppfl_clients_left_out", "Clients not counted in the last round", labels=["reason"]
    )
    for why in DropReason:
        left_out.add_metric([why], reasons[why])
    yield left_out

    refused = CounterMetricFamily("dppfl_refused_records", "Records skipped", labels=["reason"])
    for reason in Refusal:
        refused.add_metric([reason], refusals[reason])
    yield refused
