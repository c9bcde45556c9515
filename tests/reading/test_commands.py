"""The reading commands: formats, flags, streams and mistakes."""

import csv
import io
import json
import os
import pickle
import pty
import subprocess
import sys

import pytest

import stepscope
import support
from reading.made_traces import annotation, call, frame, kernel, op, training, write
from reading.terminal import TABLE_COMMANDS, command, refusal, widest
from stepscope.store.schema import TABLES

KEYS = {
    "steps": "step kind duration_ns input_ns forward_ns backward_ns optimizer_ns other_ns",
    "ops": "name calls self_cpu_ns total_cpu_ns self_device_ns",
    "modules": "path forward_ns backward_ns",
    "lines": "file line time_ns",
    "device": "kernels span_ns busy_ns compute_ns exposed_comm_ns exposed_copy_ns idle_ns",
}
LABELS = [
    "\x1b[2J\x1b]0;title\x07",
    "two\nlines\r\u2028\u202e\x9b",
    "[bold]x[/bold] [/oops] :smile:",
    "=SUM(1,2)",
    "@x",
    "+1",
    "'; DROP VIEW events; --",
    "前向き🔥" * 40,
    "void kernel<" + "float, " * 300 + ">",
]


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return write(tmp_path_factory.mktemp("commands") / "trace.json", [*training(40), op("backwards", 0, -1)])


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    events = []
    for number, label in enumerate(LABELS):
        at = 100 * number
        events += [frame(f"{label}.py(1): {label}", at, 90), frame(f"nn.Module: {label}_0", at, 90)]
        events += [op(label, at, 80), call(at + 1, 2, number), kernel(at + 5, 50 - number, number, label)]
    events.append(kernel(0, 1, category=LABELS[0]))
    path = tmp_path_factory.mktemp("labels") / "trace.json"
    return write(path, events, deviceProperties=[{"id": 0, "name": LABELS[0] + LABELS[-2]}])


def as_json(*arguments):
    status, out, err = command(*arguments, "--format", "json")
    assert (status, err) == (0, "")
    return json.loads(out)


def as_csv(*arguments):
    status, out, _ = command(*arguments, "--format", "csv")
    assert status == 0
    return list(csv.DictReader(io.StringIO(out, newline="")))


@pytest.mark.parametrize("name", TABLE_COMMANDS)
def test_a_table_is_the_same_in_json_csv_and_python(name, trace):
    result = as_json(name, trace)
    assert result == getattr(stepscope.load(trace), name)()
    assert result["rows"] and all(set(KEYS[name].split()) <= row.keys() for row in result["rows"])
    assert {"code": "negative_durations", "count": 1}.items() <= result["warnings"][0].items()
    assert all(warning.keys() == {"code", "count", "message"} for warning in result["warnings"])
    for written, row in zip(as_csv(name, trace), result["rows"], strict=True):
        assert [written[key] for key in KEYS[name].split()] == [str(row[key]) for key in KEYS[name].split()]


def test_summary_in_each_format(trace):
    result = as_json("summary", trace)
    assert (result["steps"], result["step_ns"], result["step_mean_ns"]) == (40, 1_000_000, 1_000_000)
    assert {"key": "phases.input_ns", "value": "100000"} in as_csv("summary", trace)
    lines = [" ".join(line.split()) for line in command("summary", trace).out.splitlines()]
    assert lines[0].startswith("Verdict: Plain Python work in the step, at train.py:10.")
    assert lines[3].startswith("40 training steps, 1.00 ms each")
    assert any(line.startswith("backward 400 us 40%") for line in lines)
    assert "model.py:20 in forward 600 us 60%" in lines


@pytest.mark.parametrize("printed_as", ["text", "csv"])
def test_notices_go_to_stderr(printed_as, trace):
    _, out, err = command("ops", trace, "--format", printed_as)
    assert "aten::mm" in out and "aten::mm" not in err
    assert "end before they start" in err and "end before they start" not in out


def test_text_is_cut_short_and_says_so_but_data_is_whole(trace):
    assert "10 more; --limit 40" in command("steps", trace).out
    assert "more;" not in command("steps", trace, "--limit", 40).out
    assert len(as_json("steps", trace)["rows"]) == len(as_csv("steps", trace)) == 40
    assert len(as_json("steps", trace, "--limit", 3)["rows"]) == 3
    assert as_json("steps", trace, "--limit", 0)["rows"] == []


