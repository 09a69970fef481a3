"""What is known of a vLLM server that runs on this host."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from hbmtop.base.errors import HbmtopError


@dataclass(frozen=True, slots=True)
class LocalServer:
    pid: int
    url: str | None  # None where its address cannot be told; `problem` says why
    pids: frozenset[int]  # the main process and all below it
    argv: tuple[str, ...] = field(repr=False)  # may hold an API key
    root: Path = Path("/")  # its root folder, as seen from here
    env: Mapping[str, str] | None = None  # only the variables that place the model cache; None if unreadable
    cwd: str | None = None
    problem: HbmtopError | None = None
    listening: bool = True  # False while it starts
    started_s: float | None = None  # Unix time, computed as its own process_start_time_seconds is
    ours: bool = False  # of this user and in no container, so it could read our environment anyway


@dataclass(frozen=True, slots=True)
class Usage:
    """Counters since the processes started."""

    cpu_s: Mapping[int, float]  # by pid
    periods: int | None = None  # of the cgroup's CPU quota
    throttled_periods: int | None = None
    stopped: frozenset[int] = frozenset()  # by a signal; a debugger's stop does not count


class Processes(Protocol):
    def scan(self) -> list[LocalServer]: ...

    def usage(self, server: LocalServer) -> Usage: ...

    def name(self, pid: int) -> str | None: ...
