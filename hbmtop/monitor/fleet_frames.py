"""The way back from one box's series to a frame."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

from hbmtop.base.units import duration
from hbmtop.monitor import series
from hbmtop.monitor.codes import CODES, worst_first
from hbmtop.monitor.fleet_api import Sample
from hbmtop.monitor.frame import Event, Finding, Frame, Gpu, Meta, Server, System
from hbmtop.monitor.series import Group, Series

Labels = Mapping[str, str]

_BY_NAME = {each.name: (group, each) for group in series.GROUPS for each in series.series_of(group)}
_OUR_LABELS = {label for group, each in _BY_NAME.values() for label in (*group.keys, *each.labels)}
_LARGEST = 1e30  # no reading comes near it


def iso_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s, timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def frame_from(samples: Iterable[Sample], target: Labels, time_s: float) -> Frame:
    """`target` holds the labels that Prometheus gave the box. Series of a newer hbmtop are passed over."""
    rows: dict[type, dict[tuple[str | None, ...], dict[str, Any]]] = {group.row_type: {} for group in series.GROUPS}
    simulated, clash = False, not _OUR_LABELS.isdisjoint(target)
    for labels, _, value in samples:
        group, each = _BY_NAME.get(labels.get("__name__", ""), (None, None))
        if group is None or each is None or abs(value) > _LARGEST:
            continue
        own = _own_labels(labels, target) if clash else labels
        simulated = simulated or series.SIMULATED in labels
        _take(rows[group.row_type].setdefault(tuple(map(own.get, group.keys)), {}), group, each, own, value)
    gpus = [Gpu(int(index), uuid, **row) for (index, uuid), row in rows[Gpu].items() if index and _is_number(index)]
    # Only a server's info series gives `gpus`. A status without it is left over from a server that has gone.
    servers = [Server(url, **row) for (url,), row in rows[Server].items() if url and "gpus" in row]
    return Frame(
        iso_time(time_s),
        0,
        time_s,
        Meta(simulated=simulated, **rows[Meta].get((), {})),
        tuple(sorted(gpus, key=lambda gpu: gpu.index)),
        tuple(sorted(servers, key=lambda server: server.url)),
        System(**rows[System].get((), {})),
        tuple(sorted((_finding(*key, **row) for key, row in rows[Finding].items()), key=worst_first)),
    )


def _own_labels(labels: Labels, target: Labels) -> Labels:
    """Where the box's target has a label of the same name as ours, Prometheus renames ours."""
    return {name.removeprefix("exported_"): value for name, value in labels.items() if name not in target}


def _take(row: dict[str, Any], group: Group, each: Series, labels: Labels, value: float) -> None:
    if each.column:
        row[each.column.name] = each.to_field(value)
    elif each is group.info:
        row |= {name: labels[name] for name in each.labels if name in labels}
        if "gpus" in each.labels:
            row["gpus"] = tuple(int(index) for index in labels.get("gpus", "").split(",") if _is_number(index))
    elif each is group.status and value and "status" in labels:
        row["status"] = labels["status"]
    elif each is series.THROTTLE and "reason" in labels:
        row["throttle"] = (*row.get("throttle", ()), labels["reason"])
    elif each is series.THROTTLE_REASONS:
        row.setdefault("throttle", ())


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 6


def _finding(
    code: str | None, severity: str | None, gpu: str | None, uuid: str | None, url: str | None, **readings: Any
) -> Finding:
    """A finding's own words hold figures, which a label must not, so its code's meaning stands in."""
    index = int(gpu) if gpu and _is_number(gpu) else None
    meaning = CODES[code].meaning if code in CODES else code
    message = f"{meaning}." if index is None else f"GPU{index}: {meaning}."
    return Finding(code or "", severity or "warning", index, uuid, url, message, **readings)


def with_events(frame: Frame, before: Frame) -> Frame:
    """The frame, with an event for each finding that has come or gone."""
    old, new = ({(one.code, one.url, one.gpu): one for one in each.findings} for each in (before, frame))
    changes = [("cleared", one) for key, one in old.items() if key not in new]
    changes += [("raised", one) for key, one in new.items() if key not in old]
    events = (Event(one.code, change, one.severity, one.gpu, one.url, one.message) for change, one in changes)
    return replace(frame, tick=before.tick + 1, events=tuple(events))


def not_reporting(age_s: float | None, cause: str) -> Finding:
    since = "" if age_s is None else f" for {duration(age_s)}"
    return Finding("not_reporting", "warning", message=f"No readings{since}: {cause}.")


def gone_stale(last: Frame, time_s: float, age_s: float | None, cause: str) -> Frame:
    """The GPUs and servers of the last frame, with none of its readings."""
    return Frame(
        iso_time(time_s),
        last.tick,
        time_s,
        last.meta,
        tuple(Gpu(gpu.index, gpu.uuid, gpu.name, "stale", age_s, gpu.bus_id, gpu.url) for gpu in last.gpus),
        tuple(Server(server.url, server.model, server.gpus, "stale", age_s) for server in last.servers),
        findings=(not_reporting(age_s, cause),),
    )
