"""Read GPUs through pynvml. Any call may fail, block for ever or give nonsense, so callers use threads."""

import ctypes
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hbmtop.base.errors import HbmtopError
from hbmtop.collectors import nvml_errors as errors
from hbmtop.collectors.nvml_probes import BOUNDS, CAPS, EXTRAS, GAUGES, Device, Missing, Probe

_MOST_GPUS = 256
_XID_EVENTS = 8
_RETRY_S = dict.fromkeys(errors.ABSENT, 300.0) | {errors.NO_PERMISSION: 30.0}
_EARLY_S = 0.1  # a tick may come a little before its time
NO_ANSWER = HbmtopError("The NVIDIA driver does not answer.", "See whether nvidia-smi hangs too, and read dmesg.")


@dataclass(frozen=True, slots=True)
class GpuReading:
    index: int
    values: Mapping[str, Any] = field(default_factory=dict)  # by the frame's field names; None where unavailable
    unavailable: Mapping[str, str] = field(default_factory=dict)
    lost: str | None = None  # why the GPU counts as lost
    failed: str | None = None  # why nothing could be read, if it is not lost


class Driver:
    """The NVML library, its list of GPUs, and their Xid events."""

    def __init__(self, nvml: Any = None) -> None:
        self.nvml = nvml
        self.initialized = False
        self._events: Any = None
        self._indexes: dict[Any, int] = {}

    def count(self) -> int:
        """Start NVML if need be, and count the GPUs."""
        try:
            if self.nvml is None:
                import pynvml

                self.nvml = pynvml
            if not self.initialized:
                self.nvml.nvmlInit()
                self.initialized, self._events = True, None
            count: int = self.nvml.nvmlDeviceGetCount()
        except Exception as error:
            self.initialized = False
            raise errors.failure_at_start(error) from None
        if not 0 < count <= _MOST_GPUS:
            raise HbmtopError(
                f"The NVIDIA driver is loaded, but lists {count or 'no'} GPUs.",
                "Compare `lspci -d 10de:` with nvidia-smi; in a container, start it with --gpus all.",
            )
        return count

    def version(self) -> str | None:
        try:
            return str(self.nvml.nvmlSystemGetDriverVersion())
        except Exception:
            return None

    def xids(self) -> list[tuple[int, int]]:
        """(GPU, Xid) for each error since the last call."""
        found = []
        try:
            if self._events is None:
                self._events = self.nvml.nvmlEventSetCreate()
            for _ in range(_MOST_GPUS):
                event = self.nvml.nvmlEventSetWait_v2(self._events, 0)
                index = self._indexes.get(_address(event.device))
                if index is not None and 0 < event.eventData < 10_000:
                    found.append((index, event.eventData))
        except Exception:  # the usual end is a timeout: no more events
            pass
        return found

    def xid_probe(self, index: int) -> Probe:
        """Each GPU signs itself up, so that one that hangs does not cost the others their events."""

        def register(device: Device) -> Sequence[Any]:
            events = self._events
            if events is None:
                return (Missing("the driver offers no events"),)
            if device.kept.get("events") is not events:
                self._indexes[_address(device.handle)] = index
                self.nvml.nvmlDeviceRegisterEvents(device.handle, _XID_EVENTS, events)
                device.kept["events"] = events
            return (None,)

        return Probe(("xid",), 0, (register,))


def _address(handle: Any) -> Any:
    return ctypes.addressof(handle.contents) if hasattr(handle, "contents") else handle


