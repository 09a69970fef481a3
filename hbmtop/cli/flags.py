"""A command is a function whose annotations declare its flags, singly or as a dataclass. This hands them to argparse.

Typer reads such functions too, but costs 13 MiB and more time than the rest of `hbmtop --once` (docs/performance.md).
"""

import argparse
import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin

from hbmtop.base.errors import UsageError
from hbmtop.base.text import without_secrets


class Option:
    """Named after its parameter unless names are given. `callback` may change the value, or raise ValueError."""

    def __init__(
        self,
        *names: str,
        help: str = "",
        metavar: str | None = None,
        min: float | None = None,
        max: float | None = None,
        callback: Callable[[Any], Any] | None = None,
    ) -> None:
        self.names, self.help, self.metavar = names, help, metavar
        self.min, self.max, self.callback = min, max, callback


class Argument(Option):
    """Positional. One that is a list takes the words after `--`."""


class Exit(Exception):
    """End the command with a status that it has chosen."""

    def __init__(self, status: int = 0) -> None:
        super().__init__(status)
        self.status = status


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # A prefix that works today would stop working when a flag is added.
        settings.update(allow_abbrev=False, formatter_class=_formatter)
        super().__init__(**settings)
        self.rest: str | None = None  # the parameter that takes the words after --
        self.flags: list[str] = []
        self._groups: dict[str, Any] = {}

    def error(self, message: str) -> NoReturn:
        message = message.removeprefix("argument ").rstrip(".")
        if message.endswith("expected one argument"):
            message += f"; write one that starts with - as {message.partition(':')[0].rpartition('/')[2]}=VALUE"
        raise UsageError(f"{message[:1].upper()}{message[1:]}.", f"See: {self.prog} --help")

    def add_command(self, command: Callable[..., None]) -> None:
        self.description = inspect.getdoc(command)
        self._add_parameters(command)

    def _add_parameters(self, function: Any) -> None:
        for name, parameter in inspect.signature(function).parameters.items():
            if is_dataclass(parameter.annotation):
                self._groups[name] = parameter.annotation
                self._add_parameters(parameter.annotation)
                continue
            kind, flag = get_args(parameter.annotation)
            if get_origin(kind) is UnionType:
                (kind,) = set(get_args(kind)) - {NoneType}
            self._add(name, kind, flag, parameter.default)

    def _add(self, name: str, kind: Any, flag: Option, default: Any) -> None:
        many = get_origin(kind) is list
        shown = "" if default in (None, inspect.Parameter.empty) or kind is bool else f" Default: {default}."
        settings: dict[str, Any] = {"help": (flag.help + shown).replace("%", "%%"), "default": default}
        if kind is not bool:
            settings |= {"type": partial(_value, get_args(kind)[0] if many else kind, flag), "metavar": flag.metavar}
        if isinstance(flag, Argument) and many:
            self.rest, self.epilog = name, flag.help
            return
        if isinstance(flag, Argument):
            action = self.add_argument(name, nargs=None if default is inspect.Parameter.empty else "?", **settings)
        else:
            names = flag.names or ("--" + name.replace("_", "-"),)
            self.flags += names
            how = "store_true" if kind is bool else "append" if many else "store"
            action = self.add_argument(*names, dest=name, action=how, **settings)
        if kind is Path:
            action.complete = _COMPLETE_FILES  # type: ignore[attr-defined]

    def values(self, arguments: list[str]) -> dict[str, Any]:
        """The command's keyword arguments."""
        rest = {}
        if self.rest and "--" in arguments:
            at = arguments.index("--")
            arguments, rest = arguments[:at], {self.rest: arguments[at + 1 :]}
        parse = self.parse_known_args if "--" in arguments else self.parse_known_intermixed_args
        known, unknown = parse(arguments)
        if unknown:
            self._refuse(unknown[0])
        values = vars(known) | rest
        for name, group in self._groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        return values

    def _refuse(self, word: str) -> NoReturn:
        from difflib import get_close_matches

        if not word.startswith("-"):
            self.error(f"{without_secrets(word)!r} is not a flag, and no further argument is taken")
        name = word.partition("=")[0][:100]
        near = get_close_matches(name, self.flags, 1, 0.7)
        hint = f"; the nearest is {near[0]}" if near else "; vLLM's own go after --" if self.rest else ""
        self.error(f"there is no flag {name}{hint}")


_COMPLETE_FILES = {"bash": "_shtab_compgen_files", "zsh": "_files", "tcsh": "f"}  # shtab.FILE, without its import


def _formatter(prog: str) -> argparse.HelpFormatter:
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=28, width=100)


def _value(kind: Callable[[str], Any], flag: Option, text: str) -> Any:
    try:
        value = kind(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text[:60]!r} is not a {'whole ' * (kind is int)}number") from None
    if (flag.min is not None and not value >= flag.min) or (flag.max is not None and not value <= flag.max):
        bounds = (
            f"{word} {bound:,g}" for word, bound in (("from", flag.min), ("up to", flag.max)) if bound is not None
        )
        raise argparse.ArgumentTypeError(f"give a number {' '.join(bounds)}, not {text[:60]}")
    try:
        return flag.callback(value) if flag.callback else value
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
