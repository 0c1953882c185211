"""What the commands of a deployment share."""

import os
import signal
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click

from dppfl.cli.process import STOPS, exit_at_once, keep_signals_from_forks
from dppfl.schemas.errors import DppflError, InputError, RunError

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
ROLES = click.Choice(["client", "member", "coordinator", "committer", "broker", "bridge"], False)

operator_argument = click.argument("folder", metavar="DIR/operator", type=FOLDER)
set_option = click.option(
    "--set", "assignments", multiple=True, metavar="KEY=VALUE", help="Any other setting."
)
metrics_option = click.option(
    "--metrics", metavar="[HOST:]PORT", help="Serve /metrics and /health; on loopback by default."
)
allow_plain_option = click.option(
    "--allow-plain", is_flag=True, help="Accept a broker without TLS that is not on loopback."
)
alone_option = click.option(
    "--alone", is_flag=True, help="Even if that exposes clients, which the order then names."
)


def refuse_idle_alone(alone: bool, genesis: bytes) -> None:
    from dppfl.protocol.contract.chain import Chain

    rules = Chain.begin(genesis).state.rules
    if alone and (rules.cohort_size or not rules.keeps_crowds):
        why = "the gate's cohorts never change" if rules.cohort_size else "crowd is 1"
        raise InputError(f"--alone would have no effect, since {why}. Remove it")


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot work in {folder}: {error}. Put that right, and run this again"
        ) from None


def serve(folder: Path, make: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    """Run a service until it ends, or until SIGTERM or SIGINT, which are clean stops."""
    keep_signals_from_forks()
    for stop in STOPS:  # Nothing is open while the libraries load.
        signal.signal(stop, lambda *_: os._exit(0))

    import asyncio

    import structlog

    async def until_stopped() -> None:
        service = asyncio.ensure_future(make())
        for stop in STOPS:
            asyncio.get_running_loop().add_signal_handler(stop, service.cancel)
        await asyncio.wait([service])
        if service.cancelled():
            structlog.get_logger().info("stopped")
        else:
            service.result()

    code = 0
    try:
        with writing(folder):
            asyncio.new_event_loop().run_until_complete(until_stopped())
    except DppflError as error:
        click.echo(f"Error: {error}", err=True)
        code = error.exit_code
    except Exception:
        structlog.get_logger().exception("crashed")
        code = 1
    exit_at_once(code)
