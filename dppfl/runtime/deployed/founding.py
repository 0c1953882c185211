"""Founding a deployed federation: a folder for each party, holding only what that party needs."""

import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import tomli_w
from msgspec.structs import replace

from dppfl.bus.address import parse_address
from dppfl.identity.agent_folder import AgentFolder
from dppfl.identity.authority import Authority, new_key
from dppfl.identity.enrolment import AGENT_ROLES, BRIDGE, BROKER, Applicant
from dppfl.learning.load import description_of, load_task
from dppfl.protocol.contract.chain import Chain
from dppfl.runtime.clock import unix_ms
from dppfl.runtime.founding import StartingModel, make_genesis, require_workable, standard_parties
from dppfl.runtime.task import frozen_weights
from dppfl.schemas import formats
from dppfl.schemas.errors import InputError
from dppfl.schemas.settings.agent import AgentSettings
from dppfl.schemas.settings.fabric import FabricSettings
from dppfl.schemas.settings.reading import without_defaults
from dppfl.schemas.settings.run import Settings
from dppfl.schemas.settings.task import TaskSettings
from dppfl.schemas.wire.primitives import OPERATOR, Role
from dppfl.schemas.wire.reasons import RefusedError
from dppfl.storage.files import make_private_folder, unfinished_path, write_atomically
from dppfl.storage.model_file import load_metadata, save_weights
from dppfl.storage.vector_folder import VectorFolder

_OF_A_TRIAL = ("out", "private", "extend", "dropout", "member_dropout")
_TRAIN_OR_SCORE = (Role.CLIENT, Role.COMMITTER, Role.OPERATOR)  # The last for later clients.


@dataclass(frozen=True)
class Plan:
    settings: Settings
    requests: Sequence[Applicant] = ()
    mqtt: str | None = None
    mqtt_clients: int | None = None  # The last so many. None: all.
    peers: Sequence[FabricSettings] = ()


