"""A federation's Kafka topics: their names, their creation, and the check that they keep all."""

from aiokafka import errors
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.protocol.admin import CreateTopicsRequest, DescribeConfigsRequest
from aiokafka.protocol.metadata import MetadataRequest

from dppfl.bus.address import Endpoint
from dppfl.bus.kafka.cluster import Cluster, check_code
from dppfl.bus.remote import OutageError
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.bus import BusSettings
from dppfl.schemas.wire.topics import Partition, Topic

_CREATE_TIMEOUT_MS = 20_000
_KEEP_EVERYTHING = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
_IN_ONE_ORDER = (Topic.LEDGER, Topic.PROPOSAL, Topic.OPERATOR, Topic.COMMIT, Topic.PROOF)
_KEEP_AN_HOUR = {"retention.ms": "3600000", "segment.ms": "600000"}


def topic_prefix(federation: str) -> str:
    return f"dppfl.{federation[:32]}."


class Topics:
    def __init__(self, cluster: Cluster, federation: str, settings: BusSettings) -> None:
        self._cluster = cluster
        self._settings = settings
        self.names = {topic: topic_prefix(federation) + topic for topic in Topic}
        self.by_name = {name: topic for topic, name in self.names.items()}

    async def prepare(self) -> None:
        metadata = await self._cluster.ask_any(self._metadata_request())
        unknown = errors.UnknownTopicOrPartitionError.errno
        if missing := [name for code, name, *_ in metadata.topics if code == unknown]:
            await self._create(missing, self._settings.replicas or min(len(metadata.brokers), 3))
        for topic, index in await self.leaders():
            if index and topic in _IN_ONE_ORDER:
                raise InputError(f"the topic {self.names[topic]} must have a single partition")
        await self._check_settings()

    async def leaders(self) -> dict[Partition, Endpoint | None]:
        """Every partition, with the broker that serves it if one does."""
        metadata = await self._cluster.ask_any(self._metadata_request())
        brokers = {node: Endpoint(host, port) for node, host, port, _rack in metadata.brokers}
        leaders = {}
        for code, name, _internal, partitions in metadata.topics:
            check_code(code, "find", name)
            for _code, index, leader, *_ in partitions:
                leaders[self.by_name[name], index] = brokers.get(leader)
        return leaders

    def _metadata_request(self) -> MetadataRequest:
        return MetadataRequest(list(self.by_name), allow_auto_topic_creation=False)

    async def _create(self, names: list[str], replicas: int) -> None:
        topics: list[tuple[object, ...]] = []
        for name in names:
            topic = self.by_name[name]
            partitions = self._settings.upload_partitions if topic is Topic.UPLOAD else 1
            config = _config(topic, replicas, self._settings.flush)
            topics.append((name, partitions, replicas, [], list(config.items())))
        request = CreateTopicsRequest(topics, _CREATE_TIMEOUT_MS, validate_only=False)
        for name, code, detail in (await self._cluster.ask_any(request)).topic_errors:
            if code == errors.TopicAuthorizationFailedError.errno:
                raise OutageError(f"the topic {name} is missing, and this agent may not create it")
            if code != errors.TopicAlreadyExistsError.errno:
                check_code(code, "create", name, detail)

    async def _check_settings(self) -> None:
        keys = [*_KEEP_EVERYTHING, "compression.type"]
        kept = (name for topic, name in self.names.items() if topic is not Topic.HEARTBEAT)
        resources = [(ConfigResourceType.TOPIC, name, keys) for name in kept]
        response = await self._cluster.ask_any(DescribeConfigsRequest(resources))
        for code, detail, _type, name, entries in response.resources:
            check_code(code, "read the settings of", name, detail)
            found = {key: value for key, value, *_ in entries}
            for key, wanted in _KEEP_EVERYTHING.items():
                if found.get(key, wanted) != wanted:
                    raise InputError(
                        f"the topic {name} has {key}={found[key]}, so the broker would delete "
                        f"part of the log that audits and restarts need: set {key}={wanted}"
                    )
            if found.get("compression.type") not in ("producer", "uncompressed", None):
                raise InputError(f"the topic {name} is compressed: set compression.type=producer")


def _config(topic: Topic, replicas: int, flush: bool) -> dict[str, str]:
    config = {"compression.type": "producer", "min.insync.replicas": str(replicas // 2 + 1)}
    if topic is Topic.HEARTBEAT:
        return config | _KEEP_AN_HOUR
    if replicas == 1 and flush:
        config["flush.messages"] = "1"  # With no second copy, only the disk outlives a power cut.
    return config | _KEEP_EVERYTHING
