"""Small Nsight Systems databases, worked by hand."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import stepscope
from reading.made_databases import DOMAIN, EPOCH, MARK, STARTED, Nsight, global_id
from reading.made_traces import select
from stepscope.ingest.formats.nvidia import torch_markers
from stepscope.ingest.formats.nvidia.sqlite import SEPARATOR
from stepscope.store.arrays import Pool
from support import warning_counts

NODE = "autograd::engine::evaluate_function: "


@pytest.fixture
def load(tmp_path):
    return lambda made: stepscope.load(made.save(tmp_path / "report.sqlite"))


def ranges(*texts):
    made = Nsight()
    for at, text in enumerate(texts):
        made.range(text, 10 * at, 10 * at + 5)
    return made


def test_device_work_keeps_its_facts_and_finds_its_call(load):
    made = Nsight().range("aten::mm, op_id = 1", -20, 30).kernel("f<int>(int)", -10, length=100)
    copy = {"bytes": 4096, "copyKind": 1, "srcKind": 1, "dstKind": 2}
    made.cupti("MEMCPY", start=100, end=107, **made.call("cudaMemcpyAsync_v3020", 40), **copy)
    made.cupti("MEMSET", start=110, end=113, **made.call("cuMemsetD8_v2", 50), bytes=64, memKind=2)
    profile = load(made)
    assert select(
        profile,
        f"""SELECT work.kind, work.name, work.start_ns - {EPOCH}, work.duration_ns, stream, grid, block, work.bytes,
                   call.name AS call, operator.name AS operator
            FROM device_events work JOIN events call ON call.id = launch
            LEFT JOIN events operator ON operator.id = work.operator ORDER BY work.id""",
    ) == [
        ("kernel", "f<int>(int)", -8, 100, 7, "[4, 2, 1]", "[128, 1, 1]", None, "cudaLaunchKernel", "aten::mm"),
        ("copy", "Memcpy HtoD (Pinned -> Device)", 100, 7, 7, None, None, 4096, "cudaMemcpyAsync", None),
        ("memset", "Memset (Device)", 110, 3, 7, None, None, 64, "cuMemsetD8_v2", None),
    ]  # fmt: skip
    assert select(profile, "FROM warnings") == []


def test_graph_replays_are_busy_time_whether_or_not_they_have_kernels(load):
    made = Nsight()
    by_node = made.call("cudaGraphLaunch_v10000", 0)
    made.kernel("a", 0, link=by_node).kernel("b", 10, link=by_node)
    made.cupti("GRAPH_TRACE", start=30, end=130, **made.call("cudaGraphLaunch_v10000", 20), graphId=4)
    profile = load(made)
    assert select(profile, "SELECT kind, name FROM device_events WHERE id = 2") == [("graph", "CUDA graph 4")]
    assert select(profile, "SELECT self_device_ns FROM events ORDER BY id") == [(10,), (100,)]
    device = profile.device()
    assert (device.rows[0]["kernels"], device.rows[0]["compute_ns"]) == (2, 110)
    assert warning_counts(device) == {"graphs_not_expanded": 1, "no_operators": 1}


@pytest.mark.parametrize(
    "expected",
    [
        {
            "aten::mm, seq = 0, op_id = 5, sizes = [[2, 3], [3, 4]], input_op_ids = [(4,0), (0,-1)]": (
                "operator", "aten::mm", "[[2, 3], [3, 4]]"
            ),
            "aten::empty, op_id = 6, sizes = [[], []]": ("operator", "aten::empty", "[[], []]"),
            "aten::cat, op_id = 6, sizes = [[], [": ("annotation", "aten::cat, op_id = 6, sizes = [[], [", None),
            "flash_attn::_flash_attn_forward, op_id = 7": ("operator", "flash_attn::_flash_attn_forward", None),
            "torch.ddp.reducer::copy, op_id = 7": ("operator", "torch.ddp.reducer::copy", None),
            "MyFunction, seq = 1, op_id = 8": ("operator", "MyFunction", None),
            "triton_poi_fused_add_0, op_id = 9": ("operator", "triton_poi_fused_add_0", None),
            "Optimizer.step#SGD.step, op_id = 10": ("annotation", "Optimizer.step#SGD.step", None),
            "nccl:all_reduce, op_id = 11, sizes = [[8]]": ("annotation", "nccl:all_reduce", "[[8]]"),
            "FSDP::pre_forward, op_id = 12": ("annotation", "FSDP::pre_forward", None),
            "loss, op_id = 13": ("annotation", "loss", None),
            "one, two, op_id = 14": ("annotation", "one, two", None),
            "prefill, seq = 128": ("annotation", "prefill, seq = 128", None),
            "prefill, seq = 256": ("annotation", "prefill, seq = 256", None),
            "model::forward": ("annotation", "model::forward", None),
            'layer:größe "層"': ("annotation", 'layer:größe "層"', None),
            b"bad \xff byte": ("annotation", "bad \ufffd byte", None),
            None: ("annotation", "(unnamed)", None),
        },
        {
            "aten::mul, seq = 3, sizes = [[2], []]": ("operator", "aten::mul", "[[2], []]"),
            "aten::empty": ("operator", "aten::empty", None),
            "loss, sizes = [[]]": ("annotation", "loss", "[[]]"),
        },
        {
            "mul, seq = 76": ("operator", "aten::mul", None),
            "_softmax, seq=77": ("operator", "aten::_softmax", None),
            "MulBackward0, stashed seq=76": ("operator", "MulBackward0", None),
            "torch::autograd::AccumulateGrad": ("operator", "torch::autograd::AccumulateGrad", None),
            "mul": ("annotation", "mul", None),
            "my batch, seq = 9": ("annotation", "my batch, seq = 9", None),
        },
    ],
    ids=["with op_id", "with namespaces", "bare"],
)  # fmt: skip
def test_torchs_markers_are_told_from_the_programs_own(load, expected):
    profile = load(ranges(*expected))
    assert select(profile, "SELECT kind, name, shapes FROM events ORDER BY id") == list(expected.values())
    assert select(profile, "FROM events WHERE types IS NOT NULL") == []


def test_backward_is_linked_to_the_last_operator_that_had_its_number(load):
    made = ranges("aten::t, seq = 4, op_id = 1", "aten::mm, seq = 4, op_id = 2", "aten::relu, seq = 5, op_id = 3")
    for start, node, sequence in ((100, "ReluBackward0", 5), (200, "MmBackward0", 4)):
        made.range(f"{NODE}{node}, op_id = 4", start, start + 90, tid=2)
        made.range("aten::add, seq = 4, op_id = 5", start + 1, start + 5, tid=2)  # a hook's
        made.range(f"{node}, seq = {sequence}, op_id = 6", start + 10, start + 80, tid=2)
        made.kernel(node, start + 20, tid=2)
    assert select(
        load(made),
        """SELECT work.phase, forward.name FROM device_events work JOIN events call ON call.id = launch
           JOIN events forward ON forward.id = call.forward ORDER BY work.id""",
    ) == [("backward", "aten::relu"), ("backward", "aten::mm")]


def test_ranges_of_every_kind_keep_their_domain(load):
    made = Nsight().range("NCCL", 0, None, DOMAIN, domainId=1).range("other", 0, None, DOMAIN, pid=11, domainId=1)
    made.range(None, 10, 20, textId=made.string("registered"), domainId=1)
    made.range("request", 15, 40, STARTED, endGlobalTid=global_id(10, 2)).range("here", 17, None, MARK, domainId=2)
    made.range("open", 30, None).range("backwards", 9, 8).kernel("k", 50)
    profile = load(made)
    assert select(profile, "SELECT kind, name, domain, duration_ns FROM annotations ORDER BY start_ns") == [
        ("range", "registered", "NCCL", 10),
        ("task", "request", None, 25),
        ("mark", "here", "domain 2", 0),
        ("range", "open", None, 27),
    ]
    assert select(profile, "SELECT name, device_ns FROM events WHERE kind = 'annotation' ORDER BY id") == [
        ("registered", 0),
        ("open", 5),
    ]
    assert warning_counts(profile.device()) == {"ranges_left_open": 1, "unreadable_events": 1, "no_operators": 1}


def tensor(*shape, name=""):
    return {"name": name, "type": "tensor", "shape": shape, "dtype": "bfloat16"}


def test_pyprofs_markers_give_an_operator_its_arguments_line_and_stack(load):
    frames = ["train.py:40", "C:\\my model.py:12", "/env/lib/python3.9/site-packages/torch/nn/module.py:5"]
    arguments = [
        tensor(8, 4),
        {"name": "", "type": "tuple", "value": (1, 2)},
        {"name": "", "type": "str", "value": "a, seq = 3"},
        tensor(4, name="bias"),
        {"name": "p", "type": "float", "value": 0.5},
    ]
    made = Nsight().range(str({"traceMarker": frames}), 0, 100)
    made.range(str({"mod": "LSTMCell", "strRepr": "8, 4"}), 1, 99)
    made.range(str({"mod": "LSTMCell", "op": "forward", "args": arguments}), 2, 98)
    made.range(str({"traceMarker": [*frames, "inner.py:7"]}), 10, 20).range("mm, seq = 1", 11, 19).kernel("k", 12)
    made.range("add, seq = 2", 30, 40).range("sum, seq = 3", 110, 120)
    profile = load(made)
    assert select(profile, "SELECT kind, name, line FROM events WHERE kind != 'runtime' ORDER BY id") == [
        ("annotation", "LSTMCell(8, 4)", 12),
        ("operator", "LSTMCell.forward", 12),
        ("operator", "aten::mm", 7),
        ("operator", "aten::add", 12),
        ("operator", "aten::sum", None),
    ]
    (inputs,) = select(profile, "SELECT shapes, types, arguments FROM events WHERE name = 'LSTMCell.forward'")
    assert list(map(json.loads, inputs)) == [
        [[8, 4], [], [], [4], []],
        ["bfloat16", "ScalarList", "", "bfloat16", "Scalar"],
        [None, [1, 2], "a, seq = 3", {"keyword": "bias", "value": None}, {"keyword": "p", "value": 0.5}],
    ]
    assert select(profile, "SELECT stack, parent, file || ':' || line FROM stacks ORDER BY stack") == [
        (at, at - 1 if at else None, frame) for at, frame in enumerate([*frames, "inner.py:7"])
    ]
    assert select(profile, "SELECT stack FROM events WHERE name LIKE 'aten%' ORDER BY id") == [(3,), (2,), (None,)]
    assert {row["line"]: row["device_ns"] for row in profile.lines().rows} == {7: 5, 12: 0}


def test_a_frame_without_a_line_number_keeps_its_time(load):
    made = Nsight()
    for start, frame in ((0, "net.py"), (100, "net.py:7")):
        made.range(str({"traceMarker": [frame]}), start, start + 100)
        made.range("mm, seq = 1", start + 10, start + 90).kernel("k", start + 20)
    lines = load(made).lines()
    assert {row["line"]: row["device_ns"] for row in lines.rows} == {None: 5, 7: 5}
    assert sum(row["time_ns"] for row in lines.rows) + lines["unattributed_ns"] == lines["total_ns"]


def test_a_marker_that_is_no_literal_is_counted_and_never_run(load, tmp_path):
    made = ranges(
        f"{{'mod': 'torch', 'op': 'add', 'args': [open({str(tmp_path / 'ran')!r}, 'w')]}}",
        "{'traceMarker': ['cut.py:1', 'sh",
        "{'traceMarker': 5}",
    )
    profile = load(made)
    assert select(profile, "SELECT kind, name, shapes FROM events ORDER BY id") == [
        ("operator", "torch.add", None),
        ("annotation", "{'traceMarker': ['cut.py:1', 'sh", None),
        ("annotation", "{'traceMarker': 5}", None),
    ]
    assert warning_counts(profile.ops())["unreadable_markers"] == 3
    assert not (tmp_path / "ran").exists()


def loop(*parts, how=59):
    """Three steps of 100 ns. A part is a text, in which `{}` is the step's number, with its start, end and thread."""
    made = Nsight()
    for step in range(3):
        for text, start, end, *thread in parts:
            kind = how if text.startswith("step ") else 59
            made.range(text.format(step + 5), 100 * step + start, 100 * step + end, kind, tid=next(iter(thread), 1))
    return made


