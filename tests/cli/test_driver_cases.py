"""Faults from public bug reports, through the real pynvml, in --json and on the screen.

gpu_lost               https://github.com/XuehaiPan/nvitop/issues/139
gpu_lost_midrun        https://github.com/NVIDIA/dcgm-exporter/issues/604
hung_gpu               https://github.com/NVIDIA/dcgm-exporter/issues/164
mismatch               https://github.com/wookayin/gpustat/issues/147
driver_not_loaded      https://github.com/Syllo/nvtop/issues/237
no_devices             https://github.com/Syllo/nvtop/issues/291
mig                    https://github.com/Syllo/nvtop/issues/256
unified_memory         https://github.com/Syllo/nvtop/issues/426
old_driver             https://github.com/gpuopenanalytics/pynvml/issues/43
process_gone           https://github.com/wookayin/gpustat/issues/144
processes_unsupported  https://github.com/wookayin/gpustat/issues/44
absurd_power           https://github.com/flightlessmango/MangoHud/pull/2144
counter_reset          https://github.com/NVIDIA/dcgm-exporter/issues/417
energy_disagrees       https://github.com/ml-energy/zeus/issues/181
reserved_memory        https://github.com/wookayin/gpustat/issues/141
xid_recovered          https://github.com/NVIDIA/dcgm-exporter/issues/500
slow_calls             https://github.com/Syllo/nvtop/issues/139
"""

import re
import signal
import termios
from contextlib import contextmanager

import psutil
import pytest

from tests.live import HBMTOP, JsonWatch, Terminal
from tests.servers import decoding, models_reply, serve

MIB = 2**20


@pytest.fixture(scope="module")
def url():
    """With a server named, no other test's server is found."""
    with serve({"/metrics": decoding(0, batch=0), "/v1/models": models_reply()}) as server:
        yield server.url


@pytest.fixture
def watch(fake_nvml, url):
    """Both views of a case. Its timed lines take effect once both are up, however slow the machine is."""

    @contextmanager
    def watch(case, text=""):
        env = fake_nvml.env(case, text)
        whole = fake_nvml.state.read_text()
        fake_nvml.write(re.sub(r"(?m)^@.*", "", whole))
        flags = ("--url", url, "--interval", 0.2)
        with JsonWatch(*flags, env=env) as json, Terminal([*HBMTOP, *flags], env) as screen:
            if "\n@" in whole:
                json.until(lambda frame: frame["gpus"] and all(gpu["energy_j"] for gpu in frame["gpus"]))
                screen.until(lambda text: text.count("1,980") + text.count("1980") >= 8)
                fake_nvml.write(re.sub(r"(?m)^@\S+ ", "", whole))
            yield json, screen

    return watch


def column(frame, name):
    return [gpu[name] for gpu in frame["gpus"]]


def codes(frame):
    return {(finding["code"], finding["gpu"]) for finding in frame["findings"]}


def settled(frame):
    """Every GPU's first full reading is in."""
    return frame["gpus"] and all(gpu["energy_j"] or gpu["status"] == "lost" for gpu in frame["gpus"])


def all_but_third(healthy, sick):
    return [healthy, healthy, sick, *[healthy] * 5]


def row(text, index):
    """A GPU's line of the overview."""
    return next((line for line in text.splitlines() if re.match(rf"\W? +{index} +\S", line)), "")


def test_a_gpu_that_is_lost_from_the_start_is_flagged_and_the_rest_are_shown(watch):
    with watch("gpu_lost") as (json, screen):
        frame = json.until(settled)
        assert column(frame, "status") == all_but_third("ok", "lost")
        assert column(frame, "power_w") == all_but_third(72, None)
        assert ("gpu_lost", 2) in codes(frame)
        screen.until(lambda text: "LOST" in row(text, 2) and "2619" in row(text, 7))


def test_a_gpu_that_is_lost_later_is_announced_with_its_xid(watch):
    with watch("gpu_lost_midrun") as (json, screen):
        frame = json.until(lambda frame: frame["gpus"][2]["xid"] == 79 and frame["gpus"][2]["status"] == "lost")
        assert column(frame, "power_w") == all_but_third(545, None)
        assert frame["gpus"][2]["uuid"] == json.frames[0]["gpus"][2]["uuid"] is not None
        assert "gpu_lost" in [event["code"] for each in json.frames for event in each["events"]]
        screen.until(lambda text: "LOST" in row(text, 2) and "Xid 79" in text)


