"""The entry point: choose a command, run it, and turn errors into a message and an exit status."""

import errno
import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from hbmtop import __version__
from hbmtop.base.errors import HbmtopError
from hbmtop.base.text import redact, say

# Each is a module of this package with a function named `command`. Only the chosen one is imported,
# so that `predict` does not wait for Textual, nor `watch` for aiohttp.
COMMANDS = (
    "watch",
    "run",
    "predict",
    "plan",
    "replay",
    "report",
    "check",
    "calibrate",
    "export",
    "restore-clocks",
)
_OWN_FLAGS = ("--help", "-h", "--version", "--install-completion", "--show-completion")
_INTERRUPTED = 130
_CANNOT_TELL = 3  # to a monitoring system, 1 and 2 from `check` would say that the box is sick


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hbmtop {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """top for LLM serving that knows what the number should be.

    With no command it runs `watch`. No GPU here? Try: hbmtop --mock
    """


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        app.command(name)(import_module(f"hbmtop.cli.{name.replace('-', '_')}").command)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    completing = "_HBMTOP_COMPLETE" in os.environ
    if not completing and (not arguments or (arguments[0].startswith("-") and arguments[0] not in _OWN_FLAGS)):
        arguments = ["watch", *arguments]
    chosen = arguments[0] if arguments else ""
    names = (chosen,) if chosen in COMMANDS else () if chosen == "--version" else COMMANDS
    status, as_asked = _call(names, arguments)
    return _CANNOT_TELL if chosen == "check" and not as_asked else status


def _call(names: tuple[str, ...], arguments: list[str]) -> tuple[int, bool]:
    """The exit status, and whether the command chose it itself."""
    key = os.environ.get("VLLM_API_KEY")
    try:
        status = build_app(names)(arguments, prog_name="hbmtop", standalone_mode=False)
        sys.stdout.flush()
        return status if isinstance(status, int) else 0, True
    except HbmtopError as error:
        say(redact(f"hbmtop: {error.message}\n{error.hint}".strip(), key))
        return error.exit_status, False
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED, False
    except (BrokenPipeError, SystemExit) as end:
        if isinstance(end, SystemExit) and not isinstance(end.__context__, BrokenPipeError):
            return end.code if isinstance(end.code, int) else 0, True
        _drop_output()  # as after `| head`
        return 0, True
    except Exception as error:
        return _explain(error, key), False


def _explain(error: Exception, key: str | None) -> int:
    if hasattr(error, "format_message"):  # Typer does not export the class of its usage errors
        command = getattr(getattr(error, "ctx", None), "command_path", "hbmtop")
        say(redact(f"hbmtop: {error.format_message()}\nSee: {command} --help", key))
        return 2
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EIO) and error.filename is None:
        _drop_output()
        with suppress(OSError):  # the terminal may be gone
            say(f"hbmtop: Cannot write the output: {error.strerror}.")
        return 1
    import traceback

    say(redact(f"{traceback.format_exc()}hbmtop: This is a bug in hbmtop. Please report it with the lines above.", key))
    return 1


def _drop_output() -> None:
    """Python flushes standard output once more as it ends."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(run(sys.argv[1:]))
