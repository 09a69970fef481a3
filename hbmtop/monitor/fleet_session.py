"""Refresh the fleet at a steady pace, and with it the one box that a view has opened."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hbmtop.base.errors import HbmtopError
from hbmtop.monitor.fleet import FleetReader
from hbmtop.monitor.fleet_frames import gone_stale
from hbmtop.monitor.fleet_rows import Fleet, Target
from hbmtop.monitor.frame import Frame


@dataclass(frozen=True, slots=True, eq=False)
class Visit:
    """One opening of a box. Opening it again starts its history again."""

    target: Target


@dataclass(frozen=True, slots=True)
class BoxUpdate:
    visit: Visit
    frames: tuple[Frame, ...]  # only those that are new
    error: str | None = None


class FleetSession:
    def __init__(
        self,
        reader: FleetReader,
        interval_s: float,
        duration_s: float | None = None,
        clock: Callable[[], float] = time.monotonic,
        wall: Callable[[], float] = time.time,
    ) -> None:
        self._reader, self._interval_s, self._duration_s = reader, interval_s, duration_s
        self._clock, self._wall = clock, wall
        self._woken = threading.Event()
        self._visit: Visit | None = None
        self._last: tuple[Visit, Frame] | None = None  # the last real frame of that visit

    def open(self, visit: Visit | None) -> None:
        """May be called from another thread."""
        self._visit = visit
        if visit:
            self._woken.set()

    def updates(self) -> Iterator[Fleet | BoxUpdate]:
        """Raises HbmtopError if the first read fails. A later failure is a fleet of stale rows."""
        start_s = due_s = self._clock()
        end_s = start_s + (float("inf") if self._duration_s is None else self._duration_s)
        fleet = None
        while True:
            if fleet is None or self._clock() >= due_s:
                began_s = self._clock()
                fleet = self._reader.read() if fleet is None else self._refreshed()
                # A Prometheus that struggles gets as long a rest as it took to answer.
                due_s = began_s + max(self._interval_s, 2 * (self._clock() - began_s))
                yield fleet
            if visit := self._visit:
                yield self._box_update(visit, fleet)
            self._woken.wait(max(0.0, min(due_s, end_s) - self._clock()))
            self._woken.clear()
            if self._clock() >= end_s:
                return

    def _refreshed(self) -> Fleet:
        try:
            return self._reader.read()
        except HbmtopError as error:
            return self._reader.failed(str(error), self._wall())

    def _box_update(self, visit: Visit, fleet: Fleet) -> BoxUpdate:
        last = self._last[1] if self._last and self._last[0] is visit else None
        try:
            frames = [] if fleet.error else self._reader.history(visit.target, last)
        except HbmtopError as error:
            cause = "Prometheus does not answer"
            stale = (gone_stale(last, last.elapsed_s + 0.001, None, cause),) if last else ()
            return BoxUpdate(visit, stale, str(error))
        if frames:
            self._last = visit, (last := frames[-1])
        box = next((row.box for row in fleet.rows if row.box.target == visit.target), None)
        if box and box.stale and (last is None or last.elapsed_s < box.frame.elapsed_s):
            stale_frame = gone_stale(last or box.frame, box.frame.elapsed_s, box.age_s, "")
            frames.append(replace(stale_frame, findings=box.frame.findings))
        return BoxUpdate(visit, tuple(frames), fleet.error)
