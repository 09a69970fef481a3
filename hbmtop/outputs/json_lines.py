"""A frame as one line of JSON."""

import json
from operator import attrgetter
from typing import Any

from hbmtop.monitor.frame import ROW_TYPES, Frame

_GETTERS = {row_type: attrgetter(*row_type.__slots__) for row_type in ROW_TYPES.values()}  # type: ignore[attr-defined]
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False)


def _row(row: Any) -> dict[str, Any]:
    return dict(zip(row.__slots__, _GETTERS[type(row)](row), strict=True))


def frame_to_dict(frame: Frame) -> dict[str, Any]:
    meta = frame.meta
    return {
        "schema": meta.schema,
        "time": frame.time,
        "tick": frame.tick,
        "elapsed_s": frame.elapsed_s,
        "host": meta.host,
        "simulated": meta.simulated,
        "driver_version": meta.driver_version,
        "gpus": list(map(_row, frame.gpus)),
        "servers": list(map(_row, frame.servers)),
        "system": _row(frame.system),
        "findings": list(map(_row, frame.findings)),
        "events": list(map(_row, frame.events)),
        "points": list(map(_row, frame.points)),
    }


def json_line(frame: Frame, **extra: Any) -> str:
    """Without the line's end."""
    return _ENCODER.encode(frame_to_dict(frame) | extra)
