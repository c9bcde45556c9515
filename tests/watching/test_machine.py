"""The machine's counters: how they are read and kept, and when they explain a slow stretch."""

import os
import sys
import types

import numpy as np
import psutil
import pynvml
import pytest

import stepscope
from made_long_logs import BEGAN, MS, LongLog
from stepscope.launch.machine.readings import Reading, append, read_readings, readings_file
from stepscope.launch.machine.sampling import Gpus, Host
from watching.jobs import running, until

SECOND = 1000 * MS
CALM = {"cpu_use": 0.5, "cpu_throttled": 0, "swap_in": 0, "memory_pressure": 0}
CALM_GPU = {"gpu_mhz": 1980, "gpu_celsius": 60, "gpu_heat_limited": 0, "gpu_power_limited": 0, "gpu_processes": 1}


def job_with(folder, trouble, slow_ms=30, during=(10, 16), calm_gpu=CALM_GPU, segment_bytes=10**9):
    """Steps take 20 ms for 10 s, `slow_ms` for 6 s, and 20 ms for 10 s more. The trouble lasts as `during` says."""
    log = LongLog(folder, segment_bytes, launcher="host-9", gpu_uuid="ours")
    log.add([20 * MS] * 500 + [slow_ms * MS] * (6000 // slow_ms) + [20 * MS] * 500)
    log.end()
    (file := readings_file(folder, "host-9")).parent.mkdir()
    for second in range(26):
        now = trouble if during[0] <= second < during[1] else {}
        host, gpu = ({name: now.get(name, value) for name, value in each.items()} for each in (CALM, calm_gpu))
        gpus = {"ours": gpu, "anothers": CALM_GPU | {"gpu_heat_limited": int(10 <= second < 16), "gpu_mhz": 500}}
        append(file, Reading(BEGAN + second * SECOND, BEGAN + (second + 1) * SECOND, host, gpus))
    return stepscope.load(folder)


def findings(profile):
    return [each for each in profile.summary().findings if each["kind"] == "machine"]


@pytest.mark.parametrize(
    ("trouble", "words"),
    [
        ({"gpu_heat_limited": 1, "gpu_mhz": 1200, "gpu_celsius": 88}, "GPU clock: 1,200 MHz then, and 1,980 MHz"),
        ({"gpu_processes": 2, "gpu_power_limited": 1, "gpu_mhz": 1700}, "another process used the GPU"),
        ({"swap_in": 50e6, "memory_pressure": 0.4}, "the host was swapping"),
        ({"cpu_throttled": 0.8}, "CPU throttled: 80% then, and 0% otherwise"),
    ],
)
def test_a_slow_stretch_during_trouble_is_one_finding_with_what_it_cost(tmp_path, trouble, words):
    (found,) = findings(job_with(tmp_path, trouble))
    assert words in " ".join([found["title"], *found["evidence"]])
    assert (
        found["evidence"][0] == "200 steps between 500 and 699 took 30.0 ms on average, against 20.0 ms at other times."
    )
    assert found["saving_ns"] == pytest.approx(200 * 10 * MS / 1199, rel=0.01)


@pytest.mark.parametrize(
    ("trouble", "options"),
    [
        ({}, {}),
        ({"cpu_throttled": 0.8}, {"slow_ms": 20}),
        ({"swap_in": 50e6}, {"during": (1, 8)}),
        ({"swap_in": 50e6}, {"during": (0, 26)}),
        ({"gpu_power_limited": 1}, {}),
    ],
    ids=["another GPU's", "not slower", "at another time", "all the time", "at the same clock"],
)
def test_trouble_that_does_not_coincide_is_no_finding(tmp_path, trouble, options):
    assert findings(job_with(tmp_path, trouble, **options)) == []


def test_trouble_is_found_among_folded_steps(tmp_path):
    profile = job_with(tmp_path, {"swap_in": 50e6}, segment_bytes=20_000)
    assert profile.sql("SELECT count(*) AS kept FROM steps WHERE duration_ns = 30000000").rows[0]["kept"] < 150
    assert findings(profile)[0]["saving_ns"] == pytest.approx(200 * 10 * MS / 1199, rel=0.05)


def test_a_long_file_of_readings_is_coarsened_and_keeps_its_mean(tmp_path):
    values = np.random.default_rng(0).random(3000).round(3).tolist()
    for second, value in enumerate(values):
        append(tmp_path / "file", Reading(second * SECOND, (second + 1) * SECOND, {"cpu_use": value}), 20_000)
    kept = read_readings(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size <= 20_000 and (kept[0].start_ns, kept[-1].end_ns) == (0, 3000 * SECOND)
    mean = np.average([each.host["cpu_use"] for each in kept], weights=[each.end_ns - each.start_ns for each in kept])
    assert mean == pytest.approx(np.mean(values), abs=1e-3)


@pytest.mark.parametrize(
    ("groups", "folder"), [("0::/pod/job\n", "pod"), ("3:cpu,cpuacct:/docker/unseen\n0::/\n", "cpu,cpuacct")]
)
def test_throttling_and_pressure_are_read_from_either_kind_of_control_group(tmp_path, groups, folder):
    def write(periods, throttled, stalled_us):
        files = {
            "proc/self/cgroup": groups,
            f"sys/fs/cgroup/{folder}/cpu.stat": f"nr_periods {periods}\nnr_throttled {throttled}\n",
            "sys/fs/cgroup/pod/job/cpu.stat": "usage_usec 5\n",
            "proc/pressure/memory": f"some avg10=0.00 total={stalled_us}\nfull avg10=0.00 total=1\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    write(100, 10, 1_000_000)
    host = Host(tmp_path)
    write(120, 15, 1_200_000)
    values = host.read(2)
    assert (values["cpu_throttled"], values["memory_pressure"]) == (0.25, 0.1)


def test_nvml_is_read_by_its_own_names_and_what_a_gpu_lacks_is_absent(monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 1,
        "nvmlDeviceGetHandleByIndex": int,
        "nvmlDeviceGetUUID": lambda _: "GPU-1234",
        "nvmlDeviceGetUtilizationRates": lambda _: pynvml.c_nvmlUtilization_t(gpu=87),
        "nvmlDeviceGetPowerUsage": unsupported,
        "nvmlDeviceGetClockInfo": lambda _, clock: {pynvml.NVML_CLOCK_SM: 1400, pynvml.NVML_CLOCK_MEM: 2600}[clock],
        "nvmlDeviceGetTemperature": lambda *_: 85,
        "nvmlDeviceGetCurrentClocksThrottleReasons": lambda _: (
            pynvml.nvmlClocksThrottleReasonHwSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown
        ),
        "nvmlDeviceGetComputeRunningProcesses": lambda _: [
            types.SimpleNamespace(pid=each) for each in (os.getpid(), 1)
        ],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    limited = {"gpu_power_limited": 0, "gpu_heat_limited": 1, "gpu_hardware_limited": 0}
    expected = {"gpu_use": 0.87, "gpu_mhz": 1400, "gpu_memory_mhz": 2600, "gpu_celsius": 85, "gpu_processes": 1}
    assert Gpus(launcher=os.getppid()).read() == {"1234": expected | limited}
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Gpus(launcher=1).read() == {}


def test_a_real_job_has_readings_whose_process_ends_with_a_killed_launcher(tmp_path):
    with running(tmp_path, "train(lambda step: step == 9 and print('on', flush=True))", hang_after=60) as job:
        job.hears("on\n")
        (file,) = until(lambda: list(job.folder.glob("machines/*.jsonl")))
        until(lambda: len(read_readings(file)) >= 2)
        (reader,) = [each for each in psutil.Process(job.process.pid).children() if str(file) in each.cmdline()]
    until(lambda: not reader.is_running() or reader.status() == psutil.STATUS_ZOMBIE)
    (row,) = job.profile.sql(
        "SELECT max(cpu_use) AS cpu, min(duration_ns) AS ns, count(gpu_use) AS gpus FROM machine"
    ).rows
    assert 0 < row["cpu"] <= 1 and row["ns"] >= SECOND and row["gpus"] == 0
