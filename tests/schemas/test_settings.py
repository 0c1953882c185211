import re

import numpy as np
import pytest
import tomli_w
from core_tasks import Scripted, adding, run

import dppfl
from dppfl.schemas.settings.reading import flattened, parse_assignments, parse_settings, read_toml


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"range": 0}, "`range`"),
        ({"range": -1}, "`range`"),
        ({"range": float("nan")}, "`range`"),
        ({"field": "compact"}, "needs a range"),
        ({"field": "compact", "range": 1e9}, "range (1e+09)"),
        ({"field": "tiny"}, "choose one of auto, compact, standard"),
        ({"crowd": 0}, "1 turns the rule off"),
        ({"crowd": False}, "1 turns the rule off"),
        ({"crowd": 2.5}, "`crowd`"),
        ({"crowd": 6}, "crowd (6) exceeds clients (5)"),
        ({"outlier_ratio": 0}, "inf turns the rule off"),
        ({"outlier_ratio": "off"}, "inf turns the rule off"),
        ({"outlier_ratio": float("nan")}, "`outlier_ratio`"),
        ({"clip_ratio": 0.5}, "leave it out"),
        ({"clip_ratio": float("inf")}, "leave it out"),
        ({"clip_ratio": 2, "proofs": "never"}, "clip_ratio needs proofs"),
        ({"proofs": True}, "choose one of always, auto, never"),
        ({"proofs": "on"}, "choose one of always, auto, never"),
        ({"threshold": 4}, "threshold (4) exceeds members (3)"),
        ({"threshold": 1}, "`threshold`"),
        ({"members": 10}, "`members`"),
        ({"clients": 2}, "`clients`"),
        ({"clients": 10**9}, "`clients`"),
        ({"min_clients": 2}, "`min_clients`"),
        ({"min_clients": 6}, "min_clients (6) exceeds clients (5)"),
        ({"rounds": 0}, "`rounds`"),
        ({"seed": -1}, "`seed`"),
        ({"dropout": 1.5}, "`dropout`"),
        ({"treshold": 2}, "unknown setting `treshold`; did you mean `threshold`?"),
        ({"deadlines": {"silence": 0}}, "`deadlines.silence`"),
        ({"server": {"optimizer": "sgd"}}, "`server.optimizer`"),
        ({"weighting": "samples"}, "samples(client)"),
        ({"patience": 3}, "patience needs"),
        ({"cohort_size": 4}, "cohort_size needs"),
        ({"willingness": {"client-0": {"client-9": 1}}}, "'client-9'"),
        ({"willingness": {"client-0": {"client-1": 3}}}, "`willingness`"),
        ({"initial_model": "/nowhere"}, "/nowhere"),
        ({"label": "y"}, "`label` cannot be combined"),
        ({"bus": "mqtt://me:secret@localhost:1"}, "password"),
        ({"clients": np.arange(3)}, "ndarray"),
        ({"extend": True}, "holds no run"),
    ],
)
def test_a_wrong_setting_is_named_before_anything_starts(tmp_path, wrong, named):
    with pytest.raises(dppfl.InputError, match=re.escape(named)):
        run(adding(lambda _: 1), tmp_path, **wrong)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("weights", "named"),
    [
        ({}, "initial_weights()"),
        ({"w": np.array([np.nan])}, "'w'"),
        ({"w": np.array(["text"])}, "'w' has dtype"),
        ({"w": np.zeros(0)}, "0 parameters"),
    ],
)
def test_an_unfit_model_is_refused(tmp_path, weights, named):
    with pytest.raises(dppfl.InputError, match=re.escape(named)):
        run(Scripted(weights, None), tmp_path)


def test_a_file_as_windows_saves_it(tmp_path):
    text = 'Clients = "7"\r\n\r\nMin-Clients = 4\r\nout = "here"\r\n[Server]\r\nMomentum = 0.5\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode("utf-8-sig"))
    settings = parse_settings(read_toml(tmp_path / "run.toml"))
    assert (settings.clients, settings.rules.min_clients) == (7, 4)
    assert (settings.rules.server.momentum, settings.out) == (0.5, str(tmp_path / "here"))
    assert parse_settings(flattened(settings)) == settings


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("dropout = 0,15", "decimal point"),
        ("field = “compact”", "straight quotes"),
        ("clients: 5", "KEY = VALUE"),
        ('csv = "C:\\new\\table.csv"', "Windows path"),
        ("[server]\nclients = 5", "move it above"),
        ("clients = 5\nClients = 6", "set twice"),
    ],
)
def test_a_slip_in_a_file_is_explained(tmp_path, text, hint):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(dppfl.InputError, match=hint):
        parse_settings(read_toml(tmp_path / "run.toml"))


def test_assignments_reach_sections():
    given = parse_assignments(["server.optimizer=adam", "server.momentum = 0.5", "seed=3"])
    assert given == {"server": {"optimizer": "adam", "momentum": 0.5}, "seed": 3}


@pytest.mark.parametrize("spelling", ["inf", "+inf", '"inf"', '"Infinity"'])
def test_the_outlier_rule_is_turned_off_by_infinity(tmp_path, spelling):
    (tmp_path / "run.toml").write_text(f"outlier_ratio = {spelling}")
    for given in (
        read_toml(tmp_path / "run.toml"),
        parse_assignments([f"outlier_ratio={spelling}"]),
    ):
        assert parse_settings(given).rules.outlier_ratio == float("inf")


def test_every_path_starts_from_its_file(tmp_path):
    sections = {
        "table": ("validation", "holdout"),
        "fabric": ("msp", "tls_ca", "tls_certificate", "tls_key"),
        "broker": ("ca_file", "certificate_file", "key_file", "password_file"),
        "mqtt_broker": ("ca_file", "certificate_file", "key_file", "password_file"),
    }

    def table(path):
        top = dict.fromkeys(("task", "data", "csv", "initial_model", "out", "private"), path)
        return top | {name: dict.fromkeys(keys, path) for name, keys in sections.items()}

    (tmp_path / "a.toml").write_text(tomli_w.dumps(table("x") | {"label": "x"}))
    assert read_toml(tmp_path / "a.toml") == table(str(tmp_path / "x")) | {"label": "x"}
