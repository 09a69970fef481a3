"""The two ways in: watch frames as they come, or play a recording."""

import gc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hbmtop.monitor.controls import Controls
from hbmtop.monitor.frame import Frame
from hbmtop.tui.feed import Feed
from hbmtop.tui.live import LiveViewer

if TYPE_CHECKING:
    from hbmtop.monitor.playback import Playback
    from hbmtop.tui.shell import View


def run_live(frames: Iterator[Frame], controls: Controls, *, ascii: bool) -> None:
    """Return on `q`, or when the frames end. An error of theirs is raised once the terminal is restored."""
    viewer = LiveViewer(controls)
    try:
        run_feed(viewer, Feed(frames), ascii)
    finally:
        viewer.finish()


def run_replay(playback: "Playback", *, ascii: bool) -> None:
    from hbmtop.tui.replay import ReplayViewer

    try:
        run_feed(ReplayViewer(playback), Feed(playback.steps()), ascii)
    finally:
        playback.stop()


def run_feed(view: "View", feed: Feed[Any], ascii: bool) -> None:
    # Textual is loaded only now, while the first frame is being taken. What it defines lives to the end,
    # so the collector need not look at it, now or later.
    gc.disable()
    try:
        from hbmtop.tui.shell import run_view
    finally:
        gc.freeze()
        gc.enable()
    run_view(view, feed, ascii=ascii)
