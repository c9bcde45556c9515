"""A trace of many small steps, with every kind of event."""

import json

STEPS = 300


def step_events(step):
    def event(category, name, offset, length, tid=1, **args):
        times = {"ts": step * 100 + offset + 0.125, "dur": length}
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid, **times, "args": args}

    links = {"External id": step + 1, "correlation": step}
    return [
        event("user_annotation", f"ProfilerStep#{step}", 0, 100),
        event("python_function", f"train.py({step % 7}): main", 1, 90),
        event("python_function", f"nn.Module: Linear_{step % 5}", 2, 80),
        event("cpu_op", f"aten::op{step % 11}", 10, 30, **links, **{"Input Dims": [[step % 13, 4]]}),
        event("cuda_runtime", "cudaLaunchKernel", 15, 5, **links),
        {"ph": "s", "cat": "ac2g", "name": "ac2g", "id": step, "pid": 1, "tid": 1, "ts": step * 100 + 15},
        event("kernel", f"kernel{step % 3}", 25, 40, tid=7, device=0, stream=7, grid=[step % 9, 1, 1], **links),
    ]


def trace_text(steps=STEPS):
    events = ",\n".join(json.dumps(event) for step in range(steps) for event in step_events(step))
    return f'{{"traceEvents": [\n{events}\n], "baseTimeNanoseconds": 1700000000000000000}}'.encode()