def found_deployment(
    root: Path, plan: Plan, say: Callable[[str], None] = lambda _: None
) -> list[Applicant]:
    """Make the folders, all or none, and return the parties."""
    if root.exists() and (not root.is_dir() or any(root.iterdir())):
        raise InputError(f"{root} exists and is not an empty folder: name a new one")
    settings = plan.settings
    _check(plan)
    parties = _parties(plan)
    # Trained weights mean something only with the table schema that they were trained with.
    trained = settings.initial_model if settings.table.validation else None
    schema = load_metadata(Path(trained)) if trained else None
    task = load_task(settings, clients=settings.clients, seed=settings.rules.seed, metadata=schema)
    start = StartingModel.founding(task, settings.initial_model)
    require_workable(settings.rules, settings.clients, task)
    if description := description_of(task):
        say(description)

    # Built inside the folder, since that may be a mount or the working directory.
    staging = unfinished_path(make_private_folder(root) / "federation")
    try:
        _write_folders(make_private_folder(staging), plan, parties, start)
        for folder in list(staging.iterdir()):
            folder.rename(root / folder.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return parties


def _check(plan: Plan) -> None:
    settings, defaults = plan.settings, Settings()
    for name in _OF_A_TRIAL:
        if getattr(settings, name) != getattr(defaults, name):
            raise InputError(f"`{name}` is a setting of `dppfl run`, not of a deployment")
    if settings.csv is not None:
        raise InputError(
            "`csv` is each site's own: give it to `dppfl agent`. Here, name a table that all "
            "may see, with --validation FILE --label COLUMN"
        )
    if settings.bus is None or not parse_address(settings.bus, settings.broker).is_kafka:
        raise InputError("--bus must name Kafka, as kafka://HOST:PORT; edge clients add --mqtt URL")
    if plan.mqtt is not None and parse_address(plan.mqtt, settings.broker).is_kafka:
        raise InputError("--mqtt must name an MQTT broker, as mqtt://HOST:PORT")
    if plan.mqtt_clients is not None and (
        plan.mqtt is None or plan.mqtt_clients > settings.clients
    ):
        raise InputError(f"--mqtt-clients needs --mqtt, and is at most {settings.clients}")
    if (authorities := settings.broker.ca_file) and not Path(authorities).is_file():
        raise InputError(f"broker.ca_file: there is no file {authorities}")


def _parties(plan: Plan) -> list[Applicant]:
    """Those who asked, and new keys for each role that nobody asked for."""
    settings = plan.settings
    wanted = standard_parties(settings.clients, settings.rules.members)
    asked = Counter(request.role for request in plan.requests)
    for role, count in Counter(wanted.values()).items():
        if asked[role] not in (0, count):
            raise InputError(f"there are {asked[role]} requests for the role {role}, not {count}")
    parties = [*plan.requests]
    parties += [Applicant.new(name, role.value) for name, role in wanted.items() if not asked[role]]
    if plan.mqtt and not asked[BRIDGE]:
        parties.append(Applicant.new(BRIDGE, BRIDGE))
    addresses = [parse_address(url, settings.broker) for url in (settings.bus, plan.mqtt) if url]
    hosts = {end.host for address in addresses if address.uses_tls for end in address.endpoints}
    if hosts and not asked[BROKER] and settings.broker.ca_file is None:
        parties.append(Applicant.new(BROKER, BROKER, sorted(hosts)))

    for name, count in Counter(party.name.lower() for party in parties).items():
        if count > 1:
            raise InputError(f"{count} parties are named {name}")
    clients = {party.name for party in parties if party.role == Role.CLIENT}
    for client, row in settings.willingness.items():
        for name in sorted({client, *row} - clients):
            raise InputError(f"willingness: {name!r} is not a client")
    return parties


def _write_folders(root: Path, plan: Plan, parties: list[Applicant], start: StartingModel) -> None:
    settings, authority = plan.settings, Authority.create(new_key())
    certificates = {party.name: party.certificate(authority) for party in parties}
    [committer] = [party.name for party in parties if party.role == Role.COMMITTER]
    enrolled = [certificates[party.name] for party in parties if party.role in AGENT_ROLES]
    vectors = VectorFolder(AgentFolder(make_private_folder(root / committer)).initial_model)
    genesis = make_genesis(authority, enrolled, start, vectors, settings, unix_ms())
    try:
        Chain.begin(genesis)
    except RefusedError as refusal:
        raise InputError(f"these parties cannot form a federation: {refusal}") from None

    assert settings.bus is not None
    task = {name: getattr(settings, name) for name in TaskSettings.__struct_fields__}
    peers = plan.peers or ([settings.fabric] if settings.fabric else [])
    common = AgentSettings(**task, bus=settings.bus, broker=settings.broker)
    if peers:
        common = replace(common, ledger="fabric", fabric=peers[0])

    operator = AgentFolder(root / OPERATOR)
    operator.write_identity(authority, authority.certificate, authority.key)
    furnish(operator, Role.OPERATOR, common, genesis)
    if start.frozen:
        save_weights(operator.frozen_weights, start.frozen)

    on_kafka = 0 if plan.mqtt_clients is None else settings.clients - plan.mqtt_clients
    counts: Counter[str] = Counter()
    for party in parties:
        folder = AgentFolder(root / party.name)
        folder.write_identity(authority, certificates[party.name], party.key)
        index = counts[party.role]
        counts[party.role] += 1
        own = replace(common, willingness=settings.willingness.get(party.name, {}))
        if peers:
            own = replace(own, fabric=peers[index % len(peers)])
        if party.role == BRIDGE:
            own = replace(own, mqtt=plan.mqtt, ledger="embedded", fabric=None)
        elif party.role == Role.CLIENT and plan.mqtt and index >= on_kafka:
            own = replace(own, bus=plan.mqtt)
        if party.role != BROKER:
            furnish(folder, party.role, own, genesis)
        if party.role in _TRAIN_OR_SCORE:
            frozen_weights.copy_if_small(operator.frozen_weights, folder.frozen_weights)


def furnish(folder: AgentFolder, role: str, settings: AgentSettings, genesis: bytes) -> None:
    """Add the genesis and the settings, with copies of the small files that they name."""
    folder.run.root.mkdir(exist_ok=True)
    write_atomically(folder.run.genesis, genesis)

    def copied(path: str | None, name: str) -> str | None:
        if path is None:
            return None
        name += "".join(Path(path).suffixes[-1:])
        shutil.copyfile(path, folder.root / name)
        return name

    broker = replace(settings.broker, username=None, password_file=None)
    urls = filter(None, (settings.bus, settings.mqtt))
    if any(parse_address(url, broker).uses_tls for url in urls):
        broker = replace(
            broker,
            ca_file=copied(broker.ca_file, "broker-authority") or folder.authority_file.name,
            certificate_file=folder.certificate_file.name,
            key_file=folder.key_file.name,
        )
    else:
        broker = replace(broker, ca_file=None, certificate_file=None, key_file=None)
    settings = replace(settings, broker=broker)
    if role in _TRAIN_OR_SCORE:
        holdout = settings.table.holdout if role == Role.COMMITTER else None
        table = replace(
            settings.table,
            validation=copied(settings.table.validation, "validation"),
            holdout=copied(holdout, "holdout"),
        )
        settings = replace(settings, table=table)
    else:
        settings = replace(settings, **msgspec.structs.asdict(TaskSettings()))
    defaults = msgspec.to_builtins(AgentSettings(bus=""))
    changed = without_defaults(msgspec.to_builtins(settings), defaults)
    text = tomli_w.dumps({"agent_format": formats.AGENT_FOLDER} | changed)
    write_atomically(folder.settings_file, text.encode())
