"""Give Textual a terminal that it can live with."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any


class _Forgiving:
    """Textual's writer thread dies on a write to a closed terminal, and the app then waits for it for ever."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def drawing_on_stdout() -> Iterator[None]:
    """Textual draws on the original standard error, so `2>log` would leave the screen blank."""
    original = sys.__stderr__
    sys.__stderr__ = _Forgiving(sys.stdout)  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        sys.__stderr__ = original  # type: ignore[misc]
