"""A small run folder, made without torch, that has every file and every list of docs/reference/run-folder.md."""

import gzip
import json

from memory import made_snapshots
from reading import made_traces as made
from reading.made_traces import PID, US
from stepscope.contract import layout
from stepscope.contract.layout import Call, RingKind

MS = 1_000_000
BEGAN = 1_700_000_000 * 10**9
STEPS, STALLED, TRIGGER = 24, 18, 1
PROCESS = f"host-{PID}"

_MEMORY_WINDOW, _WINDOW, _TRIGGERED = range(2, 3), range(4, 7), range(10, 12)
_MODULES = [["Net", "", "Net"], ["Net", "head", "Linear"]]
_SITES = [["train.py", 10, "step"], ["data.py", 5, "__getitem__"], ["model.py", 20, "forward"]]
_PHASES = [(Call.FETCH, 10, 110), (Call.FORWARD, 140, 360), (Call.BACKWARD, 400, 800), (Call.OPTIMIZER, 820, 970)]


def at(step, microseconds=0):
    """Steps take a millisecond, and the stalled one waits 300 more before its batch."""
    return BEGAN + (100 + step + 300 * (step >= STALLED)) * MS + microseconds * US


def _lines(rank):
    facts = {"pid": PID, "start_ns": BEGAN, "python_version": "3.12.3", "executable": "/env/bin/python"}
    yield {"facts": [facts], "resident": [[BEGAN + MS, 1 << 24]]}
    hardware = {"cpu_name": "Made-up CPU", "cores": 4, "threads": 4, "device_name": "NVIDIA A100-SXM4-40GB"}
    hardware |= {"own_memory": [at(0), 1 << 20]}
    place = {} if rank is None else {"rank": rank, "world_size": 2}
    yield {
        "facts": [{"torch_version": "2.13.0", "torch_ready_ns": at(0), "flight_recorder": True}, hardware | place],
        "sites": [*([*site, True] for site in _SITES), ["site-packages/torch/_tensor.py", 7, "backward", False]],
        "stacks": [[-1, 0], [0, 1], [0, 2], [0, 3]],
        "callees": [[1, "decode"], [2, None]],
        "settings": [["anomaly_detection", *_SITES[0]]],
        "compilations": [[at(0, 150), 100 * US, 1, *_SITES[2], "size mismatch"]],
        "graph_breaks": [[*_SITES[2], "print"]],
        "notices": [["lines_not_traced", "A debugger is tracing."]],
        "pauses": [[BEGAN + 2 * MS], [BEGAN + 3 * MS]],
    }
    for first in range(0, STEPS, 6):
        steps = range(first, first + 6)
        yield {
            "calls": [[call, call, at(step, a), at(step, b), 3, 8] for step in steps for call, a, b in _PHASES],
            "samples": [[at(step), at(step + 1), step % 4] for step in steps],
            "collections": [[at(first, 20), at(first, 30), 2]],
            "resident": [[at(first), (100 + first) << 20]],
            "resident_peak": [[at(first), (110 + first) << 20]],
            "page_faults": [[at(step, 970), 100 * step] for step in steps],
            "cpu_time": [[at(first), first * MS]],
            "device_memory": [[at(first), 1 << 20, 2 << 20]],
            "device_clock": [[at(step), at(step) - at(0)] for step in steps],
            "step_memory": [[at(step, 990), step << 22, step << 23, step << 20, 0] for step in steps],
            "annotations": [[0, "load", None, PID, at(first, 5), at(first, 120), [[[8, 4]], ["float"], [""]]]],
            "counters": [[at(first), "loss", "metrics", 0.5]],
        }
    for number, (steps, more) in enumerate(
        [(_MEMORY_WINDOW, {"only_memory": True, "has_memory": True}), (_WINDOW, {}), (_TRIGGERED, {"trigger": TRIGGER})]
    ):
        opened = {"start_ns": at(steps.start), "shift_ns": 0, "collectors": ["Operators"], **more}
        closed = {"end_ns": at(steps.stop), "ended_by": "steps", "saved": True, "has_trace": True, "has_lines": True}
        for name, step in (("preparing", steps.start - 1), ("opening", steps.start), ("closing", steps.stop)):
            closed[f"sizes_{name}"] = [[size << 20, 140 << 20, 1 << 20, at(step, size - 100)] for size in (100, 104)]
        closed["trimmed"] = not number
        yield {"windows": [{"window": number, **news} for news in (opened, closed)]}
    stall = {"start_ns": at(STALLED - 1, 970), "end_ns": at(STALLED, 970), "usual_ns": MS, "begun": 3}
    yield {"rings": [{"ring": 0, "is_ongoing": False, **stall}], "late_samples": [[at(STALLED - 1, 9000), 1]]}
    after = at(STEPS)
    yield {
        "calls": [[Call.FORWARD, 2, after + MS * token, after + MS * token + 900 * US, 0, 1] for token in range(3)],
        "tokens": [[after + MS * token, after + MS * (token + 1), int(not token), 1] for token in range(3)],
        "input_lengths": [[after, 16]],
        "graphs": [[after, after + 900 * US]],
    }
    failure = {"time_ns": after + 4 * MS, "count": 1, "is_fatal": True, "resident_bytes": 1 << 28, "device": 0}
    yield {"out_of_memory": [failure | {"message": "CUDA out of memory. Tried to allocate 2 GiB", "site": _SITES[2]}]}
    yield {"facts": [{"crash": ["OutOfMemoryError", *_SITES[2]]}, {"end_ns": after + 5 * MS}]}


