"""`dppfl acls`."""

from pathlib import Path

import click

from dppfl.cli.deployment._shared import FOLDER


@click.command("acls", short_help="Print the broker ACLs that each role needs.")
@click.argument("folder", metavar="DIR/NAME", type=FOLDER)
@click.option("--mqtt", is_flag=True, help="Mosquitto's acl_file, instead of commands for Kafka.")
@click.option("--bridge", "bridges", multiple=True, help="A bridge's name.  [default: bridge]")
def command(folder: Path, mqtt: bool, bridges: tuple[str, ...]) -> None:
    """Print the rules that let each role write its own topics, and no others."""
    import re

    from dppfl.identity.agent_folder import operator_folder
    from dppfl.runtime.deployed.acls import kafka_acls, mosquitto_acls
    from dppfl.schemas.limits import NAME_PATTERN

    if not all(re.match(NAME_PATTERN, name) for name in bridges):
        raise click.BadParameter("a name has only letters, digits and ._-", param_hint="--bridge")
    if bridges and not mqtt:
        raise click.UsageError("--bridge needs --mqtt: Kafka's rules go by role, not by name")
    federation = operator_folder(folder).federation.hex()
    names = list(bridges or ["bridge"])
    click.echo(mosquitto_acls(federation, names) if mqtt else kafka_acls(federation))
