"""Errors that a user reads. The command line prints their message and no traceback."""


class SplitserveError(Exception):
    """Something went wrong, and the message names the cause."""

    exit_code = 1


class BadInput(SplitserveError):
    """A flag, spec, file or request is wrong; correcting it will help."""

    exit_code = 2


class RunFailed(SplitserveError):
    """The input was fine, but a process or a measurement failed."""
