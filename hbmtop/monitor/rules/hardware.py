"""Rules on one GPU's errors and links."""

import math

from hbmtop.base.units import count, duration
from hbmtop.collectors.nvml_errors import NOT_READ_YET
from hbmtop.monitor.frame import Event
from hbmtop.monitor.rules.parts import has_hbm, is_superchip, is_sxm
from hbmtop.monitor.rules.views import Claim, GpuView

# Xid: (what it is, whether the GPU or its driver is at fault and not the program that ran on it)
# NVIDIA's catalog has them all: https://docs.nvidia.com/deploy/xid-errors/analyzing-xid-catalog.html
_XIDS = {
    13: ("graphics engine exception", False),
    31: ("GPU memory page fault", False),
    43: ("GPU stopped processing", False),
    45: ("cleanup after an earlier error", False),
    48: ("double-bit ECC error", True),
    62: ("internal micro-controller halt", True),
    63: ("a memory row was marked for remapping", False),
    64: ("row remapping failed", True),
    74: ("NVLink error", True),
    79: ("the GPU has fallen off the bus", True),
    92: ("high rate of single-bit ECC errors", False),
    94: ("contained ECC error", False),
    95: ("uncontained ECC error", True),
    119: ("GSP timeout", True),
    120: ("GSP error", True),
    140: ("unrecovered ECC error", True),
}
_XID_SHOWN_S, SEVERE_XID_SHOWN_S = 60.0, 600.0  # after that it is only an event
_LINK_READ_EVERY_S = 12.0  # a PCIe reading may be nearly this old
_REPLAYS_A_WINDOW, _ERROR_WINDOW_S = 100, 30.0
_RESET = "reset it with `sudo nvidia-smi -r -i {}`, with hbmtop stopped"  # any client of a GPU blocks its reset


def describe_xid(number: int) -> str:
    return f"Xid {number} ({_XIDS[number][0]})" if number in _XIDS else f"Xid {number}"


def xid_severity(number: int) -> str:
    return "critical" if _XIDS.get(number, ("", False))[1] else "warning"


def xid_event(gpu: int, number: int, url: str | None = None) -> Event:
    return Event("xid", "happened", xid_severity(number), gpu, url, f"GPU{gpu} reported {describe_xid(number)}.")


def gpu_lost(view: GpuView) -> Claim | None:
    gpu = view.gpu
    if gpu.status != "lost":
        return None
    reason = next(iter((gpu.unavailable or {}).values()), "the driver cannot reach it")
    age = f", last read {duration(gpu.age_s)} ago" if gpu.age_s else ""
    related = (gpu.xid_age_s or 0) <= (gpu.age_s or math.inf) + _XID_SHOWN_S
    after = f", after {describe_xid(gpu.xid)}" if gpu.xid and related else ""
    advice = view.drain_and("run nvidia-bug-report.sh, then reboot; if it comes again, call the vendor")
    return Claim(f"{view.name} is lost{after or f': {reason}'}{age}.", advice)


def gpu_stale(view: GpuView) -> Claim | None:
    gpu = view.gpu
    if gpu.status != "stale":
        return None
    state = "cannot be read" if gpu.age_s is None else f"has given no reading for {duration(gpu.age_s)}"
    reason = next(iter((gpu.unavailable or {}).values()), "the driver does not answer")
    if reason == NOT_READ_YET:
        return Claim(f"{view.name} has not been read yet.", severity="info")
    advice = f"See whether `nvidia-smi -i {gpu.index}` works, and read dmesg for an Xid."
    return Claim(f"{view.name} {state}: {reason}.", advice)


def xid(view: GpuView) -> Claim | None:
    gpu = view.gpu
    if gpu.xid is None or gpu.status == "lost":
        return None
    severity = xid_severity(gpu.xid)
    if (gpu.xid_age_s or 0) > (SEVERE_XID_SHOWN_S if severity == "critical" else _XID_SHOWN_S):
        return None
    if severity == "critical":
        advice = view.drain_and(f"{_RESET.format(gpu.index)}; keep dmesg for the vendor")
    else:
        advice = "Read dmesg and the log of the program on it; if it comes again, test the GPU."
    return Claim(
        f"{view.name} reported {describe_xid(gpu.xid)} {duration(gpu.xid_age_s or 0)} ago.", advice, None, severity
    )


