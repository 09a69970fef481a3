"""Does a baseline tell a healthy real vLLM from one held to half its CPU time? Run it on an idle machine.

python -m benchmarks.baseline_trials --vllm DIR/vllm --accelerator cpu.json
"""

import argparse
import json
import signal
import statistics
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

from benchmarks.side_by_side import HBMTOP
from tests.vllm.real import MODEL, engine_processes, real_server

_SLICE_S = 0.02
_SETTLE_S = 20  # one window to fill, and the time for which a verdict must hold


@contextmanager
def half_the_time(processes: list[psutil.Process]) -> Iterator[None]:
    done = threading.Event()

    def throttle() -> None:
        while not done.is_set():
            for action in (signal.SIGSTOP, signal.SIGCONT):
                for process in processes:
                    process.send_signal(action)
                done.wait(_SLICE_S)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def run(url: str, accelerator: str, seconds: float, *flags: str) -> list[dict]:
    load = ["--batch=4", "--input-len=32", "--output-len=64", f"--duration={seconds}"]
    command = [HBMTOP, "run", f"--url={url}", f"--accelerator={accelerator}", "--force", "--json", *load, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    frames = map(json.loads, done.stdout.splitlines())
    return [frame["servers"][0] for frame in frames if frame["elapsed_s"] >= _SETTLE_S and frame["servers"]]


def describe(rows: list[dict]) -> str:
    statuses = ", ".join(f"{n} {status}" for status, n in Counter(row["status"] for row in rows).most_common())
    speeds = [row["speed"] for row in rows if row["speed"]]
    return f"{statuses} (speed {statistics.median(speeds):.2f})" if speeds else statuses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", required=True)
    parser.add_argument("--accelerator", required=True)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=35)
    options = parser.parse_args()
    with real_server(options.vllm, MODEL) as server, tempfile.TemporaryDirectory() as folder:
        for trial in range(1, options.trials + 1):
            baseline = Path(folder) / f"{trial}.json"
            run(server.url, options.accelerator, options.seconds, f"--save-baseline={baseline}")
            results = []
            for hold in (nullcontext(), half_the_time(engine_processes(server))):
                with hold:
                    results.append(run(server.url, options.accelerator, options.seconds, f"--baseline={baseline}"))
            print(f"trial {trial}: as it is, {describe(results[0])}; at half, {describe(results[1])}", flush=True)


if __name__ == "__main__":
    main()
