"""The entry point: choose a command, run it, and turn errors into a message and an exit status."""

import errno
import gc
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from hbmtop import __version__
from hbmtop.base.errors import HbmtopError, UsageError
from hbmtop.base.text import redact, say, without_secrets
from hbmtop.cli.flags import Exit, Parser

# Each is a module of this package with a function named `command`. Only the chosen one is imported,
# so that `predict` does not wait for Textual, nor `watch` for aiohttp.
COMMANDS = ("watch", "run", "predict", "plan", "replay", "report", "check", "calibrate", "export", "restore-clocks")
_OWN_FLAGS = ("--help", "-h", "--version", "--show-completion")
_ABOUT = """top for LLM serving that knows what the number should be.

With no command it runs `watch`. No GPU here? Try: hbmtop --mock"""
_INTERRUPTED = 130
_CANNOT_TELL = 3  # to a monitoring system, 1 and 2 from `check` would say that the box is sick


def _command(name: str) -> Callable[..., None]:
    command: Callable[..., None] = import_module(f"hbmtop.cli.{name.replace('-', '_')}").command
    return command


def command_parser(name: str) -> Parser:
    parser = Parser(prog=f"hbmtop {name}")
    parser.add_command(_command(name))
    return parser


def _own_flags(arguments: list[str]) -> None:
    if arguments[0] == "--version":
        print(f"hbmtop {__version__}")
        return
    parser = Parser(prog="hbmtop", description=_ABOUT)
    parser.add_argument("--version", action="store_true", help="Print the version.")
    shells = ("bash", "zsh", "tcsh")
    parser.add_argument("--show-completion", choices=shells, nargs="?", help="Print a script for tab completion.")
    shell = parser.parse_args(arguments[:2]).show_completion if arguments[0].startswith("--show") else None
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in COMMANDS:
        command = _command(name)
        commands.add_parser(name, help=str(command.__doc__).partition("\n")[0]).add_command(command)
    if arguments[0] in ("--help", "-h"):
        parser.print_help()
        return
    import shtab

    parser.add_command(_command("watch"))
    usual = os.environ.get("SHELL", "").rpartition("/")[2]
    print(shtab.complete(parser, shell or (usual if usual in shells else "bash")))


def _watch_values(arguments: list[str]) -> dict[str, Any]:
    try:
        return command_parser("watch").values(arguments)
    except UsageError:
        late = next((word for word in arguments if word in COMMANDS), None)
        if late is None:
            raise
    error = UsageError(f"The command {late} comes before its flags.", f"Write: hbmtop {late} FLAGS")
    error.exit_status = _CANNOT_TELL if late == "check" else error.exit_status
    raise error


def _dispatch(arguments: list[str]) -> None:
    name = arguments[0] if arguments else "watch"
    if name.partition("=")[0] in _OWN_FLAGS:
        _own_flags(arguments)
    elif name in COMMANDS:
        _command(name)(**command_parser(name).values(arguments[1:]))
    elif name.startswith("-"):
        _command("watch")(**_watch_values(arguments))
    else:
        raise UsageError(f"There is no command {without_secrets(name)!r}.", f"The commands are {', '.join(COMMANDS)}.")


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit status."""
    try:
        try:
            _dispatch(arguments)
        finally:
            sys.stdout.flush()
    except Exit as end:
        return end.status
    except SystemExit as end:  # argparse, after --help
        return int(end.code or 0)
    except (Exception, KeyboardInterrupt) as error:
        status = _explain(error)
        return _CANNOT_TELL if arguments[:1] == ["check"] else status
    return 0


def _explain(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return _INTERRUPTED
    if isinstance(error, HbmtopError):
        message = f"{error.message}\n{error.hint}".strip()
    elif isinstance(error, OSError) and error.errno in (errno.EPIPE, errno.ENOSPC, errno.EIO) and not error.filename:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes standard output once more as it ends
        if error.errno == errno.EPIPE:  # as after `| head`
            return 0
        message = f"Cannot write the output: {error.strerror}."
    else:
        import traceback

        message = f"This is a bug in hbmtop. Please report it with these lines.\n{traceback.format_exc().rstrip()}"
    with suppress(OSError):  # the terminal may be gone
        say(redact(f"hbmtop: {message}", os.environ.get("VLLM_API_KEY")))
    return error.exit_status if isinstance(error, HbmtopError) else 1


def main() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by whoever started us, as some daemons do
            setattr(sys, name, open(os.devnull, mode))  # noqa: PTH123, SIM115 (open until the end)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # imports make many objects and no garbage
    status = run(sys.argv[1:])
    gc.freeze()  # nor is a last collection worth its time
    sys.exit(status)
