"""Run the `predict` and `plan` examples of the docs again, and put their output in: python docs/make_examples.py"""

import io
import os
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

from hbmtop.cli.main import run

DOCS = Path(__file__).resolve().parent
PAGES = ("predictor.md", "studies.md")
_EXAMPLE = re.compile(r"^```console\n\$ hbmtop ([^\n]+)\n.*?^```$", re.M | re.S)
_PLOT = re.compile(r"^.*(\||  0 +[\d,.]+ tokens/s|\| roof)\n", re.M)


def _output(line: str, brief: bool) -> str:
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as out:
        if run(shlex.split(line)):
            raise SystemExit(f"This example fails: hbmtop {line}")
        text = out.buffer.getvalue().decode()
    if brief:  # without the heading, the plot and the closing notes
        text = re.split(r"^(?:assumed|note) ", _PLOT.sub("", text.partition("\n\n")[2]), flags=re.M)[0]
        text = re.sub(r"\n+", "\n", text)
    return text


def refreshed(page: str) -> str:
    """The page as it should be. Its examples name files from the repository's root."""

    def example(match: re.Match[str]) -> str:
        return f"```console\n$ hbmtop {match[1]}\n{_output(match[1], page == 'studies.md')}```"

    return _EXAMPLE.sub(example, (DOCS / page).read_text(encoding="utf-8"))


if __name__ == "__main__":
    os.chdir(DOCS.parent)
    for name in PAGES:
        (DOCS / name).write_text(refreshed(name), encoding="utf-8")
