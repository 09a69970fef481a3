"""hbmtop beside nvitop, on the stand-in NVML library. docs/performance.md has the method.

python -m benchmarks.overhead --nvitop /path/to/nvitop
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.side_by_side import HBMTOP, WARM_UP_S, drain, servers, stand_in_box, steady_cost
from tests.live import Terminal

# Runs a console script with every call into the library logged, as pynvml looks it up.
_COUNTING = """
import os, runpy, sys, pynvml
log, find = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND), pynvml._nvmlGetFunctionPointer
def counted(name):
    function = find(name)
    return lambda *arguments: os.write(log, name.encode() + b"\\n") and function(*arguments)
pynvml._nvmlGetFunctionPointer = counted
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def first_frame_s(command: Sequence[str], env: dict[str, str]) -> float:
    """Until a GPU's power reading is on the terminal."""
    started_s, shown = time.monotonic(), b""
    with Terminal(command, env) as terminal:
        while b"545" not in shown:
            assert time.monotonic() - started_s < 30, shown
            shown += terminal.read(0.1)
        return time.monotonic() - started_s


def to_exit_s(command: Sequence[str], env: dict[str, str]) -> float:
    started_s = time.monotonic()
    subprocess.run(command, env=env, check=True, capture_output=True)
    return time.monotonic() - started_s


def calls_a_second(commands: Sequence[Sequence[str]], env: dict[str, str], seconds: float) -> list[Counter[str]]:
    with ExitStack() as stack:
        logs = [stack.enter_context(tempfile.NamedTemporaryFile("r")) for _ in commands]
        pythons = [Path(command[0]).read_text().splitlines()[0].removeprefix("#!") for command in commands]
        terminals = [
            stack.enter_context(Terminal([python, "-c", _COUNTING, log.name, *command], env))
            for python, log, command in zip(pythons, logs, commands, strict=True)
        ]
        drain(terminals, WARM_UP_S)
        for log in logs:
            log.read()
        drain(terminals, seconds)
        return [Counter({name: n / seconds for name, n in Counter(log.read().split()).items()}) for log in logs]


def report(name: str, ours: float, theirs: float, unit: str, target: str) -> None:
    print(f"{name:<34}{ours:>9.2f}{theirs:>9.2f}  {unit:<12}{ours / theirs:>6.2f}x  {target}", flush=True)


def against_nvitop(nvitop: list[str], seconds: float, repeats: int) -> None:
    print(f"{'':<34}{'hbmtop':>9}{'nvitop':>9}  {'':<12}{'ratio':>7}  target")
    with stand_in_box() as env, servers() as flags, tempfile.TemporaryDirectory() as folder:
        tui = [HBMTOP, *flags, "--gpus=0-3"]
        commands = [tui, [*tui, "--json", f"--record={folder}/r.csv"], nvitop]
        (tui_pct, tui_mib), (json_pct, json_mib), (their_pct, their_mib) = steady_cost(commands, env, seconds)
        report("TUI, CPU", tui_pct, their_pct, "% of a core", "1.0x")
        report("--json --record, CPU", json_pct, their_pct, "% of a core", "0.5x")
        report("TUI, memory", tui_mib, their_mib, "MiB", "60 MiB")
        report("--json --record, memory", json_mib, their_mib, "MiB", "35 MiB")
        for name, measure, pair, target in (
            ("first frame", first_frame_s, (tui, nvitop), "2x"),
            ("--once, GPUs only", to_exit_s, ([HBMTOP, "--once"], [nvitop[0], "-1"]), "1x"),
        ):
            times = [[measure(command, env) for command in pair] for _ in range(repeats)]
            report(name, *map(statistics.median, zip(*times, strict=True)), "s", target)
        ours, theirs, fast = calls_a_second([tui, nvitop, [*tui, "--interval=0.1"]], env, 30)
        report("NVML calls", ours.total(), theirs.total(), "a second", "under 1x")
        print(f"20 ms PCIe calls a second: hbmtop {ours['nvmlDeviceGetPcieThroughput']:.1f}")
        gpm, energy = fast["nvmlGpmSampleGet"] / 8, fast["nvmlDeviceGetTotalEnergyConsumption"] / 8
        print(f"--interval 0.1, reads a second of one GPU: GPM {gpm:.2f}, energy {energy:.2f}", flush=True)


def short_interval(seconds: float) -> None:
    with stand_in_box() as env, servers() as flags:
        command = [HBMTOP, *flags, "--json", "--interval=0.1", f"--duration={seconds}"]
        frames = list(map(json.loads, subprocess.run(command, env=env, capture_output=True).stdout.splitlines()))
    late_ms = [1000 * (frame["elapsed_s"] - at / 10) for at, frame in enumerate(frames)]
    scrapes = len({frame["servers"][0]["generation_tokens"] for frame in frames})
    first, last = statistics.median(late_ms[1:51]), statistics.median(late_ms[-50:])
    print(f"--interval 0.1 for {seconds:g} s: {len(frames)} frames, {scrapes} scrapes, drift {last - first:+.1f} ms")


def scaling(seconds: float) -> None:
    for name, sizes in (("GPUs", ((1, 1), (10, 1))), ("servers", ((8, 1), (8, 10)))):
        costs = []
        for gpus, count in sizes:
            with stand_in_box(gpus) as env, servers(count) as flags:
                costs.append(steady_cost([[HBMTOP, *flags, "--json"]], env, seconds)[0][0])
        print(f"1 and 10 {name}, --json: {costs[0]:.2f} and {costs[1]:.2f}% of a core, {costs[1] / costs[0]:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvitop", default=shutil.which("nvitop"), help="its console script, in any environment")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument("--only-nvitop", action="store_true", help="skip the short interval and the scaling")
    options = parser.parse_args()
    if not options.nvitop:
        parser.error("install nvitop in an environment of its own, and name it with --nvitop")
    against_nvitop([options.nvitop, "--monitor", "full", "--interval", "1"], options.seconds, options.repeats)
    if not options.only_nvitop:
        short_interval(options.seconds)
        scaling(options.seconds / 3)


if __name__ == "__main__":
    main()
