"""Errors that a user reads. The command line prints their message and no traceback."""


class SplitserveError(Exception):
    """Something went wrong, and the message names the cause."""

    exit_code = 1


class BadInput(SplitserveError):
    """A flag, spec, file or request is wrong; correcting it will help."""

    exit_code = 2


class ContextFull(BadInput):
    """A request is too long. Clients know that by these words, which are OpenAI's and Dynamo's."""

    PREFIX = "This model's maximum context length is "

    def __init__(self, max_seq_len: int, excess: str) -> None:
        super().__init__(f"{self.PREFIX}{max_seq_len} tokens (max_seq_len), and {excess}")


class RunFailed(SplitserveError):
    """The input was fine, but a process or a measurement failed."""


class Overloaded(SplitserveError):
    """A request is refused for now (HTTP 429)."""

    # Dynamo passes on a 400's message but not a 429's, so the gate makes the one from the other.
    PREFIX = "overloaded: "

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(self.PREFIX + message)
        self.reason = reason


class Unavailable(SplitserveError):
    """A worker is gone, frozen or failing; another may do better (HTTP 503 if none is left)."""


class CannotMove(Unavailable):
    """A worker failed, and no other could go on with its answer exactly (HTTP 503)."""

    PREFIX = "not moved: "  # as for `Overloaded`

    def __init__(self, message: str) -> None:
        super().__init__(self.PREFIX + message)