@pytest.mark.parametrize(
    ("sort", "names"),
    [("calls", "bc"), ("self_cpu", "ac"), ("self_cpu_ns:asc", "bc"), ("name", "ab"), ("name:desc", "cb")],
)
def test_sorting_comes_before_the_limit(sort, names, tmp_path):
    events = [op("a", 0, 90), *(op("b", 100 + n, 1) for n in range(3)), op("c", 200, 5), op("c", 210, 5)]
    rows = as_json("ops", write(tmp_path / "trace.json", events), "--sort", sort, "--limit", 2)["rows"]
    assert "".join(row["name"] for row in rows) == names


def test_sorting_by_a_column_of_a_query(trace):
    profile = stepscope.load(trace)
    query = "SELECT unnest([1.5, NULL, 2.5]) AS 'a::b'"
    assert [row["a::b"] for row in profile.sql(query, sort="a::b").rows] == [2.5, 1.5, None]
    assert [row["a::b"] for row in profile.sql(query, sort="a::b:asc").rows] == [1.5, 2.5, None]


@pytest.mark.slow
def test_rank_narrows_every_command(tmp_path):
    write(tmp_path / "a.json", training(2), distributedInfo={"rank": 4})
    alone = stepscope.load(write(tmp_path / "b.json", training(3), distributedInfo={"rank": 7}))
    together = stepscope.load(tmp_path)
    for name in ("summary", *TABLE_COMMANDS):
        narrowed, expected = getattr(together, name)(rank=7), getattr(alone, name)()
        of_the_job = dict.fromkeys(("processes", "ranks", "warnings") if name == "summary" else ["processes"])
        assert narrowed | of_the_job == expected | of_the_job
    assert as_json("sql", tmp_path, "SELECT count(*) AS n FROM steps", "--rank", 4)["rows"] == [{"n": 2}]
    assert "no rank 0; its ranks are 4, 7" in refusal("ops", tmp_path, "--rank", 0)


def test_several_ranks_are_summarised_per_step_of_one(tmp_path):
    for rank in range(5):
        write(tmp_path / f"{rank}.json", training(3), distributedInfo={"rank": rank})
    together, alone = (stepscope.load(source).summary() for source in (tmp_path, tmp_path / "0.json"))
    for key in ("steps", "step_ns", "phases", "device_phases"):
        assert together[key] == alone[key]
    for key in ("ops", "modules", "lines"):
        assert [row["amount_ns"] for row in together[key]] == [row["amount_ns"] for row in alone[key]]


@pytest.mark.parametrize(
    "arguments", [["summary"], ["ops"], ["ops", "--by-shape"], ["modules"], ["lines"], ["sql", "FROM events"]], ids=str
)
def test_labels_neither_steer_nor_overflow_the_terminal(arguments, labelled):
    status, out, err = command(arguments[0], labelled, *arguments[1:])
    assert status == 0
    assert all(line.isprintable() for line in (out + err).split("\n"))
    assert widest(out + err) <= 80


def test_labels_stay_text(labelled):
    assert LABELS[2] in command("sql", labelled, "SELECT name FROM device_events").out
    assert [row["name"] for row in as_json("ops", labelled)["rows"][:-1]] == LABELS
    in_csv = [row["name"] for row in as_csv("ops", labelled)[:-1]]
    assert in_csv == [*LABELS[:3], "'=SUM(1,2)", "'@x", "'+1", *LABELS[6:]]


@pytest.mark.parametrize("printed_as", ["text", "json", "csv"])
def test_sql_shows_values_of_any_type(printed_as, trace):
    query = """
        SELECT 1 AS a, 2 AS a, 1.5, 'nan'::DOUBLE, 2::HUGEINT ** 80, [1, NULL], {'b': 1}, MAP {1: 2}, MAP {[1]: 2},
               MAP {true: 2}, 'x'::BLOB, DATE '2026-01-02', INTERVAL 1 DAY, uuid(), NULL, make_timestamp_ns(start_ns),
               to_timestamp(start_ns / 1e9)
        FROM steps LIMIT 1
    """
    status, out, err = command("sql", trace, query, "--format", printed_as)
    assert status == 0, err
    assert "2026-01-02" in out
    if printed_as == "json":
        assert len(json.loads(out, parse_constant=pytest.fail)["rows"][0]) == 17