LABELS = (("data loading", 0, 10), ("Forward", 10, 30), ("backward", 30, 70), ("opt.step()", 70, 90))
OPERATORS = (("aten::mm, seq = {}, op_id = 1", 10, 30), ("MmBackward0, seq = {}, op_id = 2", 30, 70, 2))


@pytest.mark.parametrize(
    ("made", "numbers", "first"),
    [
        (loop(("iteration{}", 0, 95), *LABELS), [5, 6, 7], (0, 10, 20, 40, 20, 5)),
        (loop(("step {}", 0, 100), *OPERATORS, how=STARTED), [5, 6, 7], (0, 0, 20, 40, 0, 40)),
        (loop(("train_step", 0, 95), ("step", 70, 90), *OPERATORS), [0, 1, 2], (0, 0, 20, 40, 0, 35)),
        (loop(*OPERATORS, ("Optimizer.step#SGD.step, op_id = 3", 70, 90)), None, (90, 0, 20, 40, 20, 20)),
        (loop(("aten::linear, op_id = 3", 8, 30), *OPERATORS, ("step", 70, 90)), None, (70, 0, 22, 40, 0, 38)),
        (loop(*LABELS, ("batch {}", 2, 8)), None, (90, 10, 20, 40, 20, 10)),
    ],
    ids=["numbered", "our own", "unnumbered", "optimizer", "backward", "forward"],
)
def test_steps_come_from_the_best_sign(load, made, numbers, first):
    steps = load(made).steps()
    assert [(row["step"], row["kind"]) for row in steps.rows] == [(number, "train") for number in numbers or range(3)]
    steady = next(row for row in steps.rows if row["steady"])
    parts = (steady[f"{phase}_ns"] for phase in ("input", "forward", "backward", "optimizer", "other"))
    assert (steady["start_ns"] - EPOCH, *parts) == first
    assert ("steps_inferred" in warning_counts(steps)) == (numbers is None)


