"""Real NCCL jobs, against figures worked out from their JSON."""

import gzip
import json

import pytest

import stepscope
from ranks.made_ranks import column
from support import TRACES, needs_traces, warning_counts

pytestmark = needs_traces


def nccl_kernels(file):
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    kernels = (each for each in events if each.get("cat", "").lower() == "kernel" and "nccl" in each["name"].lower())
    return sorted(kernels, key=lambda each: each["ts"])


@pytest.mark.slow
def test_eight_ranks_of_dlrm():
    folder = TRACES / "kineto" / "param-dlrm-8rank"
    compared = stepscope.load(folder).ranks()
    # The rank that joins a collective last has its shortest kernel, which needs no common clock.
    lengths = [[each["dur"] for each in nccl_kernels(folder / f"rank{rank}.json.gz")] for rank in range(8)]
    shortest = [min(alike) for alike in zip(*lengths, strict=True)]
    waits = [sum(own) - sum(shortest) for own in lengths]
    assert compared.straggler == waits.index(min(waits)) == 7
    steps = compared.compared_steps
    assert [steps * ns / 1000 for ns in column(compared, "wait_ns")] == pytest.approx(waits, rel=0.02)
    assert all(abs(offset) < 5_000 for offset in column(compared, "clock_offset_ns"))  # they share a host
    assert "few_compared_steps" in warning_counts(compared)


def test_two_ranks_of_128():
    profile = stepscope.load(TRACES / "kineto" / "hta-sampled-2rank")
    compared = profile.ranks()
    assert (compared.straggler, compared.missing_ranks) == (None, list(range(2, 128)))
    assert {"ranks_missing", "collectives_unmatched"} <= warning_counts(compared).keys()
    assert all(row["includes_waiting"] for row in compared.collectives)
    exposed = profile.sql("SELECT sum(exposed_ns) AS exposed_ns FROM collectives GROUP BY rank ORDER BY rank")
    assert column(exposed, "exposed_ns") == column(profile.device(), "exposed_comm_ns")
