"""Figures worked out the slow, obvious way, with none of stepscope's code."""

import gzip
import json
from collections import defaultdict
from decimal import Decimal

_KINDS = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
    "mtia_ccp_events": "kernel",
}
_COMMUNICATES = ("nccl", "rccl", "hccl", "cross_device_reduce", "multimem_all_", "_shot_all_reduce", "deep_ep::")
_COPIES = ("MEMORY_COPY_", "__amd_rocclr_copyBuffer")


def read(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data, parse_float=Decimal)


def nanoseconds(microseconds):
    return round(Decimal(microseconds) * 1000)


def union(intervals):
    """The time that (start, end) pairs cover, counting overlaps once."""
    total, reached = 0, None
    for start, end in sorted(intervals):
        if reached is None or start > reached:
            reached = start
        if end > reached:
            total, reached = total + end - reached, end
    return total


def timeline(work):
    """Of (start, end, role) triples, by TraceLens's definitions."""

    def covered_by(*roles):
        return union((start, end) for start, end, role in work if role in roles)

    span = max(end for _, end, _ in work) - min(start for start, _, _ in work)
    compute, not_copy = covered_by("compute"), covered_by("compute", "communication")
    busy = covered_by("compute", "communication", "copy")
    return {
        "span_ns": span,
        "busy_ns": busy,
        "compute_ns": compute,
        "exposed_comm_ns": not_copy - compute,
        "exposed_copy_ns": busy - not_copy,
        "idle_ns": span - busy,
    }


def _kind(event):
    category, name = event.get("cat", "").lower(), event.get("name", "")
    if event["ph"] != "X" or (category == "mtia_ccp_events" and name.startswith(("event_", "sync", "wait"))):
        return None
    return "copy" if category == "mtia_ccp_events" and name.startswith("dma") else _KINDS.get(category)


def _role(kind, name):
    if kind == "copy" or name.startswith(_COPIES):
        return "copy"
    return "communication" if any(word in name.lower() for word in _COMMUNICATES) else "compute"


def device_figures(trace):
    """What `device` should say of each device in a parsed trace."""
    work, kernels = defaultdict(list), defaultdict(int)
    for event in trace["traceEvents"]:
        if kind := _kind(event):
            device = int(event.get("args", {}).get("device", event["pid"]))
            start = nanoseconds(event["ts"])
            work[device].append((start, start + nanoseconds(event["dur"]), _role(kind, event["name"])))
            kernels[device] += kind == "kernel"
    return {device: {"kernels": kernels[device], **timeline(work[device])} for device in work}


def forward_flows(trace):
    """torch's own arrows from forward to backward operators, as pairs of starts."""
    base, ends = trace.get("baseTimeNanoseconds", 0), defaultdict(dict)
    for event in trace["traceEvents"]:
        if event.get("cat") == "fwdbwd":
            ends[event["id"]][event["ph"]] = base + nanoseconds(event["ts"])
    return [(flow["s"], flow["f"]) for flow in ends.values() if len(flow) == 2]


def parents(spans):
    """For (thread, start, end) sorted outermost first: the last earlier span that holds each, or -1."""
    found = []
    for position, (thread, start, end) in enumerate(spans):
        holders = [
            earlier
            for earlier, (its_thread, _, its_end) in enumerate(spans[:position])
            if its_thread == thread and its_end >= end and its_end > start
        ]
        found.append(holders[-1] if holders else -1)
    return found
