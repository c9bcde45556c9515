"""Computes xformers' figures for one window: its throughput, the rows of `ops.json`, and its page of memory.

Import this late, since it loads DuckDB into the job.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from stepscope.analyses.common import roofline
from stepscope.analyses.common.scope import Scope
from stepscope.analyses.memory.usage import memory_usage
from stepscope.analyses.utilisation import utilisation
from stepscope.capture.windows.window import ProfilerWindow
from stepscope.compat.scratch_database import PROCESS, scratch_database
from stepscope.contract.warnings import FLOPS_UNKNOWN, FUSED_KERNELS
from stepscope.costs.model import Family
from stepscope.ingest.formats.run.process import read_process
from stepscope.ingest.recording import Allocations, Recording, Spans
from stepscope.output.html.memory_page import memory_page
from stepscope.peaks.measuring import known_peak
from stepscope.peaks.peak import Peaks
from stepscope.peaks.selection import peaks_of
from stepscope.store.database import Database, Row

_WHOLE_WINDOW = Scope(None, 0, 0)
_GAPS = (FLOPS_UNKNOWN, FUSED_KERNELS)
_ROOT = "Global"
_SUMS = ("num", "time_ns", "flops", "bytes", "flops_ns", "inexact", "memory_ns", "moving_ns", "compute_ns", "rated_ns")


class WindowReport(NamedTuple):
    """What the analysis of a window adds to the summary."""

    entries: Mapping[str, str]
    lacks_peak: bool = False
    gaps: Sequence[str] = ()  # These messages say what the entries leave out.


Analysis = Callable[[Database, Peaks], WindowReport]


def analyse(recording: Recording, analysis: Analysis, on_a_gpu: bool) -> WindowReport:
    """Run an analysis on a window's tables, with the peaks that are known without measuring."""
    recording.frames, recording.allocations = Spans(), Allocations()  # The job waits, and no figure needs these.
    with scratch_database(recording) as (database, folder):
        return analysis(database, _known_peaks(folder, database, on_a_gpu))


def memory_html(window: ProfilerWindow) -> str | None:
    """Return the page of a memory window, or None if it recorded no allocation."""
    recording = read_process(window.folder, is_wanted=lambda entry: entry["window"] == window.number)
    if not (recording.memory and recording.memory.apart and recording.memory.apart.allocations):
        return None
    with scratch_database(recording) as (database, _):
        return memory_page(memory_usage(database, "owner", None))


def throughput(database: Database, peaks: Peaks, steps: int, total_ns: int) -> WindowReport:
    """Report how much a window's steps computed, and what share of the peak that was."""
    used = utilisation(database, _WHOLE_WINDOW, peaks)
    tflop_per_step = tflops = hfu = mfu = None
    if flops := used["flops_per_step"]:  # The whole window counts as one step here.
        tflop_per_step, tflops = flops / 1e12 / steps, flops / 1e12 * 1e9 / total_ns
    if flops and used["flops_per_second"] and used["hfu"] is not None and used["mfu"] is not None:
        # `utilisation` divides by the time from the first work to the last, but on a CPU the steps are longer.
        working = 1e9 * flops / used["flops_per_second"] / total_ns
        hfu, mfu = used["hfu"] * working, used["mfu"] * working
    entries = {
        "TFlop/step": format_figure(tflop_per_step, decimals=1, digits=3),
        "TFlops": format_figure(tflops, decimals=1, digits=3),
        "HFU": format_figure(hfu, decimals=3, digits=1),
        "MFU": format_figure(mfu, decimals=3, digits=1),
    }
    gaps = [each["message"] for each in used["warnings"] if each["code"] in _GAPS]
    return WindowReport(entries, lacks_peak=bool(used["matrix_flops_per_step"]) and not peaks.of, gaps=gaps)


def format_figure(value: float | None, decimals: int, digits: int) -> str:
    """Write a figure with xformers' decimals, or with as many as show `digits` of a value below 1."""
    if value is None:
        return "unknown"
    if 0 < value < 1:
        decimals = max(decimals, digits - 1 - math.floor(math.log10(value)))
    return f"{value:.{decimals}f}"


def slow_ops_rows(database: Database, peaks: Peaks) -> list[Row]:
    """Return the rows of `ops.json`: modules and then operators, each with the longest time first."""
    paths = _module_paths(database)
    by_module: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    by_operator: defaultdict[str, Counter[str]] = defaultdict(Counter)
    places: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for calls in _charged_calls(database, peaks) + _calls_without_a_formula(database):
        sums = {key: calls[key] for key in _SUMS if calls.get(key) is not None}
        path, operator = paths.get(calls["module"], (_ROOT,)), _operator_name(calls)
        for depth in range(len(path)):
            by_module[path[: depth + 1]].update(sums)
        by_operator[operator].update(sums)
        places[operator][".".join(path)] += calls["num"]
    rows = [_ops_row(sums, "module", list(path), name=path[-1]) for path, sums in by_module.items()]
    for operator, sums in by_operator.items():
        commonest, count = max(sorted(places[operator].items()), key=lambda place: place[1])
        rows.append(_ops_row(sums, "opname", f"{commonest} (x{count})", op=operator))
    return sorted(rows, key=lambda row: (row["agg"], -row["total_time_ms"], row["path"], row["op"]))


