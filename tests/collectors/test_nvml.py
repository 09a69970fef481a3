"""The collector through the real pynvml, in this process, on the stand-in library."""

import _ctypes
import ctypes
import json
import time

import pynvml
import pytest

from hbmtop.collectors.nvml import read_gpus
from hbmtop.outputs.json_lines import json_line
from tests.rig import Rig

MIB = 2**20


class Spy:
    """pynvml, with a list of the calls made."""

    def __init__(self):
        self.calls = []

    def __getattr__(self, name):
        self.calls += [name] if callable(getattr(pynvml, name)) and name.startswith("nvml") else []
        return getattr(pynvml, name)


@pytest.fixture
def box(fake_nvml, monkeypatch):
    env = fake_nvml.env("busy")
    busy = fake_nvml.state.read_text()
    library = ctypes.CDLL(f"{env['LD_LIBRARY_PATH']}/libnvidia-ml.so.1")
    monkeypatch.setenv("FAKE_NVML_STATE", env["FAKE_NVML_STATE"])
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})

    def rig(text="", **options):
        rig.set = lambda text: fake_nvml.write(f"{busy}\n{text}")
        rig.set(text)
        rig.spy = Spy()
        return Rig(None, nvml=rig.spy, **options)

    yield rig
    _ctypes.dlclose(library._handle)  # else later tests in this process would find a driver


def test_every_reading_has_the_unit_of_its_name(box):
    rig = box("ecc_sbe=3\nremap_correctable=1\nremap_uncorrectable=1\nnvlink_down_mask=5\nreasons=0x865")
    rig.run()
    time.sleep(0.15)  # GPM needs samples 100 ms apart
    gpu = rig.run().gpus[7]
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes) == (74210 * MIB, 81559 * MIB)
    assert (gpu.memory_clock_mhz, gpu.sm_clock_mhz, gpu.gpu_util_pct, gpu.memory_util_pct) == (2619, 1980, 100, 62)
    assert (gpu.power_w, gpu.power_limit_w, gpu.temperature_c, gpu.memory_temperature_c) == (545, 700, 61, 70)
    assert (gpu.dram_active_pct, gpu.sm_active_pct, gpu.tensor_active_pct) == (55, 71, 22)
    assert (gpu.pcie_tx_bytes_per_s, gpu.pcie_rx_bytes_per_s) == pytest.approx((12000 * 1024, 48000 * 1024))
    assert gpu.energy_j == pytest.approx(5e7, rel=1e-3)
    assert (gpu.ecc_corrected, gpu.ecc_uncorrected, gpu.remapped_rows) == (3, 0, 2)
    assert (gpu.nvlinks_up, gpu.nvlinks, gpu.pcie_gen, gpu.pcie_width) == (16, 18, 5, 16)
    assert gpu.throttle == ("sw_power_cap", "sw_thermal", "hw_thermal", "unknown_0x800")
    assert gpu.processes[0]["memory_bytes"] == 74200 * MIB


def test_nvlink_traffic_is_the_counters_rise_and_a_fall_is_skipped(box):
    rig = box("field.138=1000")
    rates = []
    for kib in (1000, 3000, 500, 1500):
        box.set(f"field.138={kib}")
        rates.append(rig.run().gpus[0].nvlink_tx_bytes_per_s)
    assert rates == [None, 2000 * 1024, None, 1000 * 1024]


@pytest.mark.parametrize("code", [1, 2, 3, 4, 6, 7, 10, 13, 15, 21, 25, 27, 999, 4242])
def test_any_call_may_fail_on_one_gpu_and_recover(box, code):
    box("count=2").run(2)
    for function in sorted(set(box.spy.calls)):
        rig = box(f"count=2\ngpu1.error.{function}={code}")
        healthy, sick = rig.run(2).gpus
        assert (healthy.status, healthy.power_w) == ("ok", 545)
        assert sick.power_w in (545, None)
        assert sick.memory_used_bytes in (74210 * MIB, None)
        assert sick.power_w or sick.unavailable.keys() & {"power_w", "*"}
        box.set("count=2")
        rig.now_s += 400
        recovered = rig.run(2).gpus[1]
        assert (recovered.status, recovered.power_w, recovered.uuid is None) == ("ok", 545, False), function


