"""A setting is used or refused. These are the cases in which each would have no effect.

Only what a user gives is judged, and never the rules on a ledger or a run's saved settings, which
spell out every default.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.settings.reading import flattened
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.settings.scenario import Scenario
from dppfl.schemas.settings.table import TableSettings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.wire.primitives import Role

# Names of settings or of whole sections, with spaces between them, and why they have no effect.
Unused = Iterator[tuple[str, str]]

# Each of these values asks for just what happens when the setting has no effect.
_SO_ANYWAY: dict[str, object] = {
    "aggregation": "digests",
    "broker.allow_plain": False,
    "download": False,
    "member_dropout": 0,
    "server.momentum": 0,
}
_OWN_MATE = "a client cannot be its own mate. Remove it"
_TASK = " ".join(TaskSettings.__struct_fields__)
_TABLE_SCHEMA = (
    "table.kind table.classes table.numeric table.categorical table.ignore table.case_sensitive"
    " table.model table.hidden"
)
_TRAINING = (
    "table.epochs table.batch_size table.learning_rate table.weight_decay"
    " mnist.epochs mnist.steps mnist.learning_rate mnist.schedule"
)


def refuse_unused(given: Mapping[str, Any], unused: Iterable[tuple[str, str]]) -> None:
    asked = [name for name, value in _dotted(given) if value not in (None, _SO_ANYWAY.get(name))]
    for names, why in unused:
        idle = tuple(f"{name}." for name in names.split())
        for name in asked:
            if f"{name}.".startswith(idle):
                raise InputError(f"`{name}` would have no effect: {why}")


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def refuse_unused_in_a_run(
    given: Mapping[str, Any], settings: Settings, saved: Settings | None, *, task_object: bool
) -> None:
    """What a run has `saved` may be given again, so the command that began it also resumes it."""
    fresh = dict(_dotted(given))
    if saved is not None:
        before, after = (dict(_dotted(flattened(each))) for each in (saved, settings))
        fresh = {name: fresh[name] for name in fresh if before.get(name) != after.get(name)}
        why = "a run keeps the schema that it began with. Name a new folder, or remove it"
        refuse_unused(fresh, [(_TABLE_SCHEMA, why)])
    refuse_unused(fresh, _in_a_run(settings, task_object))


def _in_a_run(settings: Settings, task_object: bool) -> Unused:
    yield from _of_the_task(settings, is_own=task_object)
    yield from _of_a_federation(settings)
    yield from _of_injected_dropouts(settings)
    yield from _of_willingness(settings)
    if settings.bus is None:
        yield "broker", "there is no broker. Name one with --bus, or remove it"
    else:
        yield from _of_a_broker("broker", settings.bus, settings.broker)


def in_a_founding(settings: Settings, mqtt: str | None) -> Unused:
    yield from _of_the_task(settings)
    yield from _of_a_federation(settings)
    yield (
        "broker.username broker.password_file broker.certificate_file broker.key_file",
        "a broker login is each party's own: set it in that party's agent.toml",
    )
    if not any(map(_uses_tls, (settings.bus, mqtt))):
        yield "broker.ca_file", "no broker has TLS. Use kafkas:// or mqtts://, or remove it"
    yield from _of_new_topics("broker", settings.broker)


def in_a_soak(scenario: Scenario, *, simulated: bool) -> Unused:
    yield from _of_the_rules(scenario)
    yield from _of_willingness(scenario)
    faults, clients = scenario.faults, {f"client-{index}" for index in range(scenario.clients)}
    for client, row in scenario.willingness.items():
        for mate in row:
            if not {client, mate} <= clients and not faults.orders:  # Orders enrol more.
                why = f"the clients are client-0 to client-{scenario.clients - 1}"
                yield f"willingness.{client}.{mate}", why
    spells = (faults.crash, faults.pause, faults.partition, faults.ledger_outage, faults.duplicates)
    if simulated:
        yield from _of_injected_dropouts(scenario)
    else:
        yield "bus_partitions", "only the simulator has it. Remove it, or --bus"
    if not any(spells) and (simulated or not (scenario.dropout or scenario.member_dropout)):
        yield "faults.downtime", "no crash, pause, partition or outage has a chance. Remove it"


def in_an_agent(role: Role) -> Unused:
    """`dppfl init` writes none of these, so they are the user's even in agent.toml."""
    yield "mqtt_broker", "it is a bridge's. An agent on MQTT takes [broker]"
    if role is Role.CLIENT:
        yield "table.holdout", "only the committer scores on it. Remove it"
    else:
        yield "willingness", f"only clients are grouped, and this is a {role}. Remove it"
    if role is Role.COMMITTER:
        yield "csv", "the committer does not train. Give it to a client"
    elif role is not Role.CLIENT:
        yield _TASK, f"a {role} has no task. Give it to the clients and the committer"