class GpuReader:
    """Runs the probes that are due on one GPU, and keeps the others' last values."""

    def __init__(
        self, driver: Driver, index: int, probes: Sequence[Probe], clock: Callable[[], float], *, vital: bool = True
    ) -> None:
        """An unknown error from all of the probes means a lost GPU only if they are `vital`."""
        self._vital = vital
        self._driver, self._index, self._probes, self._clock = driver, index, probes, clock
        self._device = Device(driver.nvml, None, clock)
        self._values: dict[str, Any] = {}
        self._unavailable: dict[str, str] = {}
        self._due = [0.0] * len(probes)
        self._way = [0] * len(probes)

    def read(self) -> GpuReading:
        now, failure, answered = self._clock(), None, False
        try:
            if self._device.handle is None:
                self._device.handle = self._driver.nvml.nvmlDeviceGetHandleByIndex(self._index)
                self._due = [now] * len(self._probes)
        except Exception as error:
            return self._failed(error)
        for at, probe in enumerate(self._probes):
            if self._due[at] > now + _EARLY_S:
                continue
            try:
                self._store(probe.fields, self._ask(at))
                self._due[at], answered = now + probe.every_s, True
            except Exception as error:
                code = errors.code_of(error)
                if code in errors.LOST or code == errors.UNINITIALIZED:
                    return self._failed(error)
                self._store(probe.fields, [Missing(errors.reason_for(error))] * len(probe.fields))
                self._due[at], failure = now + _RETRY_S.get(code or 0, min(probe.every_s, 5.0)), error
        if failure and not answered and self._vital:
            return self._failed(failure)
        self._apply_caps()
        return GpuReading(self._index, dict(self._values), dict(self._unavailable))

    def _ask(self, at: int) -> Sequence[Any]:
        ways = self._probes[at].ways
        while True:
            try:
                return ways[self._way[at]](self._device)
            except Exception as error:
                if errors.code_of(error) not in errors.ABSENT:
                    raise
                self._way[at] = (self._way[at] + 1) % len(ways)
                if not self._way[at]:
                    raise

    def _store(self, fields: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(fields, values, strict=True):
            bounds = BOUNDS.get(name)
            if value.__class__ is Missing:
                self._drop(name, value.reason)
            elif bounds and not bounds[0] <= value <= bounds[1]:
                self._drop(name, _nonsense(value))
            else:
                self._values[name] = value
                self._unavailable.pop(name, None)

    def _drop(self, name: str, reason: str) -> None:
        self._values[name], self._unavailable[name] = None, reason

    def _apply_caps(self) -> None:
        for name, (cap, factor) in CAPS.items():
            value, most = self._values.get(name), self._values.get(cap)
            if value and most and value > most * factor:
                self._drop(name, _nonsense(value))

    def _failed(self, error: Exception) -> GpuReading:
        """Start afresh next time: after a reset or a driver reload, the old handle is of no use."""
        code, reason = errors.code_of(error), errors.reason_for(error)
        self._device.handle = None
        if code == errors.UNINITIALIZED:
            self._driver.initialized = False
        if code in errors.LOST or (code == errors.UNKNOWN and self._vital):
            return GpuReading(self._index, lost=reason)
        return GpuReading(self._index, failed=reason)


def _nonsense(value: Any) -> str:
    return f"the driver gave {value:,.0f}, which cannot be right"


def with_process_names(values: Mapping[str, Any], name: Callable[[int], str | None]) -> dict[str, Any]:
    """The values with `processes` in the frame's form."""
    listed = values.get("processes")
    if listed is None:
        return dict(values)
    return {**values, "processes": tuple({"pid": pid, "name": name(pid), "memory_bytes": size} for pid, size in listed)}


def read_gpus(nvml: Any = None, timeout_s: float = 5.0) -> list[GpuReading]:
    """One reading of every GPU. One that does not answer in time counts as lost."""
    from hbmtop.collectors.host import process_name

    driver, deadline = Driver(nvml), time.monotonic() + timeout_s
    (count,) = _within([driver.count], deadline)
    if not isinstance(count, int):
        raise count or NO_ANSWER
    readers = [GpuReader(driver, index, GAUGES + EXTRAS, time.monotonic).read for index in range(count)]
    return [
        GpuReading(index, with_process_names(one.values, process_name), one.unavailable, one.lost or one.failed)
        if one
        else GpuReading(index, lost="it does not answer")
        for index, one in enumerate(_within(readers, deadline))
    ]


def _within(calls: Sequence[Callable[[], Any]], deadline: float) -> list[Any]:
    """Each call's result or HbmtopError, or None if it has not ended by the deadline."""
    results: list[Any] = [None] * len(calls)

    def run(at: int) -> None:
        try:
            results[at] = calls[at]()
        except HbmtopError as error:
            results[at] = error

    threads = [threading.Thread(target=run, args=(at,), daemon=True) for at in range(len(calls))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return list(results)
