"""Keep the latest readings of every GPU, and know how old they are."""

from collections.abc import Callable
from typing import Any

from hbmtop.base.errors import HbmtopError
from hbmtop.collectors.nvml import NO_ANSWER, Driver, GpuReader, GpuReading, with_process_names
from hbmtop.collectors.nvml_errors import UNSUPPORTED
from hbmtop.collectors.nvml_probes import EXTRAS, GAUGES, GPM, PCIE_TRAFFIC, Probe
from hbmtop.monitor.frame import NOT_READ_YET, Event, Finding
from hbmtop.monitor.polling import Job
from hbmtop.monitor.rules.hardware import SEVERE_XID_SHOWN_S, xid_event, xid_severity

_IDENTITY = ("uuid", "name", "bus_id")
_PCIE_LINK = ("pcie_gen", "pcie_gen_max", "pcie_width", "pcie_width_max")
_UNDER_MIG = ("gpu_util_pct", "memory_util_pct", "memory_used_bytes", "memory_total_bytes", "processes")
_DRIVER_EVERY_S = 10.0
_PCIE_EVERY_S = 10.0
_STALE_S = 2.5
_STUCK_S = 5.0  # for a call that only some readings need
_HUNG = "a call to the driver has not returned"
DRIVER_PENDING = Finding("no_driver", "info", message="The NVIDIA driver has not answered yet.")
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

    def running_s(self, now_s: float) -> float:
        return now_s - self.job.started_s if self.job.busy else 0.0

    def trouble(self, now_s: float) -> str | None:
        """Why its values may not be shown."""
        if self.reading and (reason := self.reading.lost or self.reading.failed):
            return reason
        if self.good_at_s is None:
            return _HUNG if self.running_s(now_s) > _STALE_S else NOT_READ_YET
        return _HUNG if self.job.busy and now_s - self.good_at_s > _STALE_S + self.job.every_s else None


class _WatchedGpu:
    def __init__(self, driver: Driver, index: int, clock: Callable[[], float], gpm: bool) -> None:
        def part(probes: tuple[Probe, ...], every_s: float, awaited: bool = True) -> _Part:
            return _Part(GpuReader(driver, index, probes, clock, vital=probes is GAUGES), probes, every_s, awaited)

        self.index, self._gpm = index, gpm
        self.gauges = part(GAUGES, 0.0)
        self.extras = part((driver.xid_probe(index), *EXTRAS), 1.0)
        self.gpm = part((GPM,), 1.0)
        self.traffic = part(PCIE_TRAFFIC, _PCIE_EVERY_S, awaited=False)
        self.xid: tuple[int, float] | None = None
        self._identity: dict[str, Any] = {}
        self._named: tuple[Any, Any] = (None, None)

    @property
    def parts(self) -> list[_Part]:
        reading = self.gpm.reading
        lacks_gpm = reading and (reading.failed or reading.unavailable.get("pcie_tx_bytes_per_s") == UNSUPPORTED)
        rest = [self.traffic] if not self._gpm else [self.gpm, self.traffic] if lacks_gpm else [self.gpm]
        return [self.gauges, self.extras, *rest]

    def note_xid(self, xid: int, now_s: float) -> None:
        """A broken GPU goes on to report milder errors, which must not hide the one that matters."""
        severe = self.xid and xid_severity(self.xid[0]) == "critical" and now_s - self.xid[1] < SEVERE_XID_SHOWN_S
        if not severe or xid_severity(xid) == "critical":
            self.xid = xid, now_s

    def stuck(self, now_s: float) -> Finding | None:
        """A GPU whose gauges move would otherwise look healthy while its errors go unread."""
        what = {
            self.extras: "errors, links and processes",
            self.gpm: "performance counters",
            self.traffic: "PCIe traffic",
        }
        hung = [name for part, name in what.items() if part.running_s(now_s) > _STUCK_S]
        if not hung or self.gauges.trouble(now_s):
            return None
        message = f"GPU{self.index}'s {' and its '.join(hung)} cannot be read: {_HUNG}."
        advice = f"See whether `nvidia-smi -q -i {self.index}` works, and read dmesg for an Xid."
        return Finding("gpu_stale", "warning", self.index, self._identity.get("uuid"), None, message, advice)

    def values(self, now_s: float, gone: bool, name: Callable[[int], str | None]) -> dict[str, Any]:
        parts = self.parts
        for part in parts:
            part.update()
        good_at_s = self.gauges.good_at_s
        values: dict[str, Any] = {"age_s": None if good_at_s is None else round(max(0.0, now_s - good_at_s), 1)}
        lost = _GONE if gone else next((one.reading.lost for one in parts if one.reading and one.reading.lost), None)
        unavailable: dict[str, str] = {}
        if trouble := lost or self.gauges.trouble(now_s):
            values |= self._identity | {"status": "lost" if lost else "stale"}
            unavailable["*"] = trouble
        else:
            for part in parts:
                self._merge(part, part.trouble(now_s), values, unavailable)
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
    def __init__(self, nvml: Any, clock: Callable[[], float], *, gpm: bool) -> None:
        self._driver, self._clock, self._gpm = Driver(nvml), clock, gpm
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
        gauges, rest = (gpu.gauges for gpu in self._gpus), (part for gpu in self._gpus for part in gpu.parts[1:])
        return [self._xid_job, *(part.job for part in gauges), self._version_job, *(part.job for part in rest)]

    def collect(self, now_s: float, name: Callable[[int], str | None]) -> tuple[list[dict[str, Any]], list[Event]]:
        """Each GPU's values, by the frame's field names; and the new Xids that those do not show."""
        if version := self._version_job.take():
            self.driver_version = version[0] or self.driver_version
        xids = dict.fromkeys(one for found, _ in self._xid_job.take_all() for one in found)
        for index, xid in xids:
            self._gpus[index].note_xid(xid, now_s)
        hidden = [xid_event(index, xid) for index, xid in xids if self._gpus[index].xid != (xid, now_s)]
        return [gpu.values(now_s, gpu.index >= self._listed, name) for gpu in self._gpus], hidden

    def notices(self, now_s: float, any_read: bool) -> list[Finding]:
        found = [finding for gpu in self._gpus if (finding := gpu.stuck(now_s))]
        if self.error is NO_ANSWER and now_s - self.driver_job.started_s < _STUCK_S:
            return [DRIVER_PENDING]
        if self.error and not any_read:  # a host with no NVIDIA library is not broken
            severity = "info" if "libnvidia-ml" in self.error.message else "warning"
            found.append(Finding("no_driver", severity, message=self.error.message, advice=self.error.hint))
        return found
