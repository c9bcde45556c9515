"""Reads the machine's counters once a second, until its input closes.

It is a process of its own because a driver's library can hang or crash, and the job would die with the launcher.
"""

import contextlib
import os
import re
import select
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from stepscope.launch.machine.readings import Reading, Values, append

_PERIOD_SECONDS = 1
_POWER_CAP, _HARDWARE_SLOWDOWN, _POWER_BRAKE, _HEAT = 0x4, 0x8, 0x80, 0x20 | 0x40  # NVML's reasons for a lower clock
_LAYERED_DISKS = ("loop", "ram", "zram", "dm-", "md")  # What they move is counted again on the disks below, or is none.
# Each of these counters is the rise of one total over that of another.
_RATIOS = {"cpu_use": "cpu_time", "cpu_throttled": "cpu_periods"}


def main(file: str, launcher: str) -> None:
    warnings.simplefilter("ignore")
    host, gpus, epoch_ns = Host(), Gpus(int(launcher)), time.time_ns() - time.monotonic_ns()
    Path(file).parent.mkdir(exist_ok=True)
    start = time.monotonic_ns()
    while not select.select([sys.stdin], [], [], _PERIOD_SECONDS)[0]:
        end = time.monotonic_ns()
        reading = Reading(epoch_ns + start, epoch_ns + end, host.read((end - start) / 1e9), gpus.read())
        with contextlib.suppress(OSError):
            append(Path(file), reading)
        start = end


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._before = self._totals()

    def read(self, seconds: float) -> Values:
        before, now = self._before, self._totals()
        self._before = now
        rise = {name: max(now[name] - before[name], 0) for name in now.keys() & before.keys()}
        return {
            name: round(amount / ((rise[_RATIOS[name]] or 1) if name in _RATIOS else seconds), 3)
            for name, amount in sorted(rise.items())
            if name not in _RATIOS.values()
        }

    def _totals(self) -> dict[str, float]:
        totals: dict[str, float] = {}
        for read in (_cpu, _swap, _disks, _network, self._throttling, self._pressure):
            with contextlib.suppress(OSError, ValueError, LookupError, NotImplementedError):
                totals |= read()
        return totals

    def _throttling(self) -> dict[str, float]:
        """A quota can be set on any group above the job's own, so the one that throttles most counts."""
        found = (dict(line.split() for line in text.splitlines()) for text in self._of_groups("cpu", "cpu.stat"))
        throttled, periods = max((int(each.get("nr_throttled", 0)), int(each.get("nr_periods", 0))) for each in found)
        return {"cpu_throttled": throttled, "cpu_periods": periods}

    def _pressure(self) -> dict[str, float]:
        texts = self._of_groups("memory", "memory.pressure") or [(self._root / "proc/pressure/memory").read_text()]
        return {"memory_pressure": int(re.findall(r"some .*total=(\d+)", texts[0])[0]) / 1e6}

    def _of_groups(self, controller: str, name: str) -> list[str]:
        """Read a file of the job's control group and of those above it, innermost first."""
        texts = []
        for line in (self._root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for group in (own := Path(path.lstrip("/")), *own.parents):
                    with contextlib.suppress(OSError):
                        texts.append((self._root / "sys/fs/cgroup" / controllers / group / name).read_text())
        return texts


def _cpu() -> dict[str, float]:
    every = psutil.cpu_times(percpu=True)
    cores = [every[core] for core in os.sched_getaffinity(0) if core < len(every)] or every
    whole = sum(sum(each) - each.guest - each.guest_nice for each in cores)
    return {"cpu_use": whole - sum(each.idle + each.iowait for each in cores), "cpu_time": whole}


def _swap() -> dict[str, float]:
    return {"swap_in": psutil.swap_memory().sin}


def _disks() -> dict[str, float]:
    every = psutil.disk_io_counters(perdisk=True)
    disks = [every[name] for name in os.listdir("/sys/block") if name in every and not name.startswith(_LAYERED_DISKS)]
    read, written = sum(each.read_bytes for each in disks), sum(each.write_bytes for each in disks)
    return {"disk_read": read, "disk_written": written} if disks else {}


def _network() -> dict[str, float]:
    every = {name: each for name, each in psutil.net_io_counters(pernic=True).items() if name != "lo"}
    # Bridges and bonds repeat the traffic of the cards below them. A container has only virtual interfaces.
    cards = [each for name, each in every.items() if os.path.exists(f"/sys/class/net/{name}/device")] or every.values()
    received, sent = sum(each.bytes_recv for each in cards), sum(each.bytes_sent for each in cards)
    return {"network_received": received, "network_sent": sent}


class Gpus:
    """NVML makes no context, and so takes nothing from the job. Without it there are no GPUs."""

    def __init__(self, launcher: int) -> None:
        self._launcher = launcher
        self._handles: dict[str, Any] = {}
        with contextlib.suppress(Exception):
            import pynvml

            self._nvml = pynvml
            pynvml.nvmlInit()
            for index in range(pynvml.nvmlDeviceGetCount()):
                with contextlib.suppress(pynvml.NVMLError):  # as for one that the job may not use
                    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                    self._handles[pynvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-")] = handle

    def read(self) -> dict[str, Values]:
        return {uuid: self._read(handle) for uuid, handle in self._handles.items()}

    def _read(self, gpu: Any) -> Values:
        nvml, values = self._nvml, {}
        readers: tuple[Callable[[], Values], ...] = (
            lambda: {"gpu_use": nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100},
            lambda: {"gpu_watts": nvml.nvmlDeviceGetPowerUsage(gpu) / 1000},
            lambda: {"gpu_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM)},
            lambda: {"gpu_memory_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM)},
            lambda: {"gpu_celsius": nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)},
            # Drivers before 535 know only this name, and later ones keep it.
            lambda: _throttling(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)),
            lambda: {"gpu_processes": sum(map(self._is_foreign, nvml.nvmlDeviceGetComputeRunningProcesses(gpu)))},
        )
        for read in readers:
            with contextlib.suppress(nvml.NVMLError, AttributeError):  # not every GPU has every counter
                values.update(read())
        return values

    def _is_foreign(self, process: Any) -> bool:
        """In a container NVML gives the host's ids, so the job's own processes count too."""
        try:
            return all(each.pid != self._launcher for each in psutil.Process(process.pid).parents())
        except psutil.Error:
            return True


def _throttling(reasons: int) -> Values:
    by_hardware = reasons & _POWER_BRAKE or (reasons & _HARDWARE_SLOWDOWN and not reasons & _HEAT)
    flags = {"power": reasons & _POWER_CAP, "heat": reasons & _HEAT, "hardware": by_hardware}
    return {f"gpu_{cause}_limited": int(bool(flag)) for cause, flag in flags.items()}
