"""Failures that a user can act on. The command line prints them without a traceback."""


class DppflError(Exception):
    """Something that the user must fix or decide."""

    exit_code = 1


class InputError(DppflError, ValueError):
    """A wrong setting, file or argument, found before it could do harm."""

    exit_code = 2


class RunError(DppflError):
    """A run that started and could not go on."""
