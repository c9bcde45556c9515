"""A real Nsight Systems, which needs no GPU for NVTX. tests/gpu has the same with kernels."""

import pytest

from nsight import needs_nsys, under_nsys

pytestmark = [needs_nsys, pytest.mark.slow]


def test_nsight_records_just_the_window_and_its_report_is_read(tmp_path):
    pytest.importorskip("nvtx")
    body = """
        with stepscope.profile(schedule=[(stepscope.Nsight(), 1, 3)]) as profile:
            for number in range(5):
                with stepscope.annotate(f"work {number}"):
                    stepscope.mark("inside")
                profile.step()
        time.sleep(2)
        print("the program went on")
    """
    capture = "-c", "nvtx", "--nvtx-capture", "stepscope", "--capture-range-end", "stop"
    run = under_nsys(tmp_path, body, "--trace", "nvtx", *capture)
    assert "the program went on" in run.process.stdout
    assert run.sql("SELECT kind, name, step FROM annotations WHERE step IS NOT NULL ORDER BY start_ns") == [
        *[("task", "step 1", 1), ("range", "work 1", 1), ("mark", "inside", 1)],
        *[("task", "step 2", 2), ("range", "work 2", 2), ("mark", "inside", 2)],
    ]