def allocation(ts, size, address, name="[memory]"):
    args = {"Bytes": size, "Addr": address, "Device Type": 1, "Device Id": 0, "Total Allocated": max(size, 0)}
    return {"ph": "i", "name": name, "pid": PID, "tid": PID, "ts": ts, "args": args | {"Total Reserved": 1 << 21}}


def _trace(steps, metadata):
    events = [event for step in steps for event in made.training_step(step) if event["cat"] != "python_function"]
    events += [allocation(1000 * steps.start + ts, size, 4096) for ts, size in ((170, 512), (700, -512))]
    return {"baseTimeNanoseconds": at(0), **metadata, "traceEvents": events}


def _python(steps):
    return {
        "pid": PID,
        "tid": PID,
        "sites": _SITES,
        "lines": [value for step in steps for value in (at(step, 145), at(step, 355), 2)],
        "modules": _MODULES,
        "module_calls": [value for step in steps for value in (at(step, 140), at(step, 360), 1)],
        "needless_nodes": [steps.start],
        "partly_needless_nodes": [],
        "tensor_lists": [[at(steps.start, 825), at(steps.start, 900), 2, 10, "float"]],
    }


def _census(moment):
    storages = [
        [moment, -1, 0, 8192, 1024, 0, 1, 0, "weight"],
        [moment, moment + 700 * US, 0, 4096, 512, 3, -1, 2, None],
    ]
    keeper = {"site": _SITES[0], "holder": "losses", "bytes": 512, "on_gpu": True, "has_graph": True}
    census = {"storages": storages, "modules": _MODULES, "sites": _SITES, "is_whole": True, "keepers": [keeper]}
    return census | {"last_step_ns": moment, "module": _MODULES[1], "devices": [[0, 1536, 1 << 21]]}


def ring():
    """Its ticks are nanoseconds since the run began."""
    names = ["", "aten::mm", "autograd::engine::evaluate_function: MmBackward0", "Optimizer.step#SGD.step"]
    ranges = [(1, 150, 350, RingKind.OPERATOR), (2, 400, 800, RingKind.OPERATOR), (3, 820, 970, RingKind.LABEL)]
    entries = [
        layout.RING_ENTRY.pack(at(step, time) - BEGAN, 3 * step + name, step + 1, PID, name, name == 2, kind)
        for step in range(STALLED - 4, STALLED + 1)
        for name, start, end, begins in ranges
        for time, kind in ((start, begins), (end, RingKind.END))
    ]
    header = {"format": layout.RING_FORMAT, "pid": PID, "thread": PID, "clock": [[0, BEGAN], [10**9, BEGAN + 10**9]]}
    header |= {"since_ns": at(STALLED - 4), "until_ns": at(STALLED + 1), "entries": len(entries), "names": names}
    return json.dumps(header | {"begun": 100, "unrecorded": 0}).encode() + b"\n" + b"".join(entries)


def _write(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(value) + "\n" for value in values).encode()
    path.write_bytes(gzip.compress(text, mtime=0) if path.suffix == ".gz" else text)


def _write_process(folder, rank, metadata):
    _write(folder / layout.LOG, *_lines(rank))
    for number, steps in enumerate((_MEMORY_WINDOW, _WINDOW, _TRIGGERED)):
        _write(folder / f"{layout.window_trace(number)}.gz", _trace(steps, metadata))
        _write(folder / layout.window_python(number), _python(steps))
    _write(folder / layout.window_costs(1), [["aten::add_", [[], [], [], []], 16, 64, "float", False]])
    _write(folder / layout.window_memory(0), _census(at(_MEMORY_WINDOW.start)))
    _write(folder / layout.LAST_STATE, _census(at(STEPS)))
    snapshot = made_snapshots.snapshot([made_snapshots.segment(0, (1, made_snapshots.FORWARD), (1, None))]) | metadata
    for name in (layout.window_snapshot(0), layout.LAST_SNAPSHOT):
        made_snapshots.write(folder / name, snapshot)
    (folder / layout.ring_file(0)).write_bytes(ring())
    stacks = {"sites": [[*_SITES[1], True]], "stacks": [[-1, 0]], "samples": [[at(8), at(9), 0]]}
    _write(folder / layout.WORKERS / "77.jsonl", {"facts": [{"pid": 77}]}, stacks)
    answer = {"state": layout.TRIGGER_SAVED, "start": _TRIGGERED.start, "steps": len(_TRIGGERED)}
    _write(folder.parents[1] / layout.TRIGGERS / str(TRIGGER) / layout.trigger_answer(folder.name), answer)


def write(run, ranks=(None,), **metadata):
    """`metadata` goes into the files that torch writes."""
    manifest = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION, "stepscope": "0.1.0"}
    manifest |= {"command": ["python", "train.py"], "git_commit": "0" * 40, "launcher_pid": PID - 1}
    manifest |= {"stall": {"factor": 3, "ms": 50}, "flight_recorder": {"megabytes": 24, "saves": 8}}
    _write(run / layout.MANIFEST, manifest)
    _write(run / layout.ENDING, {"status": 1, "description": "exit status 1"})
    cpu = {"kind": "cpu", "name": "Made-up CPU", "threads": 4, "memory_bytes": None, "multiprocessors": None}
    peak = {"torch_version": "2.13.0", "flops": {"fp32": 1e11}, "bandwidth": 1e10, "disturbed": False}
    _write(run / layout.PEAKS, [cpu | peak])
    for rank in ranks:
        _write_process(run / layout.PROCESSES / (PROCESS + "1" * bool(rank)), rank, metadata)
    return run
