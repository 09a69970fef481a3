"""The host's CPU and memory, and the CPU use of a server's processes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from hbmtop.collectors.processes import LocalServer, Usage

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True, slots=True)
class HostReading:
    busy_s: float  # summed over cores, since boot
    total_s: float
    ram_used_bytes: int
    ram_total_bytes: int


def read_host() -> HostReading:
    times, memory = psutil.cpu_times(), psutil.virtual_memory()
    # Linux counts a guest's time as user time too.
    total = sum(times) - getattr(times, "guest", 0) - getattr(times, "guest_nice", 0)
    idle = times.idle + getattr(times, "iowait", 0)
    return HostReading(total - idle, total, memory.total - memory.available, memory.total)


def cpu_cores() -> int | None:
    return psutil.cpu_count()


def cpu_clock_mhz() -> int | None:
    """Reads a file for each core, so call it seldom."""
    try:
        clock = psutil.cpu_freq()
    except (OSError, AttributeError, NotImplementedError, RuntimeError, ValueError):
        return None
    return round(clock.current) or None if clock else None


def process_name(pid: int) -> str | None:
    try:
        return psutil.Process(pid).name()
    except (psutil.Error, OSError, OverflowError):
        return None


class UsageReader:
    """Keeps psutil's handles and the cgroup's path from one reading to the next."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}
        self._cpu_stat: dict[int, Path | None] = {}

    def forget_all_but(self, pids: set[int]) -> None:
        self._processes = {pid: process for pid, process in self._processes.items() if pid in pids}
        self._cpu_stat = {pid: path for pid, path in self._cpu_stat.items() if pid in pids}

    def read(self, server: LocalServer) -> Usage:
        cpu_s, stopped = {}, set()
        for pid in server.pids:
            with suppress(psutil.Error, OSError):
                process = self._processes.get(pid) or self._processes.setdefault(pid, psutil.Process(pid))
                with process.oneshot():
                    times, status = process.cpu_times(), process.status()
                if status != psutil.STATUS_ZOMBIE:
                    cpu_s[pid] = times.user + times.system
                if status == psutil.STATUS_STOPPED:
                    stopped.add(pid)
        if server.pid not in self._cpu_stat:
            self._cpu_stat[server.pid] = _find_cpu_stat(server.pid)
        return Usage(cpu_s, *_throttling(self._cpu_stat.get(server.pid)), frozenset(stopped))


def _find_cpu_stat(pid: int) -> Path | None:
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text(errors="replace").splitlines():
            _, controllers, group = line.split(":", 2)
            path = _CGROUPS / controllers / group.lstrip("/") / "cpu.stat"
            if (not controllers or "cpu" in controllers.split(",")) and ".." not in path.parts and path.exists():
                return path
    return None


def _throttling(cpu_stat: Path | None) -> tuple[int | None, int | None]:
    if cpu_stat:
        with suppress(OSError, KeyError, ValueError):
            counters = dict(line.split() for line in cpu_stat.read_text().splitlines())
            return int(counters["nr_periods"]), int(counters["nr_throttled"])
    return None, None