def two_processes():
    """The higher pid has the lower GPU, each calls its GPU 0, and both use the same correlation ids."""
    made = Nsight().range("worker", 0, 5, pid=30)
    for pid, gpu in ((10, 1), (20, 0)):
        made.range(f"aten::op{pid}, op_id = 1", pid, pid + 5, pid=pid).kernel(f"k{pid}", pid + 1, pid=pid)
        made.add("TARGET_INFO_CUDA_DEVICE", gpuId=gpu, cudaId=0, pid=pid)
        made.add("TARGET_INFO_GPU", id=gpu, name=f"GPU {gpu}", totalMemory=1 << 35, smCount=100 + gpu, cuDevice=gpu)
    return made


def test_each_process_is_a_rank_in_order_of_gpu(load):
    profile = load(two_processes())
    assert select(
        profile,
        """SELECT work.rank, pid, work.name, events.name AS operator, devices.name AS gpu, multiprocessors, memory_bytes
           FROM device_events work JOIN processes USING (process) JOIN devices USING (process, device)
           JOIN events ON (events.process, events.id) = (work.process, operator) ORDER BY 1""",
    ) == [(0, 20, "k20", "aten::op20", "GPU 0", 100, 1 << 35), (1, 10, "k10", "aten::op10", "GPU 1", 101, 1 << 35)]
    assert warning_counts(profile.device()) == {"rank_assumed": 2, "processes_without_device": 1}


