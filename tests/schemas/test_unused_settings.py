"""A setting that would have no effect is refused by name, unless a release stored it."""

import asyncio
import re
import tomllib

import pytest
import tomli_w
from core_tasks import adding, run
from deployments import cli, init, task_in
from released_code import release  # noqa: F401

import dppfl
from dppfl.bus.mqtt.bridge import Bridge
from dppfl.cli import main
from dppfl.runtime.deployed.agent import DeployedAgent
from dppfl.schemas.errors import InputError

BUS, MQTT = "kafka://127.0.0.1:9092", "mqtt://127.0.0.1:1883"  # Nothing here connects to them.
TABLE = {"csv": "rows.csv", "label": "y"}


def no_effect(name):
    return f"`{name}` would have no effect"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"server": {"momentum": 0.9}}, "server.momentum"),
        ({"server": {"optimizer": "momentum", "epsilon": 0.1}}, "server.epsilon"),
        ({"server": {"second_momentum": 0.9}}, "server.second_momentum"),
        ({"cohort_tolerance": 0.005}, "cohort_tolerance"),
        ({"crowd": 5, "min_clients": 4}, "min_clients"),
        ({"clip_ratio": 1000}, "clip_ratio"),
        ({"clip_ratio": 4, "outlier_ratio": 3}, "clip_ratio"),
        ({"aggregation": "chain"}, "aggregation"),
        ({"third_member_score": 2}, "third_member_score"),
        ({"willingness": {"client-0": {"client-0": 2}}}, "willingness.client-0.client-0"),
        ({"member_dropout": 0.5, "threshold": 3}, "member_dropout"),
        ({"broker": {"flush": False}}, "broker.flush"),
        ({"bus": MQTT, "broker": {"replicas": 3}}, "broker.replicas"),
        ({"bus": BUS, "broker": {"replicas": 3, "flush": True}}, "broker.flush"),
        ({"bus": BUS, "broker": {"sasl_mechanism": "PLAIN"}}, "broker.sasl_mechanism"),
        ({"mnist": {"mirror": "https://mirror.example"}}, "mnist.mirror"),
        ({"mnist": {"alpha": 0.5}}, "mnist.alpha"),
        ({"table": {"model": "mlp"}}, "table.model"),
        ({"task": "a.py:Task", "mnist": {"model": "mlp"}}, "mnist.model"),
        ({"task": adding(lambda _: 1), "table": {"hidden": 64}}, "table.hidden"),
        (TABLE | {"mnist": {"split": "iid"}}, "mnist.split"),
        (TABLE | {"table": {"model": "linear", "hidden": 8}}, "table.hidden"),
        (TABLE | {"initial_model": "linear.safetensors", "table": {"model": "mlp"}}, "table.model"),
        (TABLE | {"table": {"holdout": "h.csv"}}, "table.holdout"),
        (
            TABLE | {"table": {"validation": "v", "validation_fraction": 0.1}},
            "table.validation_fraction",
        ),
    ],
)
def test_a_run_refuses_what_it_would_not_use(tmp_path, settings, name):
    with pytest.raises(InputError, match=re.escape(no_effect(name))):
        dppfl.run(out=tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_sensitivity_needs_scores(tmp_path):
    with pytest.raises(InputError, match="sensitivity needs a validation set"):
        run(task := adding(lambda _: 1), tmp_path, sensitivity=2)
    task.evaluate = lambda weights: 0.5
    assert run(task, tmp_path, sensitivity=2).rounds_committed == 1


def test_a_value_that_asks_for_nothing_passes(tmp_path):
    nothing = {"member_dropout": 0, "threshold": 3, "server": {"momentum": 0}, "broker": {}}
    assert run(adding(lambda _: 1), tmp_path, aggregation="digests", **nothing).rounds_committed


@pytest.mark.parametrize("field", ["auto", "standard"])
def test_range_binds_the_other_fields_too(tmp_path, field):
    result = run(adding(lambda at: 9 if at.client == 0 else 1), tmp_path, range=2, field=field)
    assert result.rounds[0].dropped == {0: "out_of_range", 4: "cohort_incomplete"}


def test_an_extended_run_refuses_another_schema(tmp_path):
    rows = (f"{n % 7},{n % 5},{'ab'[n % 7 > 3]}\n" for n in range(200))
    (tmp_path / "t.csv").write_text("x,z,y\n" + "".join(rows))
    same = {"csv": tmp_path / "t.csv", "label": "y", "table": {"ignore": ("z",), "model": "mlp"}}
    run(None, tmp_path, **same)
    with pytest.raises(InputError, match=no_effect("table.hidden")):
        run(None, tmp_path, rounds=2, extend=True, table={"hidden": 8})
    assert run(None, tmp_path, rounds=2, extend=True, **same).rounds_committed == 2


def test_a_released_run_with_unused_settings_goes_on(release, tmp_path):  # noqa: F811
    unused = ("server.momentum=0.5", "cohort_tolerance=0.1", "broker.replicas=3", "sensitivity=2")
    options = ("--task", task_in(tmp_path), "--clients", 3, *(f"--set={each}" for each in unused))
    out = ("--out", tmp_path / "run")
    release.cli("run", *options, *out, "--rounds", 1)
    assert "committed: 2" in cli("run", *out, "--extend", "--rounds", 2)
    assert "committed: 3" in cli("run", *options, *out, "--extend", "--rounds", 3)
    assert "PASS" in cli("audit", tmp_path / "run")


@pytest.mark.parametrize(
    "setting",
    [
        "server.momentum=0.5",
        "aggregation=chain+store",
        "broker.username=me",
        "broker.key_file=key.pem",
        "broker.ca_file=ca.pem",
    ],
)
def test_init_refuses_what_it_would_not_use(tmp_path, setting):
    assert no_effect(setting.split("=")[0]) in init(tmp_path, BUS, "--set", setting, code=2)


@pytest.fixture
def start(monkeypatch):
    """Takes `dppfl agent` or `dppfl bridge` up to the point where it would connect."""
    started = []

    async def note(service):
        started.append(service)

    def command(*arguments):
        main(list(map(str, arguments)), standalone_mode=False)
        return started.pop()

    def serve(folder, make):
        try:
            asyncio.run(make())
        except InputError as error:
            started.append(str(error))

    monkeypatch.setattr(DeployedAgent, "run", note)
    monkeypatch.setattr(Bridge, "run", note)
    monkeypatch.setattr("dppfl.cli.deployment._shared.serve", serve)
    return command


def add_to(folder, **settings):
    file = folder / "agent.toml"
    file.write_text(tomli_w.dumps(tomllib.loads(file.read_text()) | settings))


@pytest.mark.parametrize(
    ("party", "setting"),
    [
        ("coordinator", "task=a.py:Task"),
        ("member-0", "data=folder"),
        ("member-0", "willingness.client-0=1"),
        ("committer", "csv=rows.csv"),
        ("client-0", "mqtt_broker.username=me"),
        ("client-0", "willingness.client-0=1"),
        ("client-2", "broker.replicas=3"),
        ("bridge", "task=a.py:Task"),
        ("bridge", "mqtt_broker.replicas=3"),
        ("bridge", "broker.ca_file=ca.pem"),
    ],
)
def test_a_party_refuses_what_its_role_would_not_use(tmp_path, start, party, setting):
    folder = init(tmp_path, BUS, "--mqtt", MQTT, "--mqtt-clients", 1) / party
    command = "bridge" if party == "bridge" else "agent"
    assert isinstance(start(command, folder), DeployedAgent | Bridge)
    assert no_effect(setting.split("=")[0]) in start(command, folder, "--set", setting)


def test_a_sites_own_settings_are_told_from_the_founders(tmp_path, start):
    root = init(tmp_path, BUS)
    add_to(root / "member-0", csv="rows.csv")
    assert f"agent.toml: {no_effect('csv')}" in start("agent", root / "member-0")

    founders = {"table": {"validation": "v.csv", "hidden": 8, "epochs": 2}, "label": "y"}
    (root / "committer" / "agent.toml").write_text(
        tomli_w.dumps({"agent_format": 1, "bus": BUS, "mnist": {"mirror": "http://a"}} | founders)
    )
    assert isinstance(start("agent", root / "committer"), DeployedAgent)
    for name in ("table.hidden", "table.epochs"):
        assert no_effect(name) in start("agent", root / "committer", "--set", f"{name}=3")


def test_a_bridge_uses_its_mqtt_table(tmp_path, start):
    folder = init(tmp_path, BUS, "--mqtt", MQTT) / "bridge"
    (folder / "password").touch(0o600)
    add_to(folder, mqtt_broker={"username": "me", "password_file": "password"})
    far = ("--mqtt", "mqtt://edge.example")
    assert "without TLS" in start("bridge", folder, *far)
    assert isinstance(start("bridge", folder, *far, "--allow-plain"), Bridge)
    assert "is plain" in start("bridge", folder, "--set", "mqtt_broker.ca_file=ca.pem")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--set", "task=a.py:Task"], no_effect("task")),
        (["--set", "server.epsilon=1"], no_effect("server.epsilon")),
        (["--set", "willingness.client-0.north=1"], no_effect("willingness.client-0.north")),
        (["--set", "faults.downtime=3"], no_effect("faults.downtime")),
        (["--set", "member_dropout=0.1", "--set", "members=2"], no_effect("member_dropout")),
        (["--set", "rounds=3", "--bus", BUS], no_effect("rounds")),
        (["--set", "seed=3", "--first-seed", 4], "`seed` is given two"),
        (["--timeline", "--jobs", 2], "takes no --jobs"),
    ],
)
def test_a_soak_refuses_what_it_would_not_use(options, complaint):
    assert complaint in cli("soak", *options, code=2)


def test_a_soak_names_what_it_passes_over_in_a_runs_file(tmp_path):
    (tmp_path / "c.toml").write_text('clients = 3\nrounds = 1\nout = "a"\n[mnist]\nepochs = 2')
    assert "does not use the file's mnist, out" in cli("soak", tmp_path / "c.toml")


def test_other_commands_refuse_options_that_they_would_not_use(tmp_path):
    root = init(tmp_path, BUS)
    assert "--bridge needs --mqtt" in cli("acls", root, "--bridge", "second", code=2)
    assert "user bridge\n" in cli("acls", root, "--mqtt")
    assert "--private is for" in cli("abandon", root, "--private", tmp_path, code=2)
