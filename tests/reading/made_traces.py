"""Small hand-made traces. Times are in microseconds, as in the file."""

import json

import stepscope
from stepscope.ingest.formats.kineto.trace import read_traces

US = 1000
PID = 4100


def host(category, name, ts, dur, tid=PID, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": PID, "tid": tid, "ts": ts, "dur": dur, "args": args}


def op(name, ts, dur, tid=PID, **args):
    return host("cpu_op", name, ts, dur, tid, **args)


def annotation(name, ts, dur):
    return host("user_annotation", name, ts, dur)


def frame(name, ts, dur):
    return host("python_function", name, ts, dur)


def call(ts, dur, correlation, name="cudaLaunchKernel", tid=PID):
    return host("cuda_runtime", name, ts, dur, tid, correlation=correlation)


def kernel(ts, dur, correlation=None, name="gemm", stream=7, device=0, category="kernel"):
    args = {"device": device, "stream": stream} | ({} if correlation is None else {"correlation": correlation})
    return {"ph": "X", "cat": category, "name": name, "pid": device, "tid": stream, "ts": ts, "dur": dur, "args": args}


def copy(ts, dur, correlation=None, stream=7):
    return kernel(ts, dur, correlation, "Memcpy DtoH (Device -> Pageable)", stream, category="gpu_memcpy")


def sync_record(ts, dur, correlation, stream=-1, device=0, event=None):
    """`event` is the stream on which it was recorded, and the correlation of the call that did so."""
    record = kernel(ts, dur, correlation, "Event Sync" if event else "Stream Sync", stream, device, "cuda_sync")
    record["args"] |= dict(zip(("wait_on_stream", "wait_on_cuda_event_record_corr_id"), event or (), strict=False))
    return record


def training_step(number, at=None):
    """1000 us: 100 of input, 200 of forward, 400 of backward, 150 of optimizer; 30 + 80 + 20 on the device."""
    at, link = 1000 * number if at is None else at, 10 * number
    node = {"Sequence number": number, "Fwd thread id": 1}
    return [
        annotation(f"ProfilerStep#{number}", at, 1000),
        frame("train.py(10): step", at, 1000),
        annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", at + 10, 100),
        frame("data.py(5): __getitem__", at + 10, 100),
        frame("nn.Module: Net_0", at + 140, 220),
        frame("nn.Module: Linear_0", at + 150, 200),
        frame("model.py(20): forward", at + 150, 200),
        op("aten::mm", at + 150, 200, **{"Sequence number": number, "Input Dims": [[8, 4], [4, 2]]}),
        call(at + 160, 10, link + 1),
        kernel(at + 180, 30, link + 1),
        op("autograd::engine::evaluate_function: MmBackward0", at + 400, 400, PID + 1, **node),
        op("aten::mm", at + 410, 300, PID + 1, **{"Input Dims": [[4, 8], [8, 2]]}),
        call(at + 420, 10, link + 2, tid=PID + 1),
        kernel(at + 440, 80, link + 2),
        annotation("Optimizer.step#SGD.step", at + 820, 150),
        op("aten::add_", at + 830, 50),
        call(at + 840, 10, link + 3),
        kernel(at + 860, 20, link + 3, "add"),
    ]


def training(steps=3):
    return [event for number in range(steps) for event in training_step(number)]


def write(path, events, **metadata):
    path.write_text(json.dumps({"schemaVersion": 1, **metadata, "traceEvents": events}))
    return path


def load(folder, events, **metadata):
    return stepscope.load(write(folder / "trace.json", events, **metadata))


def read_trace(path):
    (read,) = read_traces(path)
    if isinstance(read, stepscope.StepscopeError):
        raise read
    return read


def ops_by_name(profile):
    return {row["name"]: row for row in profile.ops().rows}


def select(profile, query):
    return [tuple(row.values()) for row in profile.sql(query).rows]
