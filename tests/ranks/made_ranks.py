"""Hand-made traces of GPU ranks. Times are in microseconds, as in the file."""

from reading.made_traces import annotation, call, frame, kernel, op, write

STEP, COMPUTE, TRANSFER = 20_000, 5_000, 30
ELEMENTS = 750_000  # of float32: 3 MB


def collective(start, end, link, name="allreduce", elements=ELEMENTS, group="0", size=2):
    event = kernel(start, end - start, link, "ncclDevKernel_Generic", stream=20)
    event["args"] |= {"Collective name": name, "In msg nelems": elements, "Out msg nelems": elements, "dtype": "Float"}
    event["args"] |= {"Process Group Name": group, "Group size": size}
    return event


def step(number, compute, last_compute, transfer=TRANSFER, hidden=0, **message):
    """A product, then a collective that ends `transfer` after the last rank's product. Another hides its start."""
    at, link = number * STEP, 10 * number
    end = at + 200 + last_compute + transfer
    return [
        annotation(f"ProfilerStep#{number}", at, STEP),
        frame("nn.Module: Net_0", at + 50, 200),
        frame("model.py(20): forward", at + 60, 100),
        op("aten::mm", at + 100, 50),
        call(at + 110, 10, link + 1),
        kernel(at + 200, compute, link + 1),
        op("c10d::allreduce_", at + 300, 50),
        call(at + 310, 10, link + 2),
        collective(at + 200 + compute, end, link + 2, **message),
        *[call(at + 360, 10, link + 3), kernel(at + 200 + compute, hidden, link + 3)] * bool(hidden),
        call(at + 400, end - at - 400, link + 4, "cudaDeviceSynchronize"),
    ]


def save(folder, rank, events, world_size=2, clock=0):
    folder.mkdir(exist_ok=True)
    shifted = [event | {"ts": event["ts"] + 1_000_000 + clock} for event in events]
    return write(folder / f"rank{rank}.json", shifted, distributedInfo={"rank": rank, "world_size": world_size})


def job(folder, computes, clocks=None, steps=4, **options):
    """`computes` has each rank's time for its product."""
    size = len(computes)
    for rank, compute in enumerate(computes):
        events = [event for at in range(steps) for event in step(at, compute, max(computes), size=size, **options)]
        save(folder, rank, events, size, clocks[rank] if clocks else 0)
    return folder


def late_job(folder, size, late_rank):
    return job(folder, [COMPUTE + 10_000 * (rank == late_rank) for rank in range(size)], range(0, 700 * size, 700))


def column(comparison, key):
    return [row[key] for row in comparison["rows"]]