def ecc_uncorrected(view: GpuView) -> Claim | None:
    if not view.gpu.ecc_uncorrected:
        return None
    errors = count(view.gpu.ecc_uncorrected, "uncorrected ECC error")
    message = f"{view.name} has had {errors} since the driver was loaded."
    return Claim(message, view.drain_and(_RESET.format(view.gpu.index)))


def remap_pending(view: GpuView) -> Claim | None:
    if not view.gpu.remap_pending:
        return None
    message = f"{view.name} has a bad HBM row, which is remapped only at the next reset."
    return Claim(message, view.drain_and(_RESET.format(view.gpu.index)))


def remap_failed(view: GpuView) -> Claim | None:
    if not view.gpu.remap_failed:
        return None
    return Claim(f"{view.name} could not remap a bad HBM row.", view.drain_and("have the GPU replaced"))


def nvlink_down(view: GpuView) -> Claim | None:
    gpu = view.gpu
    if gpu.nvlinks_up is None or not gpu.nvlinks or gpu.nvlinks_up >= gpu.nvlinks:
        return None
    if is_sxm(gpu.name):  # a virtual machine with one GPU has all its links switched off
        faulty = gpu.nvlinks_up > 0 or len(view.kin.gpus) > 1
    else:
        faulty = 0 < gpu.nvlinks_up < view.kin.readings("nvlinks_up")[-1]
    if not faulty:
        return None
    message = f"{view.name} has {gpu.nvlinks - gpu.nvlinks_up} of its {gpu.nvlinks} NVLinks down."
    advice = (
        f"See `nvidia-smi nvlink -s -i {gpu.index}` and the fabric manager's log; if a reset fails, call the vendor."
    )
    return Claim(message, advice, view.owner.shortfall_tokens_per_s if view.owner else None)


def fabric_failed(view: GpuView) -> Claim | None:
    if not view.gpu.fabric_failed:
        return None
    advice = "Check that nvidia-fabricmanager runs, and that its version is the driver's."
    return Claim(f"{view.name} has not registered with the NVSwitch fabric.", advice)


def pcie_narrow(view: GpuView) -> Claim | None:
    gpu = view.gpu
    narrow = gpu.pcie_width and gpu.pcie_width_max and gpu.pcie_width < gpu.pcie_width_max
    old = gpu.pcie_gen and gpu.pcie_gen_max and gpu.pcie_gen < gpu.pcie_gen_max
    if not (narrow or old) or is_superchip(gpu.name):
        return None
    if not (narrow and has_hbm(gpu.name)) and not _long_loaded(view):  # an idle link steps down to save power
        return None
    link = f"x{gpu.pcie_width} of x{gpu.pcie_width_max}" if narrow else f"Gen{gpu.pcie_gen} of Gen{gpu.pcie_gen_max}"
    message = f"{view.name}'s PCIe link runs at {link}, which slows loading and offload."
    return Claim(message, "Reseat the GPU or its riser, and check the slot's settings in the BIOS.")


def _long_loaded(view: GpuView) -> bool:
    past = view.scene.past
    if not view.loaded or not past or view.scene.frame.elapsed_s - past[0].elapsed_s < _LINK_READ_EVERY_S:
        return False
    return all(earlier.gpu_util_pct for earlier in view.recent(_LINK_READ_EVERY_S))


def _rise(view: GpuView, counter: str) -> int:
    """Within the window. What a counter held at the start may be months old."""
    if not (now := getattr(view.gpu, counter)):
        return 0
    earlier = [value for gpu in view.recent(_ERROR_WINDOW_S) if (value := getattr(gpu, counter)) is not None]
    return max(0, int(now - earlier[-1])) if earlier else 0


def pcie_replays(view: GpuView) -> Claim | None:
    if (replays := _rise(view, "pcie_replays")) < _REPLAYS_A_WINDOW:
        return None
    message = f"{view.name}'s PCIe link has just had to send {replays:,} packets again."
    return Claim(message, "Read dmesg for AER errors, and reseat the GPU or its riser.")


def nvlink_errors(view: GpuView) -> Claim | None:
    if not (errors := _rise(view, "nvlink_errors")):
        return None
    advice = f"`nvidia-smi nvlink -e -i {view.gpu.index}` names the link; if its errors keep rising, call the vendor."
    return Claim(f"{view.name}'s NVLinks have just had {count(errors, 'error')}.", advice)


RULES = (
    gpu_lost,
    gpu_stale,
    xid,
    ecc_uncorrected,
    remap_pending,
    remap_failed,
    nvlink_down,
    nvlink_errors,
    fabric_failed,
    pcie_narrow,
    pcie_replays,
)
