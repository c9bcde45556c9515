"""How much of a view's recorded self time is the profiler's own cost.

    python benchmarks/host_costs.py

A capture shows only the sum of an operator's dispatch and the profiler's cost. This times the same views with and
without the profiler, as a check on `PROFILER_SHARE_OF_A_VIEW` in diagnose/assumptions.py.
"""

import tempfile
import time
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

import stepscope

ROUNDS = 300
MATRIX = torch.zeros(8, 8)


def make_views():
    for _ in range(10):
        MATRIX.view(64)
        MATRIX.t()
        MATRIX.select(0, 1)
        MATRIX.unsqueeze(0)
        MATRIX.expand(2, 8, 8)
        MATRIX.permute(1, 0)


def quickest_ns():
    """The quickest round is the one that the machine disturbed least."""
    lengths = []
    for _ in range(ROUNDS):
        start = time.perf_counter_ns()
        make_views()
        lengths.append(time.perf_counter_ns() - start)
    return min(lengths)


def main():
    bare_ns = quickest_ns()
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        profiled_ns = quickest_ns()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(str(trace := Path(folder, "trace.json")))
        query = """
            SELECT count(*) AS events, quantile_cont(self_ns, 0.25) FILTER (name != 'aten::as_strided') AS view_ns
            FROM events WHERE kind = 'operator'
        """
        (recorded,) = stepscope.load(trace).sql(query).rows
    event_ns = (profiled_ns - bare_ns) * ROUNDS / recorded["events"]
    print(f"The profiler adds {event_ns:.0f} ns an event.")
    print(f"That is {event_ns / recorded['view_ns']:.0%} of a view's self time, {recorded['view_ns']:.0f} ns.")


if __name__ == "__main__":
    main()
