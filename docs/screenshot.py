"""Make docs/screenshot.svg: the real app, on the mock box with one GPU too hot.

python docs/screenshot.py
"""

import asyncio
import re
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hbmtop.mock.box import MockBox
from hbmtop.monitor.controls import Controls
from hbmtop.monitor.monitor import Monitor
from hbmtop.tui.live import LiveViewer
from hbmtop.tui.look import Look
from hbmtop.tui.shell import Shell

SIZE = (120, 38)
SECONDS = 60


async def screenshot():
    view = LiveViewer(Controls(toggle_recording=str, save_history=str), clock=lambda: 0.0)
    with MockBox("hot-gpu", virtual=True) as box, closing(Monitor((), box.sources)) as monitor:
        for _ in range(SECONDS):
            frame = monitor.tick()
            view.show(replace(frame, meta=replace(frame.meta, host="mock")))
            box.advance(1)
    async with Shell(view, None, Look()).run_test(size=SIZE) as pilot:
        await pilot.pause()
        return pilot.app.export_screenshot(title="hbmtop --mock --scenario hot-gpu", simplify=True)


def main():
    # Without the web font, the picture loads nothing from elsewhere.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", asyncio.run(screenshot()), flags=re.DOTALL)
    svg = svg.replace("Fira Code", "Menlo, DejaVu Sans Mono, Consolas")
    Path(__file__).with_suffix(".svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()