def _charged_calls(database: Database, peaks: Peaks) -> list[Row]:
    is_moving = f"memory_ns IS NOT NULL AND family NOT IN ('{Family.COLLECTIVE}', '{Family.TRANSFER}')"
    return database.rows(
        f"""
        SELECT module, name, CASE family WHEN '{Family.MATMUL}' THEN sizes END AS sizes,
               count(*) AS num, sum(time_ns) AS time_ns, sum(flops) AS flops, sum(bytes) AS bytes,
               sum(time_ns) FILTER (flops IS NOT NULL) AS flops_ns,
               count(*) FILTER (flops IS NULL OR assumed) AS inexact,
               sum(least(memory_ns, time_ns)) FILTER ({is_moving}) AS memory_ns,
               sum(time_ns) FILTER ({is_moving}) AS moving_ns,
               sum(least(compute_ns, time_ns)) FILTER (ideal_ns IS NOT NULL) AS compute_ns,
               sum(time_ns) FILTER (ideal_ns IS NOT NULL) AS rated_ns
        FROM {roofline.rated(peaks)} WHERE time_ns IS NOT NULL GROUP BY 1, 2, 3
        """
    )


def _calls_without_a_formula(database: Database) -> list[Row]:
    """These calls can be as slow as any. A kernel that no operator launched goes by its own name."""
    return database.rows(
        f"""
        SELECT spent.module, CASE WHEN kind != 'runtime' THEN events.name ELSE spent.name END AS name,
               count(DISTINCT coalesce(repeats, id)) + count(*) FILTER (id IS NULL) AS num,
               sum(spent_ns) AS time_ns, count(*) AS inexact
        FROM {roofline.spent(database)} spent LEFT JOIN events ON events.id = spent.event
        WHERE NOT (spent.flops_known OR spent.bytes_known) GROUP BY 1, 2
        """
    )


def _module_paths(database: Database) -> dict[int, tuple[str, ...]]:
    """xformers follows one model and leaves its name out of paths. We add the name if several models ran."""
    modules = database.rows("FROM modules")
    models = {row["model"] for row in modules if row["path"]}
    roots = {model: (_ROOT, model) if len(models) > 1 else (_ROOT,) for model in models}
    return {
        row["module"]: (*roots[row["model"]], *filter(None, row["path"].split(".")))
        for row in modules
        if row["model"] in models
    }


def _operator_name(calls: Row) -> str:
    name: str = calls["name"].removeprefix("aten::")
    sizes = json.loads(calls.get("sizes") or "{}")
    if not sizes.keys() >= set("MNK"):
        return name
    return f"{name}_{sizes.get('B', 1) * sizes['M']}x{sizes['N']}x{sizes['K']}"


def _ops_row(sums: Counter[str], agg: str, path: str | list[str], name: str = "", op: str = "") -> Row:
    """Make a row with xformers' keys. Each rate is over the calls for which it is known."""
    return {
        "is_exact_flop": not sums["inexact"],
        "total_flop_count": sums.get("flops"),
        "total_time_ms": sums["time_ns"] / 1e6,
        "total_io_bytes": sums.get("bytes"),
        "num": sums["num"],
        "Tflops": sums["flops"] / sums["flops_ns"] / 1e3 if sums["flops_ns"] else None,
        "mem_bound": sums["memory_ns"] / sums["moving_ns"] if sums["moving_ns"] else None,
        "compute_bound": sums["compute_ns"] / sums["rated_ns"] if sums["rated_ns"] else None,
        "agg": agg,
        "path": path,
        "name": name,
        "op": op,
    }


def _known_peaks(folder: Path, database: Database, on_a_gpu: bool) -> Peaks:
    peaks = peaks_of(folder, database, None)
    gpus = database.value("SELECT list(DISTINCT device) FROM device_events") or []
    unlisted = [gpu for gpu in gpus if (PROCESS, gpu) not in peaks.of and 0 <= gpu < torch.cuda.device_count()]
    # Where a GPU's work was not recorded, operators only took the time to launch it, and no peak applies.
    for device in unlisted if gpus or on_a_gpu else [None]:
        if peak := known_peak(device):
            peaks.of[PROCESS, device] = peak
    return peaks
