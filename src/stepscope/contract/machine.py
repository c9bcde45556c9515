"""This machine's cores and memory, and its processor's name, by which a reader knows whether it can measure it."""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterable
from itertools import takewhile


@functools.cache
def cpu_name() -> str | None:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        return name_in(lines)
    return None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def granted_cores() -> int:
    """The usable cores within a container's quota, which can be lower although the process may run on all of them."""
    cores = usable_cores()
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max", "rb") as file:
        quota, period = map(int, file.read().split())
        return min(cores, math.ceil(quota / period))
    return cores


def free_memory() -> float:
    """The free bytes within a container's limit. The cache of files counts as free."""
    free = math.inf
    with contextlib.suppress(OSError, ValueError):
        free = 1024 * _figure("/proc/meminfo", "MemAvailable:")
        free = min(free, _figure("/sys/fs/cgroup/memory.max", "") - _figure("/sys/fs/cgroup/memory.stat", "anon "))
    return free


def _figure(file: str, label: str) -> int:
    with open(file, encoding="ascii") as lines:
        return int(next((line.removeprefix(label).split()[0] for line in lines if line.startswith(label)), ""))


def name_in(cpuinfo: Iterable[str]) -> str | None:
    first_core = (line.partition(":") for line in takewhile(str.strip, cpuinfo))
    facts = {key.strip(): " ".join(value.split()) for key, _, value in first_core}
    name = facts.get("model name") or facts.get("cpu") or ""
    # Virtual machines give many generations one name, and Arm gives none.
    keys = () if re.search(r"\d{3}|\d[A-Z]\d\d", name) else ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.removeprefix('cpu ')} {facts[key]}" for key in keys if key in facts)
    return f"{name} ({numbers})" if name and numbers else name or numbers or None
