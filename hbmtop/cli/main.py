"""The entry point: choose a command, run it, and turn errors into a message and an exit status."""

import os
import sys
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
    try:
        build_app(names)(arguments, prog_name="hbmtop")
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else 0
    except HbmtopError as error:
        say(redact(f"hbmtop: {error.message}\n{error.hint}".strip(), os.environ.get("VLLM_API_KEY")))
        return error.exit_status
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def main() -> None:
    sys.exit(run(sys.argv[1:]))
