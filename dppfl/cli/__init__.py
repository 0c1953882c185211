"""The command line. Each public module of a subpackage is one command, under its name."""

import importlib
import pkgutil
from typing import Any

import click

from dppfl.cli import deployment, runs
from dppfl.cli.options import refuse_dropped_values
from dppfl.cli.process import end_forks_with_this_process, exit_at_once
from dppfl.schemas.errors import DppflError

INTERRUPTED = 130
_MODULES = {
    module.name: f"{package.__name__}.{module.name}"
    for package in (deployment, runs)
    for module in pkgutil.iter_modules(package.__path__)
    if not module.name.startswith("_")
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        command: click.Command = importlib.import_module(_MODULES[cmd_name]).command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if name and command and not ctx.resilient_parsing:
            refuse_dropped_values(command, name, arguments, ctx)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DppflError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_code)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            exit_at_once(INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="dppfl")
def main() -> None:
    """Federated learning with private updates and a log that anyone can recompute."""
    from dppfl.logs import configure_logs

    configure_logs()
    end_forks_with_this_process()
