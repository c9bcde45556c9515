"""The public Nsight and nvprof databases give what plain SQL over them gives, and what PyProf published."""

import ast
import json
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict

import pytest

import stepscope
from reading.made_databases import query
from reading.made_traces import select
from support import TRACES, needs_traces, warning_counts

pytestmark = needs_traces

NSIGHT = sorted(f"nsys/{path.name}" for path in TRACES.glob("nsys/*.sqlite"))
NVPROF = ["nvprof/mxnet-mnist.nvvp", "nvprof/pyprof-lm-a/net.sql", "nvprof/pyprof-lm-b/net.sql"]
EMPTY = ["nsys/cs336-ihor.sqlite", "nvprof/pyprof-lm-early.sql"]
CUPTI = "CUPTI_ACTIVITY_KIND_"


@pytest.mark.parametrize("name", sorted({*NSIGHT, *NVPROF, *EMPTY}))
@pytest.mark.slow(keep=1)
def test_every_command_works_and_device_work_adds_up(name, tmp_path):
    profile = stepscope.load(TRACES / name)
    for command in ("summary", "steps", "ops", "modules", "lines", "device"):
        result = getattr(profile, command)()
        assert ("no_kernels" in warning_counts(result)) == (name in EMPTY)
        assert "with_stack" not in f"{result} {result['warnings']}"
    for output, key in (("trace.json", "traceEvents"), ("flame.speedscope.json", "profiles")):
        profile.export(tmp_path / output)
        assert json.loads((tmp_path / output).read_bytes())[key] or name in EMPTY

    tables = {table for (table,) in query(TRACES / name, "SELECT name FROM sqlite_master")}
    kinds = {"KERNEL": "kernel", "CONCURRENT_KERNEL": "kernel", "MEMCPY": "copy", "MEMSET": "memset"}
    expected = [
        (kind, *row)
        for table, kind in (kinds | {"GRAPH_TRACE": "graph"}).items()
        if CUPTI + table in tables
        for row in query(
            TRACES / name,
            f"""SELECT deviceId, streamId, count(*), sum(end - start), sum({"bytes" if "MEM" in table else "NULL"})
                FROM {CUPTI}{table} GROUP BY 1, 2""",
        )
    ]
    figures = "kind, device, stream, count(*), sum(duration_ns), sum(bytes)"
    assert Counter(select(profile, f"SELECT {figures} FROM device_events GROUP BY ALL")) == Counter(expected)


@pytest.mark.parametrize("name", [name for name in NSIGHT if "nsysai" in name or "nvtx" in name or "jsun" in name])
def test_each_range_has_the_kernels_that_were_launched_inside_it(name):
    path = TRACES / name
    work = " UNION ALL ".join(
        f"SELECT globalPid, correlationId, end - start FROM {CUPTI}{table}"
        for table in ("KERNEL", "MEMCPY", "MEMSET")
        if query(path, f"SELECT 1 FROM sqlite_master WHERE name = '{CUPTI}{table}'")
    )
    lengths = Counter()
    for process, correlation, length in query(path, work):
        lengths[process >> 24, correlation] += length
    starts, launched = defaultdict(list), defaultdict(list)
    for thread, start, correlation in query(
        path, f"SELECT globalTid, start, correlationId FROM {CUPTI}RUNTIME ORDER BY 2"
    ):
        starts[thread].append(start)
        launched[thread].append(lengths[thread >> 24, correlation])
    ((origin,),) = query(path, "SELECT utcEpochNs FROM TARGET_INFO_SESSION_START_TIME")
    expected = Counter()
    for thread, start, end, text in query(
        path,
        """SELECT globalTid, start, end, coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId
           WHERE eventType = 59""",
    ):
        inside = launched[thread][bisect_left(starts[thread], start) : bisect_right(starts[thread], end)]
        # NCCL's ranges lie inside an operator, which is what work is charged to.
        charged = 0 if text.startswith("nccl") else sum(inside)
        expected[thread >> 24 & 0xFFFFFF, text.split(", ")[0], origin + start, end - start, charged] += 1
    found = """SELECT pid, name, events.start_ns, duration_ns, device_ns
               FROM events JOIN processes USING (process) WHERE kind != 'runtime'"""
    assert Counter(select(stepscope.load(path), found)) == expected


def test_nvprofs_calls_all_have_names_and_its_work_all_has_calls():
    profile = stepscope.load(TRACES / NVPROF[0])
    assert select(profile, "SELECT count(*), count(*) FILTER (name LIKE 'CUDA %') FROM events") == [(16165 + 3052, 0)]
    calls = "SELECT DISTINCT work.kind, events.name[:10] FROM device_events work LEFT JOIN events ON events.id = launch"
    assert set(select(profile, calls)) == {("kernel", "cudaLaunch"), ("copy", "cudaMemcpy"), ("memset", "cudaMemset")}


@pytest.mark.parametrize("run", ["pyprof-lm-a", "pyprof-lm-b"])
def test_each_kernel_is_as_pyprof_parsed_it(run):
    folder = TRACES / "nvprof" / run
    published = list(map(ast.literal_eval, (folder / "net.dict").read_text().splitlines()))
    profile = stepscope.load(folder)
    events = {row["id"]: row for row in profile.sql("FROM events JOIN threads USING (thread)").rows}
    stacks = {row["stack"]: row for row in profile.sql("FROM stacks").rows}
    kernels = profile.sql("FROM device_events WHERE kind = 'kernel' ORDER BY id").rows

    def chain(rows, key):
        return [] if key is None else [*chain(rows, rows[key]["parent"]), rows[key]]

    creators = defaultdict(set)
    for kernel, row in zip(kernels, published, strict=True):
        call = events[kernel["launch"]]
        assert (kernel["duration_ns"], int(call["tid"])) == (row["kDuration"], row["tid"])
        # Demanglers of different years disagree on the lambdas in a few long names.
        same = len(kernel["name"]) + 1 if "{lambda" not in kernel["name"] else kernel["name"].index("{lambda")
        assert kernel["name"][:same] == row["kLongName"][:same]
        assert [tuple(json.loads(kernel[key])) for key in ("grid", "block")] == [row["grid"], row["block"]]
        around = chain(events, kernel["launch"])
        # PyProf knows backward by a node's name, and so misses the nodes that are named otherwise.
        misnamed = around[0]["name"] in ("torch::autograd::AccumulateGrad", "torch::autograd::CopyBackwards")
        beside_nodes = row["dir"] == "fprop" and row["tid"] != published[0]["tid"]
        assert (kernel["phase"] == "backward") == (row["dir"] == "bprop" or misnamed or beside_nodes)
        stack = [f"{frame['file']}:{frame['line']}" for frame in chain(stacks, call["stack"])]
        assert [frame for frame in stack if frame in row["trace"] or "-packages" not in frame] == row["trace"]
        assert [(each["name"], json.loads(each["shapes"])) for each in around if each["shapes"]] == [
            (f"{marker['mod']}.{marker['op']}", [list(argument.get("shape", ())) for argument in marker["args"]])
            for marker in map(ast.literal_eval, row["marker"])
        ]
        if row["dir"] == "bprop":
            assert kernel["line"] is not None
            creators[row["seqId"][0]].add(events[call["forward"]]["start_ns"])

    assert len(creators) > 20
    for sequence, (start,) in creators.items():
        ((text,),) = query(
            folder / "net.sql",
            f"SELECT value FROM {CUPTI}MARKER JOIN StringTable s ON s._id_ = name WHERE timestamp = {start}",
        )
        assert text.endswith(f", seq = {sequence}")