@pytest.mark.parametrize(
    ("line", "field"),
    [
        ("util=4294967295", "gpu_util_pct"),
        ("mem_util=101", "memory_util_pct"),
        ("temp=65535", "temperature_c"),
        ("temp=-273", "temperature_c"),
        ("mem_temp=0", "memory_temperature_c"),
        ("sm_clock=4294967295", "sm_clock_mhz"),
        ("mem_clock=0", "memory_clock_mhz"),
        ("mem_clock=9000", "memory_clock_mhz"),
        ("mem_used_mib=90000", "memory_used_bytes"),
        ("mem_total_mib=0", "memory_total_bytes"),
        ("power_mw=2000000", "power_w"),
        ("power_enforced_mw=0", "power_limit_w"),
        ("energy_mj=-5000000", "energy_j"),
        ("ecc_dbe=-1", "ecc_uncorrected"),
        ("remap_pending=77", "remap_pending"),
        ("pcie_width=255", "pcie_width"),
        ("reasons=-1", "throttle"),
        ("dram_bw=900", "dram_active_pct"),
        ("dram_bw=nan", "dram_active_pct"),
        ("procs=5:10,6:10\nproc_stride=32", "processes"),
    ],
)
def test_nonsense_is_a_dash_with_its_reason(box, line, field):
    rig = box(f"count=1\n{line}")
    rig.run()
    time.sleep(0.11 if "dram" in line else 0)
    (gpu,) = rig.run().gpus
    assert (gpu.status, getattr(gpu, field)) == ("ok", None)
    assert gpu.unavailable[field]
    assert json.loads(json_line(rig.frames[-1]))["gpus"][0][field] is None


def test_a_name_that_is_not_utf8_is_kept(box):
    assert box("name=H100\\xff\\xfe").run().gpus[0].name == "H100\ufffd\ufffd"


@pytest.mark.parametrize("count", [1, 16])
def test_one_or_sixteen_gpus_of_mixed_models(box, count):
    gpus = box(f"count={count}\ngpu0.name=NVIDIA L4").run().gpus
    assert [gpu.name for gpu in gpus] == ["NVIDIA L4", *["NVIDIA H100 80GB HBM3"] * (count - 1)]
    assert len({gpu.uuid for gpu in gpus}) == count


def test_a_driver_that_comes_late_is_picked_up_and_a_gpu_that_leaves_the_list_is_lost(box):
    rig = box("error.nvmlInit=9")
    assert rig.run().gpus == ()
    box.set("")
    assert len(rig.run(10).gpus) == 8
    box.set("count=7")
    assert [gpu.status for gpu in rig.run(10).gpus] == ["ok"] * 7 + ["lost"]


def test_the_slow_pcie_call_is_made_only_without_gpm_and_seldom(box):
    box("count=1").run(10)
    assert "nvmlDeviceGetPcieThroughput" not in box.spy.calls
    for rig in (lambda: box("count=1\ngpm=0"), lambda: box("count=1", gpm=False)):
        gpu = rig().run(9).gpus[0]
        assert box.spy.calls.count("nvmlDeviceGetPcieThroughput") == 2
        assert (gpu.pcie_rx_bytes_per_s, gpu.dram_active_pct) == (48000 * 1024, None)
    assert not any("Gpm" in name for name in box.spy.calls)


def test_gpm_and_energy_stay_near_1_hz_at_a_short_interval(box):
    box("count=1", interval_s=0.1).run(10)
    calls = box.spy.calls.count
    assert (calls("nvmlDeviceGetPowerUsage"), calls("nvmlGpmSampleGet")) == (100, 10)
    assert calls("nvmlDeviceGetTotalEnergyConsumption") == 10


def test_watching_calls_no_setter(box):
    box().run(40)
    assert not [name for name in box.spy.calls if "DeviceSet" in name or "Reset" in name]


def test_one_reading_of_all_marks_a_lost_gpu(box):
    box("gpu2.error.*=15")
    assert [bool(reading.lost) for reading in read_gpus(timeout_s=30)] == [index == 2 for index in range(8)]


def test_a_milder_xid_is_an_event_and_does_not_hide_a_severe_one(box):
    rig = box("count=1")
    for text in ("", "xid=48", "xid=45"):
        box.set(f"count=1\n{text}")
        frame = rig.run(2)
    assert (frame.findings[0].code, frame.findings[0].severity) == ("xid", "critical")
    said = [event.message[:20] for each in rig.frames for event in each.events]
    assert said == ["GPU0 reported Xid 48", "GPU0 reported Xid 45"]


@pytest.mark.parametrize("call", ["nvmlDeviceGetPcieThroughput", "nvmlGpmQueryDeviceSupport", "nvmlDeviceGetCount"])
def test_an_unknown_error_in_a_call_that_the_gauges_do_not_need_raises_no_warning(box, call):
    rig = box("count=1")
    rig.run()
    box.set(f"count=1\ngpm=0\nerror.{call}=999")
    frame = rig.run(25)
    assert (frame.gpus[0].status, frame.gpus[0].power_w) == ("ok", 545)
    assert {finding.severity for finding in frame.findings} <= {"info"}
