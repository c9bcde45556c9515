"""What a release stored opens whole. The expected values are those of the programs that were recorded."""

import gzip
import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

import stepscope
from stepscope.contract.layout import FORMAT_VERSION
from support import ROOT, warning_counts

RELEASED = ROOT / "tests" / "released"
MS = 1_000_000
LOSS = re.compile("truncated|unfinished|damaged|unreadable|lost|unmatched_(begins|ends)")
READER = """
import sys, stepscope
sys.addaudithook(lambda event, arguments: event == "open" and print(arguments[0]))
stepscope.load(sys.argv[1]).summary()
"""

pytestmark = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


def copy_of(name, version, tmp_path, with_tables=False):
    left_out = shutil.ignore_patterns(*["tables"] * (not with_tables))
    return shutil.copytree(RELEASED / f"format-{version}" / name, tmp_path / name, ignore=left_out)


def line_of(program, marker):
    lines = (RELEASED / f"{program}.py").read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"# {marker}"))


def values(profile, query):
    return [tuple(row.values()) for row in profile.sql(query).rows]


@pytest.mark.parametrize("with_tables", [True, False])
def test_a_run_of_two_ranks(version, with_tables, tmp_path):
    run = copy_of("two_ranks", version, tmp_path, with_tables)
    profile = stepscope.load(run)
    summary = profile.summary()
    assert not any(map(LOSS.search, warning_counts(summary)))
    assert values(profile, "SELECT rank, count(*) FROM steps GROUP BY 1 ORDER BY 1") == [(0, 80), (1, 80)]
    assert values(profile, "SELECT name, count(*) FROM annotations GROUP BY 1 ORDER BY 1") == [
        ("done", 2),
        ("loss", 160),
    ]
    assert values(profile, "SELECT sum(value) FROM counters") == [(2 * sum(range(80)),)]
    assert values(profile, "SELECT count(DISTINCT (rank, worker)) FROM samples WHERE worker IS NOT NULL") == [(2,)]

    late = summary.ranks["late"]
    assert (summary.ranks["straggler"], late["line"]) == (1, line_of("two_ranks", "late"))
    assert late["line_ns"] == pytest.approx(40 * MS, rel=0.2)
    assert [leak["bytes_per_step"] for leak in summary.memory["growth"]] == [pytest.approx(1 << 20, rel=0.05)] * 2
    assert summary.memory["categories"]["parameters"] == 4 * (8 * 16 + 16 + 16 * 2 + 2)
    assert summary.peaks[0]["source"] == "measured"

    (stall,) = [each for each in summary.stalls if each["step"] == 16]
    assert (stall["rank"], stall["line"]) == (1, line_of("two_ranks", "stall"))
    assert operators(stepscope.load(run, stall=16))["aten::addmm"]["calls"] == 2 * 2  # layers and ranks
    assert operators(stepscope.load(run, trigger=1))["aten::addmm"]["calls"] == 2 * 2

    timed = [trace for trace in run.glob("processes/*/*.trace.json.gz") if not trace.name.startswith("window-1.")]
    in_files = Counter(event["name"] for trace in timed for event in events_of(trace))
    sorts = operators(profile)["aten::sort"]
    assert operators(profile)["aten::addmm"]["calls"] == in_files["aten::addmm"] == 2 * 2 * (3 + 1)
    assert (sorts["calls"], sorts["flops"]) == (8, 8 * 1000)  # by the program's own formula
    assert {"module.0", "module.2"} < {row["path"] for row in profile.modules().rows}


def events_of(trace):
    return json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]


def operators(profile):
    return {row["name"]: row for row in profile.ops().rows}


def test_a_profile_made_in_python(version, tmp_path):
    summary = stepscope.load(copy_of("in_python", version, tmp_path)).summary(peak="fp32=1T,bandwidth=1T")
    assert not any(map(LOSS.search, warning_counts(summary)))
    assert {kind["kind"]: kind["steps"] for kind in summary.kinds} == {"prefill": 1, "decode": 19}
    assert 100 * MS <= summary.user_paused_ns < 110 * MS
    failure = summary.memory["out_of_memory"]
    assert (failure["requested_bytes"], failure["line"]) == (4 << 50, line_of("in_python", "fails"))
    assert summary.memory["categories"]["parameters"] > 4 * 4000 * 8


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", ["two_ranks", "in_python"])
def test_no_record_of_a_process_is_left_unread(version, name, tmp_path):
    run = copy_of(name, version, tmp_path)
    opened = subprocess.check_output([sys.executable, "-c", READER, run], text=True, timeout=120).splitlines()
    # Execution graphs are for other tools.
    records = {str(file) for file in run.glob("processes/**/*.*") if not file.name.endswith(".graph.json")}
    assert records and sorted(records - set(opened)) == []
