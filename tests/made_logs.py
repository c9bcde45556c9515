"""Made-up runs on a CPU that have only a log: training steps whose parts and CPU time are given."""

import json
from typing import NamedTuple

import stepscope
from stepscope.contract import layout
from stepscope.contract.layout import Call

MS = 1_000_000
_BEGAN = 1_700_000_000 * 10**9
_LOOP = ["train.py", 10, "<module>", True]
# Where a sample can fall: the innermost frame, and what it calls if it is the user's.
_PLACES = {
    "linear": (["site-packages/torch/nn/modules/linear.py", 1, "Linear.forward", False], None),
    "backward": (["site-packages/torch/autograd/graph.py", 1, "_engine_run_backward", False], None),
    "compiled": (["/cache/torchinductor_me/ab/kernels.py", 1, "Runner.call", False], None),
    "python": (["train.py", 20, "encode", True], None),
    "sleep": (["train.py", 30, "pause", True], "time.sleep"),
    "write": (["train.py", 40, "log", True], "os.fsync"),
    "request": (["train.py", 50, "ask", True], "client.query"),
    "library": (["site-packages/store/client.py", 1, "retry", False], None),
    "queue": (["/usr/lib/python3.11/queue.py", 1, "Queue.get", False], None),
}


class Part(NamedTuple):
    call: Call | None
    place: str
    ms: int
    on_cpu: float  # the share of its time
    mode: int = 3  # with gradients, in training


def step(ms=20, on_cpu=1.0, *more):
    """Forward and backward share `ms` equally, and come after any other parts."""
    return [*more, Part(Call.FORWARD, "linear", ms // 2, on_cpu), Part(Call.BACKWARD, "backward", ms // 2, on_cpu)]


def run_of(folder, steps, **facts):
    now, cpu = _BEGAN, 0
    log = {"calls": [], "samples": [], "cpu_time": [[now, 0]]}
    for part in (part for parts in steps for part in parts):
        if part.call is not None:
            log["calls"].append([part.call, 1, now, now + part.ms * MS, part.mode, 8])
        for _ in range(part.ms // 5):
            log["samples"].append([now - MS, now + 4 * MS, 1 + list(_PLACES).index(part.place)])
            now, cpu = now + 5 * MS, cpu + round(5 * MS * part.on_cpu)
            log["cpu_time"].append([now, cpu])
    usual = {"pid": 1, "start_ns": _BEGAN, "torch_version": "2.13.0", "device_name": "CPU", "cores": 4, "threads": 1}
    log |= {
        "facts": [usual | {"end_ns": now} | facts],
        "sites": [_LOOP, *(site for site, _ in _PLACES.values())],
        "stacks": [[-1, 0], *([0, 1 + at] for at in range(len(_PLACES)))],
        "callees": [[1 + at, callee] for at, (site, callee) in enumerate(_PLACES.values()) if site[-1]],
    }
    process = folder / layout.PROCESSES / "host-1"
    process.mkdir(parents=True)
    (process / layout.LOG).write_text(json.dumps(log) + "\n")
    manifest = {"format": layout.FORMAT, "format_version": layout.FORMAT_VERSION, "command": ["python", "train.py"]}
    (folder / layout.MANIFEST).write_text(json.dumps(manifest))
    (folder / layout.ENDING).write_text(json.dumps({"status": 0, "description": "exit status 0"}))
    return stepscope.load(folder)