@pytest.mark.parametrize("query", ["SHOW TABLES", "DESCRIBE events", "FROM steps;", "SUMMARIZE steps", "FROM windows"])
def test_sql_accepts_any_statement_that_reads(query, trace):
    status, out, _ = command("sql", trace, query)
    assert status == 0 and out and widest(out) <= 80


def test_sql_counts_the_rows_beyond_its_limit(trace):
    profile = stepscope.load(trace)
    result = profile.sql("SELECT range AS n FROM range(2_000_000) ORDER BY n DESC", limit=2)
    assert (result.rows, result.total_rows) == ([{"n": 1_999_999}, {"n": 1_999_998}], 2_000_000)
    assert profile.sql("SELECT step FROM steps", sort="step:desc", limit=1).rows == [{"step": 39}]
    assert profile.sql("SHOW TABLES", limit=1).total_rows == len(TABLES)


def test_sql_writes_nothing(trace, tmp_path):
    for query in (f"COPY steps TO '{tmp_path}/a.csv'", "DROP VIEW steps", "SELECT 1; DROP VIEW steps", ""):
        assert "one statement that reads" in refusal("sql", trace, query)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["explain", "TRACE"], "invalid choice"),
        (["ops"], "SOURCE"),
        (["ops", ""], "empty"),
        (["ops", "TRACE", "--format", "xml"], "xml"),
        (["ops", "TRACE", "--sort", "speed"], "self_cpu_ns"),
        (["ops", "TRACE", "--sort", "calls:up"], "calls:up"),
        (["ops", "TRACE", "--limit", "-1"], "limit"),
        (["ops", "TRACE", "--rank", "all"], "--rank"),
        (["summary", "TRACE", "--sort", "calls"], "--sort"),
        (["sql", "TRACE", "SELEC 1"], "syntax error"),
        (["sql", "TRACE", "FROM kernel"], "device_events"),
        (["sql", "TRACE", "SELECT name::INT FROM events"], "convert"),
        (["export", "TRACE"], "--output"),
    ],
    ids=str,
)
def test_bad_usage_gives_one_line(arguments, cause, trace):
    assert cause in refusal(*(trace if each == "TRACE" else each for each in arguments))


def test_a_result_in_python_prints_as_its_command_and_can_be_pickled(trace):
    result = stepscope.load(trace).device()
    assert str(result) == "".join(command("device", trace)[1:]).rstrip()
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert not hasattr(result, "kernels")


def test_printing_any_result_works(trace, tmp_path):
    assert "out.json" in str(stepscope.load(trace).export(tmp_path / "out.json"))


@pytest.mark.parametrize("printed_as", ["text", "json"])
def test_a_closed_pipe_is_no_error(printed_as, trace):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*support.STEPSCOPE, "steps", trace, "--format", printed_as]
    finished = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert finished.returncode == 0 and all(line.startswith(b"Note") for line in finished.stderr.splitlines())


def test_a_terminal_without_unicode(labelled):
    finished = support.stepscope("summary", labelled, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 0 and "###" in finished.stdout


def test_a_terminal_sees_progress_that_is_then_erased(tmp_path):
    path = write(tmp_path / "trace.json", [annotation("ProfilerStep#0", 0, 10)])
    ours, theirs = pty.openpty()
    subprocess.run([*support.STEPSCOPE, "steps", path], stdout=subprocess.DEVNULL, stderr=theirs, timeout=120)
    os.close(theirs)
    shown = os.read(ours, 4096)
    os.close(ours)
    assert b"Linking" in shown and shown.endswith(b"\r\x1b[K")


def test_reading_imports_no_torch(tmp_path):
    program = f"""
import sys
from stepscope.cli.main import main
for name in {("summary", *TABLE_COMMANDS)}:
    assert main([name, "trace.json"]) == 0
assert main(["export", "trace.json", "-o", "out.json"]) == 0
assert "torch" not in sys.modules
"""
    write(tmp_path / "trace.json", training())
    finished = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, timeout=120)
    assert finished.returncode == 0, finished.stderr


def test_an_option_after_the_program_is_pointed_out(tmp_path):
    status, _, err = command("tune", tmp_path / "absent.py", "--patch=my.patch", "--output", "x", "--epochs", "1")
    assert status == 2 and err.startswith("stepscope: --patch goes to your program") and err.count("\n") == 2
