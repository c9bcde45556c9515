"""Every public trace opens, and gives exactly what a plain calculation from the file gives."""

import pytest

import stepscope
from reading import oracle
from reading.made_traces import select
from reading.terminal import widest
from support import TRACES, needs_traces

pytestmark = needs_traces

KINETO = TRACES / "kineto"
FILES = sorted(str(path.relative_to(KINETO)) for path in KINETO.rglob("*.json*"))
FOLDERS = sorted(path.name for path in KINETO.glob("*") if path.is_dir())
PARTS = ("input_ns", "forward_ns", "backward_ns", "optimizer_ns", "other_ns")
CAUSES = ("idle_host_ns", "idle_sync_ns", "idle_launch_ns", "idle_unknown_ns")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.slow(keep=1)
def test_a_trace_gives_exact_figures(name, no_collections):
    """Collections over millions of parsed objects would take longer than the parsing."""
    trace, profile = oracle.read(KINETO / name), stepscope.load(KINETO / name)
    expected, rows = oracle.device_figures(trace), profile.device().rows
    assert [row["device"] for row in rows] == sorted(expected)
    for row in rows:
        assert {key: row[key] for key in expected[row["device"]]} == expected[row["device"]]
        assert min(row[cause] for cause in CAUSES) >= 0
        assert sum(row[cause] for cause in CAUSES) == row["idle_ns"]

    for step in profile.steps().rows:
        assert min(step[part] for part in PARTS) >= 0
        assert sum(step[part] for part in PARTS) == step["duration_ns"]
    assert select(profile, "FROM steps WHERE clock = 'host' AND duration_ns != end_ns - start_ns") == []
    assert select(profile, "FROM events WHERE self_ns NOT BETWEEN 0 AND duration_ns") == []

    ops = profile.ops()
    ((device_time,),) = select(profile, "SELECT coalesce(sum(duration_ns), 0) FROM device_events")
    assert sum(row["self_device_ns"] or 0 for row in ops.rows) + (ops.unattributed_device_ns or 0) == device_time


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.slow
def test_a_folder_is_the_sum_of_its_files(name):
    files = sorted((KINETO / name).iterdir())
    profile = stepscope.load(KINETO / name)
    assert select(profile, "SELECT origin FROM processes ORDER BY origin") == [(file.name,) for file in files]
    together = profile.device().rows
    apart = [row for file in files for row in stepscope.load(file).device().rows]
    for key in ("kernels", "span_ns", "busy_ns", "idle_ns"):
        assert sum(row[key] for row in together) == sum(row[key] for row in apart)


def test_ranks_are_those_that_the_files_name():
    assert [row["rank"] for row in stepscope.load(KINETO / "param-dlrm-8rank").device().rows] == list(range(8))
    assert select(stepscope.load(KINETO / "hta-cpu-only-rank34.json.gz"), "SELECT rank FROM processes") == [(34,)]


@pytest.mark.parametrize("name", ["hta-nccl-args", "hta-mi250-minitoy", "tl-mi300-resnet-act-checkpoint"])
def test_backward_is_linked_as_by_the_traces_own_flows(name, no_collections):
    path = KINETO / f"{name}.json.gz"
    flows = oracle.forward_flows(oracle.read(path))
    query = "SELECT origin.start_ns, node.start_ns FROM events node JOIN events origin ON origin.id = node.forward"
    assert flows
    assert set(flows) - set(select(stepscope.load(path), query)) == set()


@pytest.mark.parametrize(
    "name",
    [
        "hta-cpu-only-rank34.json.gz",
        "hta-mi250-minitoy.json.gz",
        "hta-mtia-train.json.gz",
        "hta-non-gpu.json.gz",
        "hta-sampled-2rank",
        "param-dlrm-8rank",
        "tb-resnet50-2021-06-workers0",
        "tl-b200-eager.json.gz",
        "tl-h100-bert.json.gz",
        "tl-mi210-gpu-only.json.gz",
        "tl-mi300-resnet-act-checkpoint.json.gz",
    ],
)
@pytest.mark.slow(keep=1)
def test_every_table_fits_80_columns(name):
    profile = stepscope.load(KINETO / name)
    tables = (profile.steps, profile.ops, profile.modules, profile.lines, profile.device)
    for result in (profile.summary(), profile.ops(by_shape=True, limit=30), *(table(limit=30) for table in tables)):
        text = str(result)
        assert widest(text) <= 80, text
        assert "Row 1" not in text, "the table fell back to a list of records"
