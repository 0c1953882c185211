"""`dppfl init`."""

from pathlib import Path
from typing import Any

import click

from dppfl.cli.deployment._shared import FILE, allow_plain_option, set_option, writing


@click.command("init", short_help="Make a folder for each party of a deployed federation.")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--config", type=FILE, help="A TOML file of settings, as for `dppfl run`.")
@click.option("--bus", metavar="URL", help="Kafka: kafka://HOST:PORT, or kafkas:// for TLS.")
@click.option("--clients", type=int, metavar="N", help="Clients to enrol.  [default: 20]")
@click.option("--rounds", type=int, metavar="N", help="Rounds to commit.  [default: 10]")
@click.option("--seed", type=int, metavar="N", help="Fixes data and training; no key.")
@click.option("--task", metavar="FILE.py:NAME", help="Your own task.  [default: MNIST]")
@click.option("--data", metavar="DIR", help="MNIST's IDX files.  [default: a bundled sample]")
@click.option("--validation", metavar="FILE", help="A table that every site may see and score on.")
@click.option("--label", metavar="COLUMN", help="The table's column to predict.")
@click.option("--initial-model", metavar="FILE", help="A safetensors file to start from.")
@click.option(
    "--requests",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="A signing request, or a folder of *.csr files. Those parties keep their own keys.",
)
@click.option("--mqtt", metavar="URL", help="An MQTT broker for clients; also makes DIR/bridge.")
@click.option(
    "--mqtt-clients", type=click.IntRange(0), metavar="N", help="The last N use it.  [default: all]"
)
@click.option(
    "--fabric",
    type=FILE,
    multiple=True,
    help="A file whose [fabric] table names a peer. Parties of one role take the files in turn.",
)
@allow_plain_option
@set_option
def command(
    folder: Path,
    config: Path | None,
    validation: str | None,
    requests: tuple[Path, ...],
    mqtt: str | None,
    mqtt_clients: int | None,
    fabric: tuple[Path, ...],
    allow_plain: bool,
    assignments: tuple[str, ...],
    **options: Any,
) -> None:
    """Make DIR/coordinator, committer, member-K and client-K, and the operator's own folder.

    Hand each party its folder, and no other. Each then runs `dppfl agent FOLDER`.
    """
    from dppfl.identity.agent_folder import AgentFolder
    from dppfl.identity.enrolment import Applicant
    from dppfl.protocol.contract.chain import Chain
    from dppfl.report.crowds import price_of_the_crowd
    from dppfl.runtime.deployed.founding import Plan, found_deployment
    from dppfl.schemas.errors import InputError
    from dppfl.schemas.settings.fabric_file import peer_of, read_fabric_table
    from dppfl.schemas.settings.reading import from_options, merged, parse_settings, read_toml
    from dppfl.schemas.settings.unused import in_a_founding, refuse_unused
    from dppfl.schemas.wire.primitives import OPERATOR, Role

    applicants = []
    for path in requests:
        if not (files := sorted(path.rglob("*.csr")) if path.is_dir() else [path]):
            raise InputError(f"--requests: {path} holds no *.csr file")
        applicants += [Applicant.read(file) for file in files]
    counts = {
        key: count
        for key, role in (("clients", Role.CLIENT), ("members", Role.MEMBER))
        if (count := sum(applicant.role == role for applicant in applicants))
    }
    options["table"] = validation and {"validation": validation}
    given = from_options(assignments, options, allow_plain=allow_plain)
    written = read_toml(config) if config else {}
    # One set of settings for each peer, which differ in [fabric] alone.
    sets = [merged(written, read_fabric_table(path, config), given) for path in fabric]
    peers = [peer_of(each, path) for each, path in zip(sets, fabric, strict=True)]
    chosen = sets[0] if sets else merged(written, given)
    settings = parse_settings(merged(counts, chosen))
    refuse_unused(chosen, in_a_founding(settings, mqtt))
    if len(peers) > (most := max(settings.clients, settings.rules.members)):
        raise InputError(f"--fabric: a party takes one file, so give at most {most}")
    plan = Plan(settings, applicants, mqtt, mqtt_clients, peers)
    with writing(folder):
        parties = found_deployment(folder, plan, lambda line: click.echo(line, err=True))

    operator = AgentFolder(folder / OPERATOR)
    click.echo(f"Federation: {operator.federation.hex()}")
    for party in parties:
        key = "with a new key" if party.key else "for the key in its request"
        click.echo(f"  {folder / party.name}: {' '.join((party.role, *party.hosts))}, {key}")
    click.echo(f"  {folder / OPERATOR}: the certificate authority's key. Keep it to yourself.")
    click.echo(price_of_the_crowd(Chain.begin(operator.genesis).state), err=True)
    if sum(party.role == Role.MEMBER and bool(party.key) for party in parties):
        click.echo(
            "Whoever holds the members' keys can take their places and read single updates. "
            "Among separate organisations, have each make its own with `dppfl request`.",
            err=True,
        )
