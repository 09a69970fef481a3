"""Errors meant for people: what happened, and what to do next."""


class HbmtopError(Exception):
    """A failure that the user can act on. The command prints it without a traceback and exits 1."""

    exit_status = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(f"{message} {hint}".strip())
        self.message = message
        self.hint = hint


class UsageError(HbmtopError):
    """The flags or arguments are wrong. The command exits 2."""

    exit_status = 2
