"""What the overhead benchmarks share: the stand-in box, a server with real metrics, and measures of a process."""

import compileall
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.live import Terminal
from tests.servers import capture, decoding, models_reply, serve

ROOT = Path(__file__).parents[1]
HBMTOP = str(Path(sys.executable).with_name("hbmtop"))
WARM_UP_S = 8.0


@contextmanager
def stand_in_box(gpus: int = 8) -> Iterator[dict[str, str]]:
    """The environment in which a process sees the `busy` case."""
    for folder in (
        "hbmtop",
        "collectors",
        "predictor",
        "workloads",
        "tui",
        sysconfig.get_path("purelib"),
    ):  # as pip does
        compileall.compile_dir(ROOT / folder, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["sh", ROOT / "tests/fake_nvml/build.sh", folder], check=True)
        state = Path(folder) / "state"
        state.write_text((ROOT / "tests/fake_nvml/cases/busy.state").read_text() + f"count={gpus}\n")
        yield os.environ | {"LD_LIBRARY_PATH": folder, "FAKE_NVML_STATE": str(state), "XDG_STATE_HOME": folder}


@contextmanager
def servers(count: int = 1) -> Iterator[list[str]]:
    """hbmtop's flags for `count` servers. Each gives a real 614-line scrape, with counters that move."""
    real, started_s = capture("load_1"), time.monotonic()

    def metrics(_handler: object) -> bytes:
        body = real
        for line in decoding(time.monotonic() - started_s + 100, usage=0.9).splitlines()[:-1]:
            name, value = line.split(b"{")[0], line.split()[1]
            body = re.sub(rb"(\n%b\{.*\}) \S+" % name, rb"\1 %b" % value, body, count=1)
        return body

    routes = {"/metrics": metrics, "/v1/models": models_reply(), "/version": b'{"version": "0.32.0"}'}
    with ExitStack() as stack:
        urls = [stack.enter_context(serve(routes)).url for _ in range(count)]
        yield [*(f"--url={url}" for url in urls), "--accelerator=h100-sxm", "--tp=4"]


def cpu_s(pid: int) -> float:
    """Of all its threads, from the kernel's CPU clock for the process (clock_getcpuclockid)."""
    return time.clock_gettime(~pid << 3 | 2)


def drain(terminals: Sequence[Terminal], seconds: float) -> None:
    end_s = time.monotonic() + seconds
    while time.monotonic() < end_s:
        for terminal in terminals:
            while terminal.read():
                pass
        time.sleep(0.05)


def steady_cost(commands: Sequence[Sequence[str]], env: dict[str, str], seconds: float) -> list[tuple[float, float]]:
    """(percent of a core, resident MiB) of each command, all running at once, each on a 160×60 terminal."""
    with ExitStack() as stack:
        terminals = [stack.enter_context(Terminal(command, env)) for command in commands]
        pids = [terminal.process.pid for terminal in terminals]
        drain(terminals, WARM_UP_S)
        before = list(map(cpu_s, pids))
        drain(terminals, seconds)
        assert all(terminal.process.poll() is None for terminal in terminals), "a command ended early"
        return [
            (100 * (cpu_s(pid) - start) / seconds, psutil.Process(pid).memory_info().rss / 2**20)
            for pid, start in zip(pids, before, strict=True)
        ]
