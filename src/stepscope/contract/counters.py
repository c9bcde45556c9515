"""The counters of the machine that the launcher reads beside a job. Each is a mean over its reading."""

from typing import Literal, NamedTuple

from stepscope.contract.units import percent, size


class Counter(NamedTuple):
    name: str
    label: str
    unit: Literal["share", "bytes/s", "W", "MHz", "°C", "count"]
    meaning: str
    is_trouble: bool = False  # It is shown only where it is not zero.


OF_A_GPU = (
    Counter("gpu_use", "GPU use", "share", "The share of the time in which a kernel ran"),
    Counter("gpu_watts", "GPU power", "W", "The GPU's power"),
    Counter("gpu_mhz", "GPU clock", "MHz", "The clock of its multiprocessors"),
    Counter("gpu_memory_mhz", "GPU memory clock", "MHz", "The clock of its memory"),
    Counter("gpu_celsius", "GPU temperature", "°C", "Its temperature"),
    Counter("gpu_power_limited", "Throttled for power", "share", "Whether its power cap lowered the clock", True),
    Counter("gpu_heat_limited", "Throttled for heat", "share", "Whether its temperature lowered the clock", True),
    Counter("gpu_hardware_limited", "Throttled by hardware", "share", "Whether a slowdown or power brake did", True),
    Counter("gpu_processes", "Other GPU processes", "count", "Processes on it that are not known as the job's", True),
)
OF_THE_HOST = (
    Counter("cpu_use", "CPU use", "share", "The busy share of the cores that the job may use"),
    Counter("cpu_throttled", "CPU throttled", "share", "The share of periods in which the CPU quota ran out", True),
    Counter("memory_pressure", "Memory pressure", "share", "The share of the time that a task waited for memory", True),
    Counter("swap_in", "Swapped in", "bytes/s", "Bytes a second that the host read back from swap", True),
    Counter("disk_read", "Disk read", "bytes/s", "Bytes a second from the host's disks"),
    Counter("disk_written", "Disk written", "bytes/s", "Bytes a second to them"),
    Counter("network_received", "Network in", "bytes/s", "Bytes a second from the network, without loopback or RDMA"),
    Counter("network_sent", "Network out", "bytes/s", "Bytes a second to it"),
)
COUNTERS = (*OF_A_GPU, *OF_THE_HOST)


def reading(counter: Counter, value: float) -> str:
    if counter.unit == "share":
        return percent(value)
    if counter.unit == "bytes/s":
        return f"{size(round(value))}/s" if round(value) else "0"
    return f"{round(value, 1):g}" if counter.unit == "count" else f"{value:,.0f} {counter.unit}"
