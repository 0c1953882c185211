"""No value on a command line is dropped in favour of another."""

import json

import click
import pytest
from deployments import cli, init, task_in

from dppfl.cli import main
from dppfl.schemas.settings.reading import parse_assignments

BUS = "kafka://127.0.0.1:9092"  # Nothing here connects to it.


def single_options(command, words=()):
    for option in command.params:
        if isinstance(option, click.Option) and not option.multiple:
            yield words, option
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from single_options(command.get_command(None, name), (*words, name))


def test_no_option_of_any_command_takes_two_values_or_an_empty_one():
    tried = set()
    for words, option in single_options(main):
        name = option.opts[0]
        if option.secondary_opts:
            assert "exclude each other" in cli(*words, name, option.secondary_opts[0], code=2)
        elif not option.is_flag:
            assert f"{name} takes one value" in cli(*words, name, 1, f"{name}=2", code=2)
            assert f"{name} is empty" in cli(*words, name, "", code=2)
        tried.add((*words, name))
    assert {("run", "--csv"), ("chaincode", "serve", "--listen")} <= tried


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--csv", "a.csv", "--csv", "b.csv"], "Join the tables"),
        (["--set", 'csv=["a.csv", "b.csv"]'], "Join the tables"),
        (["--set", "seed=1", "--set", "Seed=2"], "`seed` is given two"),
        (["--set", "rounds=3", "--rounds", 5], "`rounds` is given two"),
        (["--set", "download=false", "--download"], "`download` is given two"),
        (["--set", "server={momentum=0.1}", "--set", "server.momentum=0.2"], "`server.momentum`"),
        (["--set", "server=adam", "--set", "server.momentum=0.2"], "`server` is given two"),
        (["--set", "rounds=3\nclients=4"], "`rounds`"),
        ([""], "CONFIG is empty"),
    ],
)
def test_a_run_refuses_a_second_value(tmp_path, options, complaint):
    assert complaint in cli("run", *options, "--out", tmp_path / "run", code=2)
    assert not list(tmp_path.iterdir())


def test_a_lone_value_for_a_list_is_told_its_form(tmp_path):
    options = ("--set", "table.ignore=cost", "--out", tmp_path / "run")
    assert 'write a list, as in ["a"' in cli("run", *options, code=2)


def test_init_refuses_a_second_value(tmp_path):
    tables = ("--validation", "a.csv", "--set", "table.validation=b.csv")
    assert "`table.validation` is given two" in init(tmp_path, BUS, *tables, code=2)


def test_a_value_may_be_repeated_and_overrides_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.toml").write_text(f"rounds = 5\nclients = 3\ntask = '{task_in(tmp_path)}'")
    options = ("--rounds", 1, "--rounds", 1, "--set", "rounds=1", "--out", "a", "--set", "out=./a")
    output = cli("run", "c.toml", *options, "--json", "--json")
    assert json.loads(output.splitlines()[-1])["rounds_committed"] == 1


def test_assignments_to_one_row_add_up():
    given = parse_assignments(["willingness.a.b=1", "willingness.a.c=2"])
    assert given == {"willingness": {"a": {"b": 1, "c": 2}}}