def in_an_agents_options(settings: AgentSettings, role: Role, name: str) -> Unused:
    """Not for agent.toml, which has the founder's settings for every party."""
    if settings.willingness.get(name):
        yield f"willingness.{name}", _OWN_MATE
    yield from _of_the_task(settings)
    yield from _of_a_broker("broker", settings.bus, settings.broker)
    yield _TABLE_SCHEMA, "`dppfl init` fixed it for all sites. Remove it"
    if role is Role.COMMITTER:
        yield _TRAINING, "the committer does not train. Give it to the clients"


def in_a_bridge(settings: AgentSettings) -> Unused:
    yield f"{_TASK} willingness fabric", "a bridge only passes records on. Remove it"
    yield "mqtt_broker.wait_s", "a bridge waits for MQTT for ever. Remove it"
    if settings.mqtt and settings.mqtt_broker:
        yield from _of_a_broker("mqtt_broker", settings.mqtt, settings.mqtt_broker)


def in_a_bridges_options(settings: AgentSettings) -> Unused:
    yield from in_a_bridge(settings)
    yield from _of_a_broker("broker", settings.bus, settings.broker)
    if not _uses_tls(settings.bus) and (settings.mqtt_broker or not _uses_tls(settings.mqtt)):
        files = "broker.ca_file broker.certificate_file broker.key_file"
        yield files, "the connection is plain. Use kafkas://, or remove it"


def _of_the_rules(settings: Settings | Scenario) -> Unused:
    rules = settings.rules
    if rules.server.optimizer == "average":
        yield "server.momentum", 'set server.optimizer to "momentum" or "adam", or remove it'
    if rules.server.optimizer != "adam":
        yield "server.second_momentum server.epsilon", 'set server.optimizer = "adam", or remove it'
    if rules.cohort_size is None:
        yield "cohort_tolerance", "the hold-out gate is off. Set cohort_size, or remove it"
    founded = rules.as_founded(settings.clients)
    if (rules.min_clients or math.inf) < (crowd := founded.crowd or 1):
        yield "min_clients", f"no seal counts fewer than crowd ({crowd}). Raise it, or lower crowd"
    if (rules.clip_ratio or 0) >= (ratio := founded.outlier_ratio or math.inf):
        why = f"an update over outlier_ratio ({ratio:g}) sits out unshortened. Keep it below that"
        yield "clip_ratio", why
    for client, row in settings.willingness.items():
        if row.get(client):
            yield f"willingness.{client}.{client}", _OWN_MATE


def _of_injected_dropouts(settings: Settings | Scenario) -> Unused:
    if settings.rules.members == settings.rules.threshold:
        why = "the committee can spare nobody. Make members exceed threshold, or remove it"
        yield "member_dropout", why


def _of_willingness(settings: Settings | Scenario) -> Unused:
    """Not for a deployment, where each client may set its own."""
    if not settings.willingness:
        yield "third_member_score", "no client wants a mate. Set [willingness], or remove it"


def _of_a_federation(settings: Settings) -> Unused:
    yield from _of_the_rules(settings)
    if settings.fabric is None:
        yield "aggregation", "it is for a ledger on Fabric. Add --fabric FILE, or remove it"
    if settings.rules.cohort_size is None:
        yield "table.holdout", "only the cohort gate scores on it. Set cohort_size, or remove it"
    # The table task compares other values with the model, but cannot tell a default from a choice.
    for name in ("model", "hidden", "case_sensitive") if settings.initial_model else ():
        if getattr(settings.table, name) == getattr(TableSettings(), name):
            yield f"table.{name}", "the initial model's schema settles it. Remove it"


def _of_the_task(settings: TaskSettings, *, is_own: bool = False) -> Unused:
    table = settings.table
    if is_own or settings.task:
        yield "mnist table", "it cannot be combined with a task of your own. Remove it"
    elif settings.csv or settings.label or table.validation:
        yield "mnist", "it cannot be combined with a table. Remove it"
    else:
        yield "table", "there is no table. Name one and its --label, or remove it"
    if not settings.download:
        yield "mnist.mirror", "nothing is fetched. Add --download, or remove it"
    if settings.mnist.split != "dirichlet":
        yield "mnist.alpha", 'set mnist.split = "dirichlet", or remove it'
    if table.model == "linear":
        yield "table.hidden", "a linear model has no hidden layer. Remove it"
    if table.validation:
        yield "table.validation_fraction", "table.validation names the rows. Remove one of them"


def _of_a_broker(section: str, url: str, broker: BusSettings) -> Unused:
    if url.strip().lower().startswith("mqtt"):
        kafkas = ("sasl_mechanism", "replicas", "upload_partitions", "flush")
        yield " ".join(f"{section}.{key}" for key in kafkas), "it is for Kafka, not MQTT. Remove it"
    if broker.username is None:
        yield f"{section}.sasl_mechanism", "there is no login. Set username, or remove it"
    yield from _of_new_topics(section, broker)


def _of_new_topics(section: str, broker: BusSettings) -> Unused:
    if (broker.replicas or 1) > 1:
        yield f"{section}.flush", "it is for topics with one replica. Remove it"


def _uses_tls(url: str | None) -> bool:
    return url is not None and url.partition("://")[0].lower().endswith("s")
