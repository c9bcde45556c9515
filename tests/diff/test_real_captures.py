"""Public traces, against figures read from their JSON, and two recorded runs."""

import gzip
import json
import shutil
import statistics

import pytest

import programs
import stepscope
from support import TRACES, needs_traces, warning_counts

# Both versions run in one process, since importing torch is most of a recording's time.
PROGRAM = """
    import stepscope
    class Gate(nn.Module):
        def forward(self, x):
            time.sleep(pause)  # pause
            return getattr(x, activation)()
    versions = {"before": (1, 0, "relu", 4, 8), "after/first": (2, 0.1, "tanh", 1004, 16)}
    for folder, (threads, pause, activation, outputs, batch) in versions.items():
        torch.set_num_threads(threads)
        model = nn.Sequential(nn.Linear(4, 16), nn.Sequential(Gate(), nn.Linear(16, outputs)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        windows = [(stepscope.Memory(), 1, 2), (stepscope.Operators(), 3, 6)]
        with stepscope.profile(folder, schedule=windows) as profile:
            for (x,) in batches(12, size=batch):
                optimizer.zero_grad()
                model(x).sum().backward()
                optimizer.step()
                profile.step()
"""


def mean_step_ns(folder, begins_by_waiting=False):
    events = json.loads(gzip.decompress((folder / "span1.json.gz").read_bytes()))["traceEvents"]
    marks = [event for event in events if event.get("name", "").startswith("ProfilerStep#")]
    launched = {event["args"]["correlation"]: event["ts"] for event in events if event.get("cat") == "Runtime"}
    kernels = [event for event in events if event.get("cat") == "Kernel"]
    first_copy = min(event["ts"] for event in events if event.get("cat") == "Memcpy")

    def done(moment):
        """When the kernels that were launched before it have ended, those from before the trace included."""
        ends = (each["ts"] + each["dur"] for each in kernels if launched.get(each["args"]["correlation"], 0) < moment)
        return max(moment, max(ends, default=0), first_copy * begins_by_waiting)

    return 1000 * statistics.mean(done(mark["ts"] + mark["dur"]) - done(mark["ts"]) for mark in marks)


@needs_traces
@pytest.mark.slow
def test_loader_workers_make_resnet_faster_through_input():
    before, after = (TRACES / "kineto" / f"tb-resnet50-2021-06-workers{count}" for count in (0, 4))
    result = stepscope.diff(before, after)
    # With workers, the first copy waits 36 ms for work that the trace lacks.
    assert result.change == pytest.approx(
        mean_step_ns(after, begins_by_waiting=True) / mean_step_ns(before) - 1, abs=1e-3
    )
    assert (result.verdict, result.causes["phases"]["name"], result.comparable) == ("faster", "input", True)
    assert result.causes["device_ops"] is None


@needs_traces
@pytest.mark.slow
def test_traces_from_other_gpus_are_not_comparable():
    result = stepscope.diff(*(TRACES / "kineto" / "hta-diff" / f"{name}.json.gz" for name in ("control", "test")))
    assert {"different_device", "different_ranks"} <= warning_counts(result).keys()
    assert next(row for row in result.device_ops if row["name"] == "CompiledFunction")["status"] == "new"


@pytest.mark.slow
def test_two_recorded_versions(tmp_path):
    """The pause is about a hundred times the step, and nothing is asserted of the interval."""
    script = programs.write(tmp_path, PROGRAM)
    finished = programs.plain(script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    shutil.copytree(tmp_path / "after" / "first", tmp_path / "after" / "again")

    before = programs.Recorded(script, tmp_path / "before", finished)
    result = before.profile.diff(tmp_path / "after")
    assert (result.before["runs"], result.after["runs"]) == (1, 2)
    steady = [step["duration_ns"] for step in before.steps if step["steady"]]
    assert result.before["step_mean_ns"] == pytest.approx(statistics.mean(steady), abs=1)
    gate, line = (max(rows, key=lambda row: row["change_ns"]) for rows in (result.modules, result.lines))
    assert (gate["path"], gate["type"]) == ("1.0", "Gate")
    assert (line["file"], line["line"], line["status"]) == (str(script), before.line("pause"), "both")
    statuses = {row["name"]: row["status"] for row in result.ops}
    assert (statuses["aten::relu"], statuses["aten::tanh"], statuses["aten::addmm"]) == ("gone", "new", "both")
    categories = {row["name"]: row["change_bytes"] for row in result.memory["categories"]}
    assert categories["parameters"] == 1000 * (16 + 1) * 4
    assert result.memory["modules"][0]["name"] == "Sequential.1.1"
    unlike = {code for code in warning_counts(result) if code.startswith("different_")}
    assert unlike == {"different_threads", "different_batch_size", "different_shapes"}