def test_a_hung_gpu_goes_stale_while_the_others_update_and_threads_do_not_pile_up(watch):
    with watch("hung_gpu") as (json, screen):
        frame = json.until(lambda frame: column(frame, "status") == all_but_third("ok", "stale"))
        assert column(frame, "gpu_util_pct") == all_but_third(37, None)
        assert frame["gpus"][2]["age_s"] >= 2.5
        screen.until(lambda text: "STALE" in row(text, 2) and "37%" in row(text, 7))
        json.until(lambda _: psutil.Process(json.process.pid).num_threads() <= 5)


def test_once_with_one_gpu_hung_shows_the_other_seven(fake_nvml, hbmtop):
    with serve({}) as no_vllm:
        out = hbmtop("--once", "--url", no_vllm.url, env=fake_nvml.env("busy", "gpu2.delay_ms.*=600000")).stdout
    assert ["545" in row(out, index) for index in range(8)] == all_but_third(True, False)
    assert "STALE" in row(out, 2)


@pytest.mark.parametrize("how", ["q", "\x03", signal.SIGTERM])
def test_with_a_gpu_hung_it_still_quits_and_leaves_the_terminal_as_it_was(fake_nvml, url, how):
    with Terminal([*HBMTOP, "--url", url], fake_nvml.env("busy", "gpu2.delay_ms.*=600000")) as screen:
        screen.until(lambda text: "545" in row(text, 7))
        screen.press(how) if isinstance(how, str) else screen.process.send_signal(how)
        assert screen.wait() == 0
        assert termios.tcgetattr(screen.slave) == screen.modes_before
        for mode in (b"\x1b[?1049", b"\x1b[?25"):  # the alternate screen is left, and the cursor is back
            assert screen.output.rpartition(mode)[2][:1] == (b"l" if b"1049" in mode else b"h")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_driver_that_hangs_at_start_is_said_and_does_not_stop_the_exit(fake_nvml, url, how):
    with JsonWatch("--url", url, env=fake_nvml.env(text="delay_ms.nvmlInit=600000")) as json:
        json.until(lambda frame: ("no_driver", None) in codes(frame) and frame["servers"][0]["status"] == "idle")
        json.process.send_signal(how)
        assert (json.process.wait(60), json.process.stderr.read()) == (0, "")


@pytest.mark.parametrize("call", ["nvmlEventSetWait", "nvmlSystemGetDriverVersion", "nvmlGpmSampleGet"])
def test_a_call_that_hangs_for_every_gpu_leaves_the_gauges_live(fake_nvml, url, call):
    hang = f"delay_ms.{call}=600000"
    with JsonWatch("--url", url, "--interval", 0.2, env=fake_nvml.env("busy", hang)) as json:
        json.until(lambda frame: column(frame, "gpu_util_pct") == [100] * 8)
        fake_nvml.write(f"{hang}\nutil=37")
        json.until(lambda frame: column(frame, "gpu_util_pct") == [37] * 8)


@pytest.mark.parametrize(
    ("case", "said"),
    [("mismatch", "version mismatch"), ("driver_not_loaded", "not loaded"), ("no_devices", "lists no GPUs")],
)
def test_a_driver_that_gives_no_gpus_is_named_and_the_server_is_still_shown(watch, case, said):
    with watch(case) as (json, screen):
        frame = json.until(lambda frame: said in str(frame["findings"]) and frame["servers"][0]["status"] == "idle")
        assert frame["gpus"] == []
        screen.until(lambda text: said in text and "IDLE" in text)


def test_under_mig_a_missing_reading_has_its_reason_and_is_never_0(watch):
    with watch("mig") as (json, screen):
        gpu = json.until(settled)["gpus"][0]
        assert (gpu["status"], gpu["gpu_util_pct"], gpu["memory_used_bytes"], gpu["processes"]) == ("ok", *[None] * 3)
        assert "MIG" in gpu["unavailable"]["gpu_util_pct"]
        screen.until(lambda text: "MIG" in row(text, 0))


