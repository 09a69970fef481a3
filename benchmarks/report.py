"""Time `hbmtop report` on the day that benchmarks/long_recording.py makes.

python -m benchmarks.report [--hours 24] [--keep FILE.csv]
"""

import resource
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.long_recording import day
from tests.live import HBMTOP


def main():
    with day(__doc__) as path, tempfile.TemporaryDirectory() as folder:
        page, start_s = Path(folder) / "day.html", time.monotonic()
        subprocess.run([*HBMTOP, "report", path, "--output", page], check=True)
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s, peak_mb = used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6
        print(f"report: {time.monotonic() - start_s:.1f} s (target 20), of which {cpu_s:.1f} s of CPU")
        print(f"peak memory: {peak_mb:.0f} MB (target 500); page: {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
