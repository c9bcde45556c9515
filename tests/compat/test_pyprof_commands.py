"""`parse` and `prof`: PyProf's two commands, on its own files and on any source of ours."""

import ast
import csv
import io
import os
import subprocess
import sys

import pytest

from reading import made_traces
from reading.made_databases import Nsight
from reading.made_traces import annotation, call, kernel, op
from stepscope.compat.pyprof import parse, prof
from support import TRACES, needs_traces

EVERY_COLUMN = "idx,seq,altseq,tid,layer,trace,dir,sub,mod,op,kernel,params,sil,tc,device,stream,grid,block,flops,bytes"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4>(int)"
GEMM = "volta_sgemm_128x64_nn"


@pytest.fixture
def parsed(capsys):
    def run(source):
        assert parse.main([str(source)]) == 0
        return [ast.literal_eval(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.fixture
def printed(tmp_path, capsys):
    """The exit status, stdout and stderr of `prof`, given kernels or a file's bytes."""

    def run(content, *flags):
        data = content if isinstance(content, bytes) else "".join(f"{each}\n" for each in content).encode()
        (tmp_path / "net.dict").write_bytes(data)
        return prof.main([str(tmp_path / "net.dict"), *flags]), *capsys.readouterr()

    return run


@pytest.fixture
def cells(printed):
    def run(content, columns):
        status, out, err = printed(content, "--csv", "-c", columns)
        assert (status, err) == (0, "")
        return list(map(tuple, csv.reader(io.StringIO(out))))[1:]

    return run


def tensor(*shape, dtype="float32"):
    return {"name": "", "type": "tensor", "shape": shape, "dtype": dtype}


def marker(name, *args):
    module, _, operator = name.rpartition(".")
    return {"mod": module, "op": operator, "args": list(args)}


def line(name=GEMM, calls=(), numbered=(), **more):
    """As PyProf's own `parse` writes it."""
    is_backward = any("Backward" in text for text, _ in numbered)
    return {
        "kShortName": name,
        "kDuration": 1000,
        "layer": [],
        "trace": [],
        "reprMarkers": [],
        "marker": list(map(str, calls)),
        "seqMarker": [f"{text}, seq = {number}" for text, number in numbered],
        "seqId": [number for _, number in numbered[-1:]],
        "subSeqId": 0,
        "altSeqId": [],
        "dir": "bprop" if is_backward else "fprop",
        "mod": [each["mod"] for each in calls] or ["na"],
        "op": [each["op"] for each in calls] or [text.partition("Backward")[0] for text, _ in numbered[-1:]],
        "tid": 1 + is_backward,
        "device": 0,
        "stream": 7,
        "grid": (4, 2, 1),
        "block": (128, 1, 1),
        "kLongName": name,
        **more,
    }


LINEAR = marker("torch.nn.functional.linear", tensor(8, 16), tensor(32, 16))
PLACE = {"layer": ["net", "head"], "trace": ["/home/train.py:40", "/home/model.py:12"]}
FORWARD = line(calls=[LINEAR], numbered=[("linear", 5)], **PLACE)


@needs_traces
@pytest.mark.parametrize("run", ["pyprof-lm-a", "pyprof-lm-b"])
def test_both_routes_give_what_pyprof_published(run, parsed, cells):
    folder = TRACES / "nvprof" / run
    ours, theirs = parsed(folder / "net.sql"), (folder / "net.dict").read_bytes()
    for own, original in zip(ours, map(ast.literal_eval, theirs.decode().splitlines()), strict=True):
        assert list(own)[: len(original)] == list(original)
        same = original.keys() - {"seqMarker", "kLongName"}
        assert {key: own[key] for key in same} == {key: original[key] for key in same}

    columns = "kernel,mod,op,dir,sil,tc,flops,bytes,device,stream,block,grid,seq,altseq,sub,layer,trace,tid"
    rows = cells(ours, columns)
    assert rows == cells(theirs, columns)
    published = list(map(tuple, csv.reader((folder / "prof.csv").read_text().splitlines())))[1:]
    for row, expected in zip(rows, published, strict=True):
        name, _, operator, direction, _, tc, flops, moved = row[:8]
        assert row[:5] + row[8:12] == expected[:5] + expected[8:]
        assert tc == ("0" if "sgemm" in name else expected[5])
        if operator in ("linear", "bias", "relu", "mul_"):
            assert int(flops) == float(expected[6])
        if operator in ("relu", "mul_", "__add__") or (operator, direction, row[1]) == ("add_", "fprop", "Tensor"):
            assert moved == expected[7]
        assert (flops, moved) != ("0", "0")


def test_the_three_layouts(printed):
    assert printed([FORWARD]) == (
        0,
        "Idx Direction Sub Module Op Kernel Params Sil(ns)\n"
        f"1 fprop 0 torch.nn.functional linear {GEMM} M=32,N=8,K=16,fp32, 1000\n",
        "",
    )
    assert printed([FORWARD], "--csv", "-c", EVERY_COLUMN)[1].splitlines() == [
        '"Idx","SeqId","AltSeqId","TId","Layer","Trace","Direction","Sub","Module","Op","Kernel","Params","Sil(ns)",'
        '"TC","Device","Stream","Grid","Block","FLOPs","Bytes"',
        '"1","5","-","1","net:head","/home/train.py:40,/home/model.py:12","fprop","0","torch.nn.functional","linear",'
        f'"{GEMM}","M=32,N=8,K=16,fp32,","1000","0","0","7","4,2,1","128,1,1","8192","3584"',
    ]
    assert printed([FORWARD], "-w", "52", "-c", "idx,trace,kernel,params")[1].splitlines() == [
        f"Idx     {'Trace':25} Kernel     Params     ",
        f"      1 {'model.py:12':25} volta_sgem M=32,N=8,K ",
    ]
    assert printed([], "-c", "idx,op") == (0, "Idx Op\n", "")


def test_mistakes_exit_as_in_pyprof(printed, tmp_path, capsys):
    assert printed([FORWARD], "-w", "54") == (
        1,
        "",
        "prof: the columns idx,dir,sub,mod,op,kernel,params,sil need -w 55 or more\n",
    )
    assert (prof.main([str(tmp_path / "missing")]), parse.main([str(tmp_path / "missing")])) == (1, 2)
    assert [text.count("missing") for text in capsys.readouterr().err.splitlines()] == [1, 1]
    for main, flags in ((prof.main, ["-c", "idx,colour"]), (prof.main, ["--csv", "-w", "99"]), (parse.main, [""])):
        with pytest.raises(SystemExit, match="2"):
            main(flags)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("__import__('pathlib').Path('ran').touch()", "not the literal"),
        (str(FORWARD)[:-30], "not the literal"),
        ("[" * 5000, "not the literal"),
        ("SQLite format 3\0", "give it to `parse`"),
        ("[1]", "Expected `object`"),
        (str({"kShortName": "k"}), "`kDuration`"),
        (str(line(kDuration=10**30)), "kDuration"),
        (str(line(marker=[3])), "marker"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_and_never_run(bad, cause, printed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = printed([FORWARD, "", bad])
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "net.dict, line 3: " in err and cause in err
    assert not (tmp_path / "ran").exists()


def test_files_as_editors_save_them_and_labels_that_a_spreadsheet_would_run(cells, printed):
    text = "".join(f"{line(layer=layers)}\r\n" for layers in (["=1+1", "é層"], ['-a"b'], []))
    assert cells(f"{text}\r\n".encode("utf-8-sig"), "layer") == [("'=1+1:é層",), ("'-a\"b",), ("-",)]
    assert "UTF-16" in printed(text.encode("utf-16"))[2]
    assert printed([line(layer=["a\nb"])], "-c", "layer")[1] == "Layer\na\\nb\n"


def test_what_is_unknown_is_na(cells):
    unreadable = line(marker=["{'mod': 'torch', 'op': 'mm', 'args': [open('x')]}"])
    unknown = line("mystery", [marker("ext.run", tensor(3, dtype="bfloat16"))])
    assert cells([line("mystery"), unreadable, unknown], "op,params,tc,flops,bytes") == [
        ("na", "na=na,", "na", "na", "na"),
        ("na", "na=na,", "0", "na", "na"),
        ("run", "[3]bf16", "-", "na", "na"),
    ]


@pytest.mark.parametrize("inner", [[("mm", 0)], []], ids=["2020", "2021"])
def test_backward_takes_its_call_place_and_cost_from_forward(inner, cells):
    relu = line(ELEMENTWISE, [marker("torch.relu", tensor(8, 32))], [("relu", 6)])
    node = [*inner, ("MmBackward", 5)]
    backward = [
        line(ELEMENTWISE, numbered=[("threshold_backward", 0), ("ReluBackward0", 6)]),
        line(numbered=node),
        line("splitKreduce_kernel", numbered=node),
        line("sm80_xmma_gemm_f32f32_tf32f32", numbered=node),
        line(ELEMENTWISE, numbered=[("ViewBackward", 4)]),
    ]
    rows = cells([FORWARD, relu, *backward], "op,layer,tc,flops,bytes")
    assert rows[2:4] + rows[5:] == [
        ("relu", "-", "-", "256", str(3 * 256 * 4)),
        ("linear", "net:head", "0", "8192", "3584"),
        ("linear", "net:head", "1", "8192", "3584"),
        ("View", "-", "na", "na", "na"),
    ]
    assert rows[4][3] == ("0" if inner else "na")


def test_each_call_is_charged_once_however_many_kernels_it_has(cells):
    norm = [marker("torch.layer_norm", tensor(10, 10))]
    twice = [line(name, norm, [("layer_norm", 1)]) for name in ("moments", "scale")] * 2
    conv = [marker("torch.conv2d", tensor(1, 1, 4, 4), tensor(1, 1, 3, 3))]
    in_two_groups = [line("volta_scudnn", conv, [("conv2d", number)]) for number in (2, 2, 3, 3)]
    old_add = marker("Tensor.add_", tensor(10), {"name": "", "type": "float", "value": -0.1}, tensor(10))
    updates = [line(ELEMENTWISE, [old_add], [("add_", 4)])] * 2
    rows = cells([*twice, *in_two_groups, *updates], "flops,bytes,params")
    assert [int(row[0]) for row in rows] == [250] * 4 + [36] * 4 + [20] * 2
    assert rows[4][2] == "N=1,C=1,H=4,W=4,K=1,P=2,Q=2,R=3,S=3,ph=0,pw=0,U=1,V=1,dh=1,dw=1,g=1,fp32,"
    assert rows[-1][1:] == ("120", "[10]fp32;[10]fp32")


def inputs(*shapes):
    return {"Input Dims": list(shapes), "Input type": ["c10::BFloat16"] * len(shapes)}


def linear_step(inner=16):
    node = {"Sequence number": 8, "Fwd thread id": 1}
    launched = [(30, "nvjet_tst_64x8"), (60, ELEMENTWISE), (220, "nvjet_tst_64x8"), (260, ELEMENTWISE)]
    return [
        annotation("layer:head:cut", 0, 100),
        made_traces.frame("model.py(20): forward", 0, 100),
        op("aten::linear", 10, 80, **inputs([8, inner], [32, inner]), **{"Sequence number": 7}),
        op("aten::mm", 20, 30, **inputs([8, inner], [inner, 32]), **{"Sequence number": 8}),
        op("aten::add_", 55, 30, **inputs([8, 32], [32])),
        op("autograd::engine::evaluate_function: MmBackward0", 200, 40, **node),
        op("aten::mm", 210, 20, **inputs([8, 32], [32, inner])),
        op("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 250, 30),
        op("aten::add_", 255, 20, **inputs([32], [32])),
        *(each for at, name in launched for each in (call(at, 2, at), kernel(at + 5, 3, at, name))),
        made_traces.copy(400, 5),
    ]


def test_a_folder_of_torchs_traces(tmp_path, parsed, cells, monkeypatch):
    monkeypatch.setattr(parse, "_KERNELS_AT_A_TIME", 3)
    (folder := tmp_path / "ranks").mkdir()
    for rank in (0, 1):
        made_traces.write(folder / f"{1 - rank}.json", linear_step(16 << rank), distributedInfo={"rank": rank})
    kernels = parsed(folder)
    assert cells(kernels[:4], "dir,seq,altseq,mod,op,params,tc,flops") == [
        ("fprop", "7", "8", "aten", "linear", "M=32,N=8,K=16,bf16,", "1", "8192"),
        ("fprop", "7", "-", "aten", "bias", "[8,32]bf16;[32]bf16", "-", "256"),
        ("bprop", "8", "-", "aten", "linear", "M=16,N=8,K=32,bf16,", "1", "8192"),
        ("bprop", "-", "-", "aten", "add_", "[32]bf16;[32]bf16", "-", "32"),
    ]
    assert set(cells(kernels, "layer,trace,sil,grid")) == {("head", "model.py:20", "3000", "na")}
    assert cells(kernels, "rank,sub,flops")[4:6] == [("1", "0", "16384"), ("1", "1", "256")]


def test_markers_come_back_as_written_under_todays_torch(tmp_path, parsed, cells):
    values = [{"name": "dims", "type": "tuple", "value": (1, 2)}, {"name": "", "type": "float", "value": "inf"}]
    called = str(marker("LSTMCell.forward", tensor(2, 8), tensor(2, 4), *values))
    described = str({"mod": "LSTMCell", "strRepr": "8, 4"})
    made = Nsight()
    texts = ["layer:cell", str({"traceMarker": ["a.py:1"]}), described, called, "aten::mm, seq = 3, op_id = 9"]
    for depth, text in enumerate(texts):
        made.range(text, depth, 100 - depth)
    made.kernel(GEMM, 20).kernel("gemv", 40)
    first, second = parsed(made.save(tmp_path / "report.sqlite"))
    assert (first["marker"], first["reprMarkers"], first["seqMarker"]) == ([called], [described], ["aten::mm, seq = 3"])
    assert cells([first, second], "layer,trace,mod,op,sub,grid,flops") == [
        ("cell", "a.py:1", "LSTMCell", "forward", sub, "4,2,1", str(2 * 16 * 12)) for sub in "01"
    ]


def test_a_source_without_kernels_says_so(tmp_path, capsys):
    assert parse.main([str(made_traces.write(tmp_path / "cpu.json", [op("aten::mm", 0, 5)]))]) == 0
    out, err = capsys.readouterr()
    assert not out and "Found 0 kernels" in err


def test_a_closed_stdout_is_no_error(tmp_path, monkeypatch):
    (tmp_path / "net.dict").touch()
    monkeypatch.setattr(sys, "stdout", None)
    assert prof.main([str(tmp_path / "net.dict"), "--csv"]) == 0
    sys.stdout.close()


def test_the_pipe_needs_no_torch_and_ends_quietly_when_closed(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")

    def run(name, *arguments, **streams):
        command = [sys.executable, "-m", f"stepscope.compat.pyprof.{name}", *arguments]
        finished = subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, timeout=120, **streams)
        assert finished.returncode == 0, finished.stderr
        return finished

    listed = run("parse", made_traces.write(tmp_path / "trace.json", linear_step()), stdout=subprocess.PIPE).stdout
    table = run("prof", "-c", "flops", input=f"{listed}{FORWARD}", stdout=subprocess.PIPE).stdout
    assert table.split() == ["FLOPs", "8192", "256", "8192", "32", "8192"]
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert run("prof", input=listed, stdout=closed).stderr == ""
