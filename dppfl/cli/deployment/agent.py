"""`dppfl agent`."""

from pathlib import Path
from typing import Any

import click

from dppfl.cli.deployment import _shared as shared


@click.command("agent", short_help="Run one agent of a deployed federation.")
@click.argument("folder", metavar="DIR/NAME", type=shared.FOLDER)
@click.option("--task", metavar="FILE.py:NAME", help="Where the task is on this machine.")
@click.option("--data", metavar="DIR", help="This site's data.")
@click.option("--csv", metavar="FILE", help="This site's own table.")
@click.option("--bus", metavar="URL", help="The broker, if not the one in agent.toml.")
@shared.metrics_option
@shared.allow_plain_option
@shared.set_option
def command(folder: Path, allow_plain: bool, assignments: tuple[str, ...], **options: Any) -> None:
    """Run one agent from its own folder, until the run ends or SIGTERM stops it.

    It waits for the broker and the others, and resumes where it was. The options override the
    folder's agent.toml.
    """

    async def run() -> None:
        from dppfl.identity.agent_folder import AgentFolder
        from dppfl.runtime.deployed.agent import DeployedAgent
        from dppfl.schemas.errors import InputError
        from dppfl.schemas.settings.reading import from_options
        from dppfl.schemas.settings.unused import in_an_agent, in_an_agents_options, refuse_unused

        own = AgentFolder(folder)
        given = from_options(assignments, options, allow_plain=allow_plain)
        settings = own.settings(given)
        if "mqtt" in given:
            raise InputError("`mqtt` is a bridge's. An agent reaches MQTT with --bus mqtt://HOST")
        if settings.mqtt is not None:
            raise InputError(f"{folder} is a bridge's folder: run `dppfl bridge {folder}`")
        agent, role = DeployedAgent(own, settings), own.subject.role
        own.refuse_unused(in_an_agent(role))
        refuse_unused(given, in_an_agent(role))
        refuse_unused(given, in_an_agents_options(settings, role, own.subject.name))
        await agent.run()

    shared.serve(folder, run)
