"""A frame in Prometheus's text format, version 0.0.4."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from prometheus_client import Metric, generate_latest

from hbmtop.base.text import inert
from hbmtop.monitor import series
from hbmtop.monitor.frame import GPU_STATUSES, SERVER_STATUSES, Frame
from hbmtop.monitor.series import Group, Series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LABEL_CHARS = 256

Labels = dict[str, str]
Sample = tuple[Series, Labels, float]


def render(frame: Frame) -> bytes:
    """A missing reading gives no line."""
    return generate_latest(_Collector(frame))


@dataclass(frozen=True, slots=True)
class _Collector:
    frame: Frame

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for each, labels, value in _samples(self.frame):
            if math.isfinite(value):
                if each.name not in families:
                    families[each.name] = Metric(each.name.removesuffix("_total"), each.help, each.type)
                families[each.name].add_sample(each.name, labels, value)
        return families.values()


def _samples(frame: Frame) -> Iterator[Sample]:
    mark = {series.SIMULATED: "true"} if frame.meta.simulated else {}
    yield series.FRAME_TIME, mark, datetime.fromisoformat(frame.time.replace("Z", "+00:00")).timestamp()
    yield from _row(series.META, frame.meta, mark)
    yield from _row(series.HOST, frame.system, mark)
    for key, gpu in _keyed(series.GPU, frame.gpus, mark):
        yield from _row(series.GPU, gpu, key, GPU_STATUSES)
        if gpu.throttle is not None:
            yield series.THROTTLE_REASONS, key, len(gpu.throttle)
            for reason in gpu.throttle:
                yield series.THROTTLE, key | _labels({"reason": reason}), 1
    for key, server in _keyed(series.SERVER, frame.servers, mark):
        yield from _row(series.SERVER, server, key, SERVER_STATUSES)
    for key, finding in _keyed(series.FINDING, frame.findings, mark):
        yield from _row(series.FINDING, finding, key)


def _keyed(group: Group, rows: Iterable[Any], mark: Labels) -> Iterable[tuple[Labels, Any]]:
    """Of rows with the same labels, such as two findings that differ only in their words, the first."""
    keyed: dict[object, tuple[Labels, Any]] = {}
    for row in rows:
        key = mark | _labels({label: getattr(row, field) for label, field in group.keys.items()})
        keyed.setdefault(tuple(key.items()), (key, row))
    return keyed.values()


def _row(group: Group, row: Any, key: Labels, statuses: tuple[str, ...] = ()) -> Iterator[Sample]:
    if group.info:
        yield group.info, key | _labels({field: getattr(row, field) for field in group.info.labels}), 1
    if group.status:
        for status in statuses:
            yield group.status, key | {"status": status}, status == row.status
    for field, each in group.readings.items():
        if (value := getattr(row, field)) is not None:
            yield each, key, each.from_field(value)


def _labels(values: Mapping[str, Any]) -> Labels:
    """Labels end up in terminals and pages, so their control characters are spelled out."""
    return {
        name: inert(",".join(map(str, value)) if isinstance(value, tuple) else str(value))[:LABEL_CHARS]
        for name, value in values.items()
        if value not in (None, "", ())
    }