def test_a_gpu_with_unified_memory_is_kept_without_a_memory_figure_or_a_pcie_alarm(watch):
    with watch("unified_memory") as (json, screen):
        frame = json.until(settled)
        (gpu,) = frame["gpus"]
        assert (gpu["memory_total_bytes"], gpu["pcie_width"], gpu["power_w"]) == (None, None, 11.2)
        assert gpu["processes"][0]["memory_bytes"] == 63931 * MIB
        assert ("pcie_narrow", 0) not in codes(frame)
        screen.until(lambda text: "GB10" in text and "no memory of its own" in row(text, 0))


def test_an_old_driver_is_read_through_the_older_calls(watch):
    with watch("old_driver") as (json, screen):
        gpu = json.until(settled)["gpus"][0]
        assert (gpu["memory_used_bytes"], gpu["temperature_c"], gpu["throttle"]) == (1480 * MIB, 32, [])
        assert (gpu["processes"][0]["memory_bytes"], gpu["dram_active_pct"]) == (1000 * MIB, None)
        screen.until(lambda text: "470.57.02" in text and "2619" in row(text, 0))


def test_a_process_that_cannot_be_seen_keeps_its_pid_and_memory(watch):
    with watch("process_gone") as (json, screen):
        frame = json.until(settled)
        assert frame["gpus"][0]["processes"] == [{"pid": 4194305, "name": None, "memory_bytes": 33116 * MIB}]
        screen.until(lambda text: "namespace" in text)
        screen.press("4")
        screen.until(lambda text: "4194305" in text)


def test_an_unknown_process_list_is_not_an_empty_one(watch):
    with watch("processes_unsupported") as (json, screen):
        assert column(json.until(settled), "processes") == [None] * 8
        screen.until(lambda text: "2619" in row(text, 0))
        screen.press("4")
        screen.until(lambda text: re.search("processes.*not supported", text))


def test_absurd_power_is_discarded(watch):
    with watch("absurd_power") as (json, screen):
        assert column(json.until(settled), "power_w") == [None, None, *[72] * 6]
        text = screen.until(lambda text: all("2619" in row(text, index) for index in range(3)))
        assert " 72 " in row(text, 2)
        assert not re.search("3,?868|4,?294", text)


def test_a_counter_that_falls_gives_no_rate_and_then_a_new_baseline(watch):
    with watch("counter_reset") as (json, screen):
        json.until(lambda frame: frame["gpus"][0]["energy_j"] < 1e6 and frame["gpus"][0]["nvlink_tx_bytes_per_s"] == 0)
        assert {frame["gpus"][0]["nvlink_tx_bytes_per_s"] for frame in json.frames} == {None, 0}
        assert {frame["gpus"][0]["power_w"] for frame in json.frames} <= {None, 545}
        screen.until(lambda text: "545" in row(text, 0))


def test_power_is_the_reading_and_is_never_mixed_with_the_energy_counter(watch):
    with watch("energy_disagrees") as (json, screen):
        first = json.until(settled)["gpus"][0]
        later = json.until(lambda frame: frame["gpus"][0]["energy_j"] > first["energy_j"])["gpus"][0]
        assert first["power_w"] == later["power_w"] == 65.4
        screen.until(lambda text: " 65 " in row(text, 0))


def test_the_drivers_reserve_is_not_shown_as_used(watch):
    with watch("reserved_memory") as (json, screen):
        gpu = json.until(settled)["gpus"][0]
        assert (gpu["memory_used_bytes"], gpu["memory_reserved_bytes"]) == (0, 513 * MIB)
        screen.until(lambda text: re.search(r" 0(\.0)?/", row(text, 0)))


def test_an_xid_is_an_event_with_its_age_on_a_gpu_that_stays_ok(watch):
    with watch("xid_recovered") as (json, screen):
        frame = json.until(lambda frame: frame["gpus"][4]["xid_age_s"])
        assert (column(frame, "xid"), frame["gpus"][4]["status"]) == ([None] * 4 + [31] + [None] * 3, "ok")
        assert any(event["gpu"] == 4 and "Xid 31" in event["message"] for f in json.frames for event in f["events"])
        screen.until(lambda text: re.search(r"Xid 31.*\d s ago", text))


def test_keys_work_while_calls_are_slow(watch):
    with watch("slow_calls") as (json, screen):
        assert column(json.until(settled), "memory_used_bytes") == [1000 * MIB] * 8
        screen.until(lambda text: "2619" in row(text, 7))
        screen.press("4")
        screen.until(lambda text: "00000000:18:00.0" in text)
