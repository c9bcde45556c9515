"""Results are what their types declare, and every warning is declared once."""

import ast
import io
import json
from typing import Annotated, NotRequired, TypedDict

import pytest

import stepscope
from bad_input import samples
from reference.json_keys import RESULTS, records_in
from results import keys_of, mismatches
from stepscope.contract import warnings
from stepscope.contract.results import TableResult
from stepscope.output.exports.results import write_json
from support import ROOT, TRACES, needs_traces

QUESTIONS = [
    ("summary", {"peak": "fp32=1T,bandwidth=1T"}),
    *((command, {}) for command in ("steps", "ops", "modules", "kernels", "lines", "device", "ranks", "compile")),
    ("ops", {"by_shape": True}),
    ("modules", {"by": "role"}),
    ("lines", {"libraries": True}),
    ("kernels", {"by_launch": True, "limit": 50}),
    *(("memory", {"by": by}) for by in ("owner", "category", "block", "operator", "module", "annotation", "time")),
]
PUBLIC = [
    "kineto/hta-sampled-2rank",
    "nsys/cs336-ihor.sqlite",
    "memory/cs336-magma-2026.pickle",
    "mxnet/data-copy.json",
]


def assert_as_declared(command, result):
    write_json(written := io.StringIO(), result)
    assert mismatches(json.loads(written.getvalue()), RESULTS[command], command) == []
    assert [each["code"] for each in result["warnings"] if not warnings.declaration_of(each["code"])] == []


def assert_every_answer_is_as_declared(profile):
    for command, options in QUESTIONS:
        assert_as_declared(command, getattr(profile, command)(**options))


@pytest.mark.parametrize("run", ["released/format-1/two_ranks", "released/format-1/in_python", "fixtures/demo-on-h200"])
@pytest.mark.slow(keep=1)
def test_a_runs_results_are_as_declared(run):
    profile = stepscope.load(ROOT / "tests" / run)
    assert_every_answer_is_as_declared(profile)
    assert_as_declared("whatif", profile.whatif(remove="phase=forward"))
    assert_as_declared("diff", profile.diff(ROOT / "tests" / "fixtures" / "demo-on-h200", fail_above="5%"))


@needs_traces
@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.slow
def test_a_public_captures_results_are_as_declared(name):
    assert_every_answer_is_as_declared(stepscope.load(TRACES / name))


def test_stalls_and_failures_are_as_declared(tmp_path):
    assert_every_answer_is_as_declared(stepscope.load(samples.sample("run", tmp_path)))


def test_a_result_that_differs_from_its_type_is_noticed():
    class Row(TypedDict):
        time_ns: Annotated[int, "A time"]
        name: NotRequired[str | None]

    class Result(TableResult[Row]):
        pass

    rows = [{"time_ns": 1, "name": None}, {"time_ns": 1.5}, {"time": 1}]
    assert mismatches({"columns": [], "rows": rows}, Result) == [
        ".warnings is missing",
        ".rows[].time_ns is float, not int",
        ".rows[].time is not declared",
        ".rows[].time_ns is missing",
    ]


def test_every_key_says_what_it_means():
    def undescribed(kind):
        yield from [] if getattr(kind, "__origin__", kind).__doc__ else [kind.__name__]
        for name, key in keys_of(kind).items():
            yield from [] if key.meaning else [f"{kind.__name__}.{name}"]
            for inner in records_in(key.type):
                yield from undescribed(inner)

    assert {each for kind in RESULTS.values() for each in undescribed(kind)} == set()


def test_every_declared_warning_is_raised_somewhere():
    names = {name for name, value in vars(warnings).items() if isinstance(value, str) and value in warnings.DECLARED}
    others = (file for file in (ROOT / "src").rglob("*.py") if not file.samefile(warnings.__file__))
    nodes = [node for file in others for node in ast.walk(ast.parse(file.read_text()))]
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    assert len(names) == len(warnings.DECLARED) and names - used == set()
