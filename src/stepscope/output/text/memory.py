"""Memory as text: the peak and its course, growth, running out, and the columns of each table."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any

from stepscope.analyses.memory.history import (
    BlockRow,
    CategoryRow,
    Fragmentation,
    InModule,
    MemoryFlows,
    ModuleMemoryRow,
    OwnerRow,
    PeakSite,
    RangeMemoryRow,
    TimelinePoint,
    levels_by_category,
)
from stepscope.analyses.memory.leaks import Leak
from stepscope.analyses.memory.out_of_memory import LastSample, OutOfMemory
from stepscope.analyses.memory.usage import MemoryOverview, MemoryResult
from stepscope.contract.results import Located
from stepscope.contract.units import UNKNOWN, counted, duration, location, module_name, percent, size
from stepscope.output.document import BLANK, BLOCKS, Document, Paragraph, TextColumn, TextTable
from stepscope.output.text.tables import table_text

_CHART_CELLS = 44
_SHOWN_AT_FAILURE = 5


def memory_text(result: MemoryResult[Any]) -> Document:
    yield from trouble_text(result)
    if result["peak_bytes"] is not None:
        yield Paragraph(headline(result), "bold", indent="  ")
        if text := allocator_sentences(result):
            yield Paragraph(text)
        if result["by"] in ("owner", "time"):
            yield BLANK
            yield _course_table(result)
        yield BLANK
    yield from table_text(result, _columns(result))


def _columns(result: MemoryResult[Any]) -> list[TextColumn]:
    layouts: dict[str, Callable[[list[Any]], list[TextColumn]]] = {
        "owner": _owner_columns,
        "category": _category_columns,
        "block": _owner_columns,
        "operator": _range_columns,
        "module": _module_columns,
        "annotation": _range_columns,
        "time": _timeline_columns,
    }
    return layouts[result["by"]](result["rows"])


def headline(memory: MemoryOverview) -> str:
    site = memory["reached"]
    return f"Peak: {_peak(memory)}{_when_and_where(site, site['phase'], site['operator']) if site else ''}."


def peak_sentence(memory: MemoryOverview) -> str:
    step = memory["reached"]["step"] if memory["reached"] else None
    subject = "Tensors" if step is None else f"In step {step}, tensors"
    return f"{subject} reach {_peak(memory)}: {_shares(memory['categories'] or {})}."


def allocator_sentences(memory: MemoryOverview) -> str:
    return " ".join(_allocator_facts(memory["reserved_bytes"], memory["capacity_bytes"], memory["fragmentation"]))


def trouble_text(memory: MemoryOverview) -> Document:
    """Tell of a failed allocation, a kill and growth, with an empty line after each."""
    if failure := memory["out_of_memory"]:
        yield from _failure_text(failure)
        yield BLANK
    if sample := memory["last_sample"]:
        yield Paragraph(_last_sample_sentence(sample), "bold red")
        yield BLANK
    for sentence in _growth_sentences(memory["growth"]):
        yield Paragraph(sentence, "bold yellow")
        yield BLANK


def trouble_sentences(memory: MemoryOverview) -> list[str]:
    """Return the sentences of `trouble_text` without its table, for the report."""
    return [block.text for block in trouble_text(memory) if isinstance(block, Paragraph) and block.text]


def module_of(row: InModule) -> str:
    return module_name(row["model"], row["module"], None) if row["model"] and row["module"] is not None else ""


def _line_of(row: Located) -> str:
    return location(row["file"], row["line"], row["function"]) if row["file"] else ""


def _on_device(device: int | None) -> str:
    return " on the host" if device is None else f" on GPU {device}"


def _of_rank(rank: int | None) -> str:
    return f" of rank {rank}" if rank else ""


def _peak(memory: MemoryOverview) -> str:
    at_least = "" if memory["is_whole"] or memory["reserved_bytes"] else "at least "
    # An exported timeline names no device.
    device = "" if memory["source"] == "timeline" else _on_device(memory["device"])
    return f"{at_least}{size(memory['peak_bytes'])}{device}{_of_rank(memory['rank'])}"


def _when_and_where(site: PeakSite | OutOfMemory, phase: str | None = None, operator: str | None = None) -> str:
    when = [None if phase == "other" else phase, None if site["step"] is None else f"step {site['step']}"]
    text = f", in {' of '.join(filter(None, when))}" if any(when) else ""
    where = ", ".join(filter(None, (operator, module_of(site), _line_of(site))))
    return f"{text} ({where})" if where else text


def _shares(categories: dict[str, int]) -> str:
    whole, largest_first = sum(categories.values()), sorted(categories.items(), key=lambda each: -each[1])
    shares = [f"{name} {percent(part, whole)}" for name, part in largest_first if part > whole / 200]
    return ", ".join(shares) or "nothing"


def _allocator_facts(reserved_bytes: int | None, capacity_bytes: int | None, gaps: Fragmentation | None) -> list[str]:
    sentences = []
    if reserved_bytes:
        of_device = f" of the device's {size(capacity_bytes)}" if capacity_bytes else ""
        sentences.append(f"The allocator then held {size(reserved_bytes)}{of_device}.")
    if gaps:
        sentences.append(
            f"At the snapshot, {size(gaps['stranded_bytes'])} ({percent(gaps['share'])} of what it held) was stranded "
            f"between live blocks, {size(gaps['releasable_bytes'])} could be released, and the largest free block was "
            f"{size(gaps['largest_free_bytes'])}."
        )
    return sentences


def _failure_text(failure: OutOfMemory) -> Document:
    request = f"a request for {size(failure['requested_bytes'])}" if failure["requested_bytes"] else "a request"
    text = f"Out of memory{_on_device(failure['device'])}{_of_rank(failure['rank'])}: {request} failed"
    if "DataLoader worker" in (failure["message"] or ""):
        yield Paragraph(f"{text} in a DataLoader worker, whose tensors are not seen.", "bold red")
        return
    text += f"{_when_and_where(failure)}."
    if failure["is_fatal"] is False:
        times = f" It happened {failure['count']:,} times." if failure["count"] > 1 else ""
        yield Paragraph(f"{text} The program went on.{times}", "yellow")
        return
    facts = []
    if failure["largest"]:
        facts.append(f"Alive then: {size(failure['alive_bytes'])}, {_shares(failure['categories'] or {})}.")
    if failure["resident_bytes"] and failure["device"] is None:
        facts.append(f"The process held {size(failure['resident_bytes'])} in all.")
    facts += _allocator_facts(failure["reserved_bytes"], None, failure["fragmentation"])
    yield Paragraph(text, "bold red")
    yield Paragraph(" ".join(facts))
    if failure["largest"]:
        yield TextTable(_owner_columns(failure["largest"][:_SHOWN_AT_FAILURE]))


def _last_sample_sentence(sample: LastSample) -> str:
    who = f"Rank {sample['rank']}" if sample["rank"] else "The process"
    was_killed = sample["ending"] in ("killed by SIGKILL", "exit status 137")
    fate = "was killed, which is what the system does when memory runs out" if was_killed else "ended abruptly"
    sizes = {"resident": sample["resident_bytes"], "allocated on the GPU": sample["device_allocated_bytes"]}
    held = " and ".join(f"{size(amount)} {name}" for name, amount in sizes.items() if amount is not None)
    return f"{who} {fate}. Its last sample, after {duration(sample['elapsed_ns'])}, had {held}."


def _growth_sentences(growth: list[Leak]) -> list[str]:
    """Describe the fastest leak on a GPU, and the fastest on a host."""
    sentences = []
    for where, on_gpu in (("GPU", True), ("Host", False)):
        if leaks := [leak for leak in growth if (leak["measure"] == "device") == on_gpu]:
            leak, *others = leaks
            text = f"{where} memory{_of_rank(leak['rank'])} grows by {size(leak['bytes_per_step'])} a step, "
            text += f"and has for {counted(leak['steps'], 'step')}. {_leak_cause(leak)}"
            sentences.append(f"{text} It grows on {counted(len(others), 'other rank')} too." if others else text)
    return sentences


def _leak_cause(leak: Leak) -> str:
    line = _line_of(leak)
    if not line and leak["was_examined"]:
        return "No tensor or container accounts for it; it may be a library's cache, or happen in few steps."
    if not line:
        return "No steps were profiled to find the line."
    if leak["holder"] == "graph":
        return f"{line} ties each step's autograd graph to the last one's; use .item() or .detach() there."
    if leak["holder"] is None:
        return f"What {line} allocates is kept."
    text = f"{line} keeps adding to a {leak['holder']}"
    if leak["has_graph"]:
        return f"{text}, and each tensor brings its autograd graph; use .item() or .detach() there."
    allocator = _line_of(leak["allocated_at"][0]) if leak["allocated_at"] else ""
    return f"{text} what {allocator} allocates." if allocator not in ("", line) else f"{text}."


def _course_table(result: MemoryResult[Any]) -> TextTable:
    """Each category has a row, with its size at the peak and a sparkline over time."""
    points = result["timeline"]
    times = [point["time_ns"] for point in points]
    span = times[-1] - times[0]
    cuts = [0, *(bisect_right(times, times[0] + span * cell // _CHART_CELLS) for cell in range(1, _CHART_CELLS + 1))]

    def sparkline(sizes: list[int]) -> str:
        """Each cell shows the highest level of its stretch, against the row's own highest."""
        cells = [max(sizes[max(first - 1, 0) : stop]) for first, stop in pairwise(cuts)]
        return "".join(BLOCKS[-(-level * (len(BLOCKS) - 1) // (max(cells) or 1))] for level in cells)

    levels = levels_by_category(points) | {"all": [point["allocated_bytes"] for point in points]}
    at_peak = (result["categories"] or {}) | {"all": result["peak_bytes"]}
    table = [
        TextColumn("Category", list(levels), is_text=True),
        TextColumn("At the peak", [size(at_peak[name]) for name in levels]),
        TextColumn("Share", [percent(at_peak[name], result["peak_bytes"]) for name in levels]),
    ]
    if span:
        sparklines = list(map(sparkline, levels.values()))
        table.append(TextColumn(f"Over {duration(span)}, each to its own scale", sparklines, True, "cyan"))
    return TextTable(table)


def _sizes(title: str, sizes: Sequence[int | None], is_optional: bool = False) -> list[TextColumn]:
    """Return a column of sizes, or none if they are all zero or unknown."""
    return [TextColumn(title, list(map(size, sizes)), is_optional=is_optional)] if any(sizes) else []


def _owner_columns(rows: Sequence[OwnerRow | BlockRow]) -> list[TextColumn]:
    # PureWindowsPath splits at either kind of slash, and a capture can come from any system.
    texts = {
        "Module": [row["module"] or row["model"] or "" for row in rows],
        "Line": [f"{PureWindowsPath(row['file']).name}:{row['line']}" if row["file"] else "" for row in rows],
        "Largest": [row["name"] or row["operator"] or "" for row in rows],
    }
    return [
        *_sizes("Alive", [row["bytes"] for row in rows]),
        TextColumn("Category", [row["category"] for row in rows], is_text=True),
        *(TextColumn(title, cells, is_text=True) for title, cells in texts.items() if any(cells)),
    ]


def _category_columns(rows: list[CategoryRow]) -> list[TextColumn]:
    return [
        TextColumn("Category", [row["category"] for row in rows], is_text=True),
        *_sizes("Alive", [row["bytes"] for row in rows]),
        TextColumn("Blocks", [f"{row['blocks']:,}" for row in rows]),
    ]


def _range_columns(rows: list[RangeMemoryRow]) -> list[TextColumn]:
    return [TextColumn("Name", [row["name"] for row in rows], is_text=True), *_flow_columns(rows)]


def _module_columns(rows: list[ModuleMemoryRow]) -> list[TextColumn]:
    names = TextColumn("Module", list(map(module_of, rows)), is_text=True)
    return [names, *_sizes("Holds at peak", [row["at_peak_bytes"] for row in rows]), *_flow_columns(rows)]


def _flow_columns(rows: Sequence[MemoryFlows]) -> list[TextColumn]:
    return [
        TextColumn("Calls", [UNKNOWN if row["calls"] is None else f"{row['calls']:,}" for row in rows]),
        *_sizes("Rise in a call", [row["peak_bytes"] for row in rows]),
        *_sizes("Allocated", [row["allocated_bytes"] for row in rows]),
        *_sizes("Net", [row["net_bytes"] for row in rows]),
    ]


def _timeline_columns(points: list[TimelinePoint]) -> list[TextColumn]:
    table = [TextColumn("Time", [duration(point["time_ns"] - points[0]["time_ns"]) for point in points])]
    table += _sizes("All", [point["allocated_bytes"] for point in points])
    for category, sizes in levels_by_category(points).items():
        table += _sizes(category.title()[:9], sizes, is_optional=True)
    return table + _sizes("Reserved", [point["reserved_bytes"] for point in points], is_optional=True)
