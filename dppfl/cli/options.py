"""Click keeps only the last value of a repeated option. This refuses what it would drop."""

import copy
from typing import Any

import click


def refuse_dropped_values(
    command: click.Command, name: str, arguments: list[str], parent: click.Context
) -> None:
    """Look over the arguments of a command, and of the subcommand that they name."""
    # Resilient, since any other mistake is for the real parse to name.
    lenient: dict[str, Any] = {**command.context_settings, "resilient_parsing": True}
    ctx = click.Context(command, parent, name, **lenient)
    single = [each for each in command.get_params(ctx) if not each.multiple and each.nargs == 1]
    collecting = copy.copy(command)
    collecting.params = [_keeping_all(each) for each in command.params]
    values, rest, _ = collecting.make_parser(ctx).parse_args(list(arguments))

    for parameter in single:
        given = values.get(parameter.name or "")
        if problem := _problem(parameter, given if isinstance(given, list) else [given]):
            raise click.UsageError(problem, ctx)
    if isinstance(command, click.Group) and rest and (inner := command.get_command(ctx, rest[0])):
        refuse_dropped_values(inner, rest[0], rest[1:], ctx)


def _keeping_all(parameter: click.Parameter) -> click.Parameter:
    twin = copy.copy(parameter)
    twin.multiple = isinstance(parameter, click.Option)
    return twin


def _problem(parameter: click.Parameter, values: list[Any]) -> str | None:
    is_option = isinstance(parameter, click.Option)
    name = parameter.opts[0] if is_option else parameter.human_readable_name
    if "" in values:  # An unset shell variable, which must not pass for an option left out.
        return f"{name} is empty: give it a value, or leave it out"
    if len(distinct := list(dict.fromkeys(values))) == 1:
        return None
    if parameter.secondary_opts:
        return f"{name} and {parameter.secondary_opts[0]} exclude each other: give one of them"
    remedy = "Join the tables into one file" if name == "--csv" else "Give it once"
    return f"{name} takes one value, but was given {len(distinct)}. {remedy}"