def test_mpi_ranks_are_kept(load):
    made = two_processes().add("MPI_RANKS", globalTid=global_id(10, 1), rank=4)
    made.add("MPI_RANKS", globalTid=global_id(20, 1), rank=5)
    assert select(load(made), "SELECT rank, pid FROM processes ORDER BY rank") == [(4, 10), (5, 20)]


@pytest.mark.parametrize(
    ("table", "rows"),
    [
        (
            "TARGET_INFO_GPU",
            [
                {"id": 1, "cuDevice": 0, "name": "V100", "totalMemory": 16, "smCount": 80},
                {"id": 0, "cuDevice": 0, "name": "Microsoft Basic Render Driver", "totalMemory": 0, "smCount": 0},
            ],
        ),
        ("TARGET_INFO_CUDA_GPU", [{"deviceId": 0, "name": "V100", "globalMemorySize": 16, "numMultiprocessors": 80}]),
    ],
)
def test_devices_are_named_without_a_mapping(load, table, rows):
    made = Nsight().kernel("k", 0)
    made.tables[table] = rows
    assert select(load(made), "SELECT device, name, memory_bytes, multiprocessors FROM devices") == [
        (0, "V100", 16, 80)
    ]


PIECES = ["aten::mm", ", seq = ", ", stashed seq=", ", op_id = ", ", sizes = [[2, 3]]", ", input_op_ids = [(", ",0)]"]
PIECES += ["(", " = ", "0", "7", "45689", "1" * 18, "\x02", "\x1e", "é"]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=7).map("".join), min_size=1, max_size=6))
@example(["aten::mm, seq = 45689, op_id = 7", "aten::t, op_id = 8, input_op_ids = [(7,0)]", "lr = 7, op_id = 9"])
@example(["aten::mm, seq = 7, sizes = [[2, 3]]", "epoch = 7", "f(7), seq = 0, op_id = 7", ""])
def test_markers_that_are_split_together_are_as_each_alone(texts):
    texts, markers = [text.encode() for text in texts], Pool()
    sequence, codes = torch_markers.split_all(SEPARATOR.join(texts), len(texts), markers)
    assert [(number, list(markers)[code]) for number, code in zip(sequence, codes, strict=True)] == [
        torch_markers.split(text) for text in texts
    ]
