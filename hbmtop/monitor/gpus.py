"""Keep the latest readings of every GPU, and know how old they are."""

from collections.abc import Callable
from typing import Any

from hbmtop.base.errors import HbmtopError
from hbmtop.collectors.nvml import NO_ANSWER, Driver, GpuReader, GpuReading, with_process_names
from hbmtop.collectors.nvml_errors import UNSUPPORTED
from hbmtop.collectors.nvml_probes import EXTRAS, GAUGES, GPM, PCIE_TRAFFIC, Probe
from hbmtop.monitor.polling import Job

_IDENTITY = ("uuid", "name", "bus_id")
_PCIE_LINK = ("pcie_gen", "pcie_gen_max", "pcie_width", "pcie_width_max")
_UNDER_MIG = ("gpu_util_pct", "memory_util_pct", "memory_used_bytes", "memory_total_bytes", "processes")
_DRIVER_EVERY_S = 10.0
_PCIE_EVERY_S = 10.0
_HUNG = "a call to the driver has not returned"
_GONE = "the driver no longer lists this GPU"


class _Part:
    """Some of one GPU's probes, as a job of their own."""

    def __init__(self, reader: GpuReader, probes: tuple[Probe, ...], every_s: float, awaited: bool = True) -> None:
        self.job = Job(reader.read, every_s, awaited=awaited)
        self.fields = tuple(name for probe in probes for name in probe.fields)
        self.reading: GpuReading | None = None
        self.good_at_s: float | None = None

    def update(self) -> None:
        if ended := self.job.take():
            self.reading = reading = ended[0]
            if not (reading.lost or reading.failed):
                self.good_at_s = ended[1]

    def trouble(self, now_s: float, stale_s: float) -> str | None:
        """Why its values may not be shown."""
        if self.reading and (reason := self.reading.lost or self.reading.failed):
            return reason
        fresh = self.good_at_s is not None and now_s - self.good_at_s <= stale_s + self.job.every_s
        return None if fresh else _HUNG if self.job.busy else "not read yet"


class _WatchedGpu:
    def __init__(self, driver: Driver, index: int, clock: Callable[[], float], gpm: bool) -> None:
        def part(probes: tuple[Probe, ...], every_s: float, awaited: bool = True) -> _Part:
            return _Part(GpuReader(driver, index, probes, clock), probes, every_s, awaited)

        self.index, self._gpm = index, gpm
        self.gauges = part(GAUGES, 0.0)
        self.extras = part((driver.xid_probe(index), *EXTRAS, *([GPM] if gpm else [])), 1.0)
        self.traffic = part(PCIE_TRAFFIC, _PCIE_EVERY_S, awaited=False)
        self.xid: tuple[int, float] | None = None
        self._identity: dict[str, Any] = {}
        self._named: tuple[Any, Any] = (None, None)

    @property
    def lacks_gpm(self) -> bool:
        reading = self.extras.reading
        return bool(reading and (not self._gpm or reading.unavailable.get("pcie_tx_bytes_per_s") == UNSUPPORTED))

    def values(self, now_s: float, stale_s: float, gone: bool, name: Callable[[int], str | None]) -> dict[str, Any]:
        parts = [self.gauges, self.extras, self.traffic] if self.lacks_gpm else [self.gauges, self.extras]
        for part in parts:
            part.update()
        good_at_s = self.gauges.good_at_s
        values: dict[str, Any] = {"age_s": None if good_at_s is None else round(max(0.0, now_s - good_at_s), 1)}
        lost = _GONE if gone else next((one.reading.lost for one in parts if one.reading and one.reading.lost), None)
        unavailable: dict[str, str] = {}
        if trouble := lost or self.gauges.trouble(now_s, stale_s):
            values |= self._identity | {"status": "lost" if lost else "stale"}
            unavailable["*"] = trouble
        else:
            for part in parts:
                self._merge(part, part.trouble(now_s, stale_s), values, unavailable)
            self._name_processes(values, name)
            _explain(values, unavailable)
        if self.gauges.reading and self.gauges.reading.values:
            self._identity = {key: self.gauges.reading.values.get(key) for key in _IDENTITY}
        if self.xid:
            values |= {"xid": self.xid[0], "xid_age_s": round(now_s - self.xid[1], 1)}
        return values | self._identity | {"index": self.index, "unavailable": unavailable or None}

    @staticmethod
    def _merge(part: _Part, trouble: str | None, values: dict[str, Any], unavailable: dict[str, str]) -> None:
        if trouble or not part.reading:
            unavailable |= dict.fromkeys(part.fields, trouble or "")
            return
        for name in unavailable.keys() & part.reading.values.keys():
            del unavailable[name]
        values |= part.reading.values
        unavailable |= part.reading.unavailable

    def _name_processes(self, values: dict[str, Any], name: Callable[[int], str | None]) -> None:
        listed = values.get("processes")
        if listed is not self._named[0]:
            self._named = listed, with_process_names({"processes": listed}, name)["processes"]
        values["processes"] = self._named[1]


def _explain(values: dict[str, Any], unavailable: dict[str, str]) -> None:
    if values.get("mig"):
        unavailable |= {name: f"MIG is on: {unavailable[name]}" for name in _UNDER_MIG if name in unavailable}
    elif unavailable.get("memory_total_bytes") == UNSUPPORTED:  # as on a GB10, whose PCIe link means nothing
        values |= dict.fromkeys(_PCIE_LINK)
        reason = "the GPU reports no memory of its own, and may share the host's"
        unavailable |= dict.fromkeys((*_PCIE_LINK, "memory_total_bytes", "memory_used_bytes"), reason)


class GpuWatch:
    def __init__(self, nvml: Any, clock: Callable[[], float], *, stale_s: float, gpm: bool) -> None:
        self._driver, self._clock, self._stale_s, self._gpm = Driver(nvml), clock, stale_s, gpm
        self.driver_job: Job[int | HbmtopError] = Job(self._count, _DRIVER_EVERY_S)
        self._version_job = Job(self._driver.version, 60.0)
        self._xid_job = Job(self._driver.xids, 1.0)
        self._gpus: list[_WatchedGpu] = []
        self._listed = 0
        self.error: HbmtopError | None = NO_ANSWER
        self.driver_version: str | None = None

    def _count(self) -> int | HbmtopError:
        try:
            return self._driver.count()
        except HbmtopError as error:
            return error.with_traceback(None)

    def jobs(self) -> list[Job[Any]]:
        """Call it after the driver's job has had its turn."""
        if ended := self.driver_job.take():
            count = ended[0]
            self.error = count if isinstance(count, HbmtopError) else None
            if isinstance(count, int):
                self._listed = count
                more = range(len(self._gpus), count)
                self._gpus += [_WatchedGpu(self._driver, index, self._clock, self._gpm) for index in more]
        if not self._gpus:
            return []
        jobs: list[Job[Any]] = [self._xid_job, *(gpu.gauges.job for gpu in self._gpus), self._version_job]
        return jobs + [gpu.extras.job for gpu in self._gpus] + [gpu.traffic.job for gpu in self._gpus if gpu.lacks_gpm]

    def collect(self, now_s: float, name: Callable[[int], str | None]) -> list[dict[str, Any]]:
        """Each GPU's values, by the frame's field names."""
        if version := self._version_job.take():
            self.driver_version = version[0] or self.driver_version
        if xids := self._xid_job.take():
            for index, xid in xids[0]:
                self._gpus[index].xid = xid, now_s
        return [gpu.values(now_s, self._stale_s, gpu.index >= self._listed, name) for gpu in self._gpus]
