"""Comparisons of made traces, whose answers are worked by hand, and mistakes in asking for them."""

import csv
import io
import json
import os
import subprocess

import pytest

import stepscope
from diff.made_runs import made
from reading.made_traces import US, op, write
from reading.terminal import command, refusal, widest
from stepscope.analyses.diff.runs import LineFigures, RunFigures, align_names, paired_names
from support import STEPSCOPE, warning_counts


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three runs a side. Those after have a layer that idles for 20% of a step, on a machine that is 10% slower."""
    folder = tmp_path_factory.mktemp("sides")
    for number, speed in enumerate((0.8, 1, 1.2)):
        made(folder / "before" / str(number) / "trace.json", speed=speed)
        made(folder / "after" / str(number) / "trace.json", speed=1.1 * speed, idle=300)
    return folder


@pytest.fixture(scope="module")
def plain(folder):
    return stepscope.load(folder / "before" / "1")


def by_name(rows):
    return {row["name"]: row for row in rows}


def test_a_layer_that_idles_is_named_through_drift(folder):
    status, out, err = command("diff", folder / "before", folder / "after", "--fail-above", "5%", "--format", "json")
    result = json.loads(out)
    assert (status, err, result["verdict"], result["gate"]["status"]) == (1, "", "slower", "failed")
    assert (result["before"]["runs"], result["before"]["steps"], result["before"]["step_mean_ns"]) == (3, 18, 1500 * US)
    assert [result[key] for key in ("measured_change", "rest_change", "change")] == pytest.approx([0.32, 0.1, 0.2])
    assert 0.15 < result["change_low"] < 0.2 < result["change_high"] == pytest.approx(result["measured_change"])
    assert result["change_ns"] == 300 * US
    causes = {table: row["name"] for table, row in result["causes"].items() if row}
    assert causes == {"phases": "forward", "modules": "Net_0.Layer_1"}
    layer = result["modules"][0]
    assert (layer["before_ns"], layer["after_ns"]) == (300 * US, 660 * US)
    assert layer["excess_ns"] == pytest.approx(330 * US, rel=0.01)
    assert [row["stands_out"] for row in result["modules"]] == [True, False, False]
    assert sum(row["change_ns"] for row in result["phases"]) == 480 * US
    assert result["comparable"] and result["memory"]["peak"]["change_bytes"] is None


def test_an_estimate_whose_interval_was_not_narrowed_can_be_printed(folder):
    """Parts that scatter more than the steps do move the estimate, and leave `rest_change` null."""
    result = stepscope.diff(folder / "before", folder / "after", limit=1)
    result["rest_change"] = None
    assert str(result).startswith("Slower: +20.0%") and "put down" not in str(result)


def test_the_gate_is_on_the_low_end_of_the_interval(folder):
    sides = ["--before", *(folder / "before").iterdir(), "--after", *(folder / "after").iterdir()]
    status, out, err = command("diff", *sides, "--fail-above", "19", "--limit", "1")
    caution, out = out.split("\n\n", 1)
    assert (status, err) == (0, "") and "cannot be ruled out" in " ".join(caution.split())
    assert out.startswith("Slower: +20.0%, or +300 us a step") and "Look at: forward; Net_0.Layer_1" in out
    assert "Layer_2" not in out and "2 more; --limit 3 shows all." in out and widest(out + err) <= 80


def test_the_reverse_is_faster_and_passes_as_csv(folder):
    status, out, _ = command("diff", folder / "after", folder / "before", "--fail-above", "0%", "--format", "csv")
    step, gate, phase, *_ = csv.DictReader(io.StringIO(out))
    assert (status, step["status"], step["before_ns"], gate["status"]) == (0, "faster", "1980000", "passed")
    assert (phase["section"], phase["name"], phase["change_ns"]) == ("phases", "forward", "-405000")


def test_a_failed_gate_survives_a_closed_pipe(plain, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ["diff", plain.source, made(tmp_path / "slow.json", speed=2), "--fail-above", "5%"]
    finished = subprocess.run([*STEPSCOPE, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True, timeout=60)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (1, "")


def test_operators_come_and_go_and_kernels_slow(tmp_path):
    before = made(tmp_path / "a.json", extra=[("aten::relu", 20)], kernel_us=(50, 50, 50))
    after = made(
        tmp_path / "b.json", steps=4, extra=[("aten::erf", 100)] * 2 + [("aten::mm", 10)], kernel_us=(50, 50, 150)
    )
    result = stepscope.load(before).diff(after)
    ops = {name: (row["status"], row["before_calls"], row["after_calls"]) for name, row in by_name(result.ops).items()}
    assert [ops[f"aten::{name}"] for name in ("relu", "erf", "mm")] == [("gone", 1, 0), ("new", 0, 2), ("both", 3, 4)]
    assert (result.ops[0]["name"], result.ops[0]["change_ns"]) == ("aten::erf", 200 * US)
    assert [(row["name"], row["before_ns"], row["after_ns"]) for row in result.device_ops] == [
        ("aten::mm", 150 * US, 250 * US)
    ]
    assert (result.device_modules[0]["path"], result.device_modules[0]["change_ns"]) == ("Layer_2", 100 * US)


def test_a_uniform_slowdown_blames_no_part(plain, tmp_path):
    result = plain.diff([made(tmp_path / "slow.json", speed=2)], fail_above=0.05)
    assert (result.change, result.gate["status"]) == (pytest.approx(1), "failed")
    assert not any(result.causes.values()) and "No part stands out" in str(result)


@pytest.mark.slow
def test_a_rare_cost_moves_the_mean_and_says_so(tmp_path):
    before, after = (
        [made(tmp_path / f"{saves}-{number}.json", last_saves=saves) for number in range(3)] for saves in (0, 90_000)
    )
    result = stepscope.diff(before, after)
    assert (result.after["step_ns"], result.after["step_mean_ns"]) == (1500 * US, 16_500 * US)
    assert result.causes["phases"]["name"] == "other" and "few_steps_changed" in warning_counts(result)


def test_a_change_in_all_parts_is_put_down_to_the_machine_only_if_the_work_is_the_same(plain, tmp_path):
    same, larger = (str(plain.diff(made(tmp_path / f"{batch}.json", speed=2, batch=batch))) for batch in (8, 16))
    assert same.startswith("Slower") and "A machine that changed its speed" in same and "differ in input" not in same
    assert "\n\nSlower" in larger and "A machine" not in larger and "differ in input" in larger


@pytest.mark.slow
def test_a_folder_of_ranks_is_one_run(plain, tmp_path):
    for rank in (0, 1):
        made(tmp_path / f"{rank}.json", speed=1 + rank, batch=16, distributedInfo={"rank": rank, "world_size": 2})
    both, first = plain.diff(tmp_path), plain.diff(tmp_path, rank=0)
    assert (both.after["runs"], both.after["steps"], both.after["step_mean_ns"]) == (1, 6, 2250 * US)
    assert by_name(both.ops)["aten::mm"]["after_calls"] == 3
    assert (first.change, first.verdict) == (0, "no_change")
    assert warning_counts(both).keys() == {"different_ranks", "different_shapes"} and not both.comparable
    assert "ranks_as_runs" in warning_counts(plain.diff(tmp_path.glob("*.json")))
    assert "has no rank 1" in refusal("diff", plain.source, tmp_path, "--rank", "1")


def test_one_step_gives_figures_and_no_verdict(plain, tmp_path):
    one = made(tmp_path / "one.json", steps=1, idle=3000)
    status, out, err = command("diff", plain.source, one, "--fail-above", "5%", "--format", "json")
    result = json.loads(out)
    assert (status, result["verdict"], result["change_low"]) == (2, "unknown", None)
    assert err.startswith("stepscope: --fail-above cannot be judged") and err.count("\n") == 1
    assert result["phases"][0]["change_ns"] == 3000 * US and "too_few_steps" in warning_counts(result)


def test_without_steps_totals_are_compared(plain, tmp_path):
    stepless = write(tmp_path / "flat.json", [op("aten::mm", 0, 500)])
    result = plain.diff(stepless, fail_above="5%")
    product = by_name(result.ops)["aten::mm"]
    assert (product["before_ns"], product["after_ns"], product["before_calls"]) == (4500 * US, 500 * US, 18)
    assert (result.per_step, result.gate["status"], result.after["step_ns"]) == (False, "not_judged", None)
    assert {"no_steps", "no_modules_to_compare"} <= warning_counts(result).keys()
    assert "\n\nCannot tell" in str(result)
    assert warning_counts(plain.diff([stepless, plain])) == {"run_left_out": 1}


def test_a_function_is_followed_into_the_cell_that_defined_it_again():
    def run(*places):
        return RunFigures(lines=[LineFigures(file, function, 1, 0) for file, function in places])

    before = run(("In[1]", "forward"), ("In[2]", "load"), ("In[2]", "collate"), ("In[3]", "<module>"))
    after = run(("In[1]", "forward"), ("In[7]", "load"), ("In[2]", "collate"), ("In[8]", "<module>"))
    assert align_names([before], [after])[0].lines == after.lines


def test_files_are_matched_across_checkouts():
    before = {"/a/net/util.py", "/a/data/util.py", "/a/old.py", "/lib/same.py"}
    after = {"/b/net/util.py", "/b/data/util.py", "/b/new.py", "/lib/same.py"}
    moved = {"/a/net/util.py": "/b/net/util.py", "/a/data/util.py": "/b/data/util.py"}
    assert paired_names(before, after) == moved | {"/a/old.py": "/b/new.py"}
    assert paired_names(before, after | {"/b/other.py"}) == moved


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("A", "name two sides"),
        ("A A A", "name two sides"),
        ("A --after A", "name two sides"),
        ("A missing", "no such file"),
        ("A EMPTY", "the folder is empty"),
        ("--before A A --after A", "named twice"),
        ("A A --limit -1", "0 or more"),
        ("A A --fail-above fast", "such as 5%"),
        ("A A --fail-above nan%", "such as 5%"),
        ("A A --fail-above=-5%", "such as 5%"),
        ("A A --fail-above 0.05", "write 0.05% or 5%"),
    ],
)
def test_mistakes_get_one_line(plain, tmp_path, arguments, cause):
    places = {"A": plain.source, "EMPTY": tmp_path}
    assert cause in refusal("diff", *(places.get(word, word) for word in arguments.split()))


@pytest.mark.parametrize(
    ("after", "options", "cause"), [([], {}, "no runs"), (3, {}, "not int"), ("x", {"fail_above": 5}, "ambiguous")]
)
def test_mistakes_in_python_raise(plain, after, options, cause):
    with pytest.raises(stepscope.StepscopeError, match=cause):
        plain.diff(after, **options)
