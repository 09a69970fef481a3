"""Write frames to a recording, a whole tick at a time."""

import errno
import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from itertools import count
from pathlib import Path
from threading import Lock

from hbmtop.base.errors import HbmtopError
from hbmtop.base.files import already_exists, cannot_write, check_writable
from hbmtop.monitor.frame import Frame
from hbmtop.monitor.recorded.encode import HEADER, Encoder

_HEAD_BYTES = 1 << 16


class _CannotContinueError(HbmtopError):
    """The file is there, and rows cannot be added to it."""


def _has_tick(head: bytes) -> bool:
    return len(head) == _HEAD_BYTES or any(b",host," in line for line in head.split(b"\n")[1:-1])


class _File:
    """One recording, open for writing. Nothing in it changes before the first tick is written."""

    def __init__(self, path: Path, *, overwrite: bool, append: bool) -> None:
        self.path = path
        self.last: Frame | None = None  # of the ticks that were there before
        self._encoder = Encoder()
        self._size = 0  # of the whole ticks
        self._created = not path.exists()
        self._regular = self._created or path.is_file()
        self._untidy = self._regular and not self._created  # whether there are bytes past `_size` to remove
        if self._untidy and not (overwrite or append):
            raise already_exists(path)
        try:
            self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            raise cannot_write(path, error) from None
        try:
            if self._regular:
                self._lock()
            if self._untidy and append:
                self._find_end()
        except BaseException:
            os.close(self._fd)
            raise

    def _lock(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _CannotContinueError(f"Another hbmtop is recording to {self.path}.", "Choose another name.") from None
        except OSError:
            pass  # some network file systems have no locks

    def _find_end(self) -> None:
        from hbmtop.monitor.recorded.ticks import Ticks  # watching alone never needs the reader

        try:
            with self.path.open("rb") as file:
                head = file.read(_HEAD_BYTES)
                if HEADER.startswith(head[: len(HEADER)]) and not _has_tick(head):
                    return  # it was cut inside its first tick
                ticks = Ticks.if_as_written(file, str(self.path)) if head.startswith(HEADER) else None
                self.last = ticks.frame_before(ticks.end) if ticks else None
                if ticks and self.last:
                    # The line's end is written again, in case the file was cut inside it.
                    tail = os.pread(file.fileno(), 2, ticks.end - 2)
                    self._size = ticks.end - len(tail) + len(tail.rstrip(b"\r\n"))
                    return
        except OSError as error:
            raise cannot_write(self.path, error) from None
        except HbmtopError as error:
            raise _CannotContinueError(error.message, "Record to another file.") from None
        raise _CannotContinueError(
            f"Cannot add to {self.path}: it is not a recording as this version of hbmtop wrote it.",
            "Record to another file; `hbmtop report` takes two.",
        )

    def write(self, frame: Frame) -> None:
        data = self._encoder.encode(frame)
        data = HEADER + data if not self._size else b"\r\n" + data if self.last else data
        try:
            if self._untidy:
                os.ftruncate(self._fd, self._size)
                self._untidy = False
            written = 0
            while written < len(data):
                written += os.write(self._fd, data[written:])
        except OSError as error:
            self._encoder, self._untidy = Encoder(), self._regular  # the setup may have been in the lost rows
            with suppress(OSError):
                os.ftruncate(self._fd, self._size)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                cause = f"Cannot record to {self.path}: {error.strerror}."
                raise HbmtopError(cause, "The ticks so far are whole. Free some space, or record elsewhere.") from None
            raise cannot_write(self.path, error) from None
        self._size, self.last = self._size + len(data), None

    def close(self) -> None:
        if self._fd < 0:
            return
        with suppress(OSError):
            if self._created and not self._size:  # so that a start that failed does not block the next
                self.path.resolve().unlink()
        with suppress(OSError):
            os.close(self._fd)
        self._fd = -1


class Recorder:
    """Records to `path`; with `rotate_daily`, to one file for each UTC day, named as in `box-2026-01-31.csv`.

    `append` continues a file's ticks and elapsed time. A day's file that is already there is continued likewise.
    """

    def __init__(
        self, path: Path, *, overwrite: bool = False, append: bool = False, rotate_daily: bool = False
    ) -> None:
        self._named, self._rotate, self._overwrite = path, rotate_daily, overwrite and not append
        self._day = ""
        self._file: _File | None = None
        self._ticks_ahead, self._ahead_s = 0, 0.0
        self._closed = False
        self._lock = Lock()  # a key may stop the recording while the sampling thread holds a frame for it
        try:
            folder = not path.name or path.is_dir()
        except OSError as error:
            raise cannot_write(path, error) from None
        if folder:
            raise HbmtopError(f"{path} is a folder.", f"Name a file, such as {path / 'recording.csv'}.")
        if rotate_daily:
            self.path = self._day_path(datetime.now(timezone.utc).date().isoformat())
            check_writable(self.path, overwrite=True)
        else:
            self.path, self._file = path, _File(path, overwrite=overwrite, append=append)

    def _day_path(self, day: str) -> Path:
        return self._named.with_name(f"{self._named.stem}-{day}{self._named.suffix}")

    def _turn_to(self, day: str) -> None:
        for attempt in count(1):
            path = self._day_path(day if attempt == 1 else f"{day}_{attempt}")
            with suppress(_CannotContinueError):
                file = _File(path, overwrite=self._overwrite, append=not self._overwrite)
                break
        if self._file:
            self._file.close()
        self.path, self._file, self._day, self._overwrite = path, file, day, False

    def write(self, frame: Frame) -> None:
        """Write one tick. If that fails, the file still ends with a whole tick, and a later call may succeed."""
        with self._lock:
            if not self._closed:
                self._write(frame)

    def _write(self, frame: Frame) -> None:
        if self._rotate and frame.time[:10] != self._day:
            self._turn_to(frame.time[:10])
        assert self._file
        if (last := self._file.last) and (
            frame.tick + self._ticks_ahead <= last.tick or frame.elapsed_s + self._ahead_s <= last.elapsed_s
        ):
            self._ticks_ahead = last.tick + 1 - frame.tick
            self._ahead_s = last.elapsed_s + (frame.meta.interval_s or 1.0) - frame.elapsed_s
        if self._ticks_ahead or self._ahead_s:
            elapsed_s = round(frame.elapsed_s + self._ahead_s, 3)
            frame = replace(frame, tick=frame.tick + self._ticks_ahead, elapsed_s=elapsed_s)
        self._file.write(frame)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file:
                self._file.close()

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def write_recording(path: Path, frames: Iterable[Frame], overwrite: bool = False) -> None:
    with Recorder(path, overwrite=overwrite) as recorder:
        for frame in frames:
            recorder.write(frame)
