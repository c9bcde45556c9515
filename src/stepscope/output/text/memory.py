"""Memory in words: the peak and its course, growth, and running out."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise
from pathlib import PureWindowsPath  # which splits at either kind of slash

from stepscope.analyses.table import Data
from stepscope.contract.units import UNKNOWN, counted, duration, location, module_name, percent, size
from stepscope.output.document import BLANK, BLOCKS, Document, Paragraph, TextColumn, TextTable
from stepscope.store.database import Row
from stepscope.store.schema import CATEGORIES

_CHART_CELLS = 44
_SHOWN_AT_FAILURE = 5


def overview_text(data: Data) -> Document:
    """What stands above the table."""
    yield from trouble_text(data)
    if data["peak_bytes"] is None:
        return
    yield Paragraph(headline(data), "bold", indent="  ")
    if text := reserved_text(data):
        yield Paragraph(text)
    if data["by"] in ("owner", "time"):
        yield BLANK
        yield from _categories_text(data)
    yield BLANK


def headline(data: Data) -> str:
    return f"Peak: {_peak_text(data)}{_reached_text(data['reached'])}."


def peak_sentence(data: Data) -> str:
    step = data["reached"]["step"]
    subject = "Tensors" if step is None else f"In step {step}, tensors"
    return f"{subject} reach {_peak_text(data)}: {_shares(data['categories'])}."


def trouble_text(data: Data) -> Document:
    """A failed allocation, a kill, and growth, each followed by an empty line."""
    if failure := data["out_of_memory"]:
        yield from _failure_text(failure)
        yield BLANK
    if sample := data["last_sample"]:
        yield Paragraph(_last_sample_text(sample), "bold red")
        yield BLANK
    for on_gpu in (True, False):
        if leaks := [leak for leak in data["growth"] if (leak["measure"] == "device") == on_gpu]:
            others = f" It grows on {counted(len(leaks) - 1, 'other rank')} too." * (len(leaks) > 1)
            yield Paragraph(_leak_text(leaks[0]) + others, "bold yellow")
            yield BLANK


def _place(row: Row) -> str:
    return "the host" if row["device"] is None else f"GPU {row['device']}"


def _peak_text(data: Data) -> str:
    text = ("" if data["is_whole"] or data["reserved_bytes"] else "at least ") + size(data["peak_bytes"])
    text += "" if data["source"] == "timeline" else f" on {_place(data)}"
    return text + (f" of rank {data['rank']}" if data["rank"] else "")


def _reached_text(reached: Row) -> str:
    phase, step = reached["phase"], reached["step"]
    when = [None if phase == "other" else phase, None if step is None else f"step {step}"]
    text = f", in {' of '.join(filter(None, when))}" if any(when) else ""
    where = ", ".join(filter(None, (reached["operator"], module_of(reached), line_of(reached))))
    return text + (f" ({where})" if where else "")


def _shares(categories: dict[str, int]) -> str:
    whole, largest_first = sum(categories.values()), sorted(categories.items(), key=lambda each: -each[1])
    return (
        ", ".join(f"{name} {percent(part, whole)}" for name, part in largest_first if part > whole / 200) or "nothing"
    )


def reserved_text(data: Data) -> str:
    sentences = []
    if data["reserved_bytes"]:
        of_device = f" of the device's {size(data['capacity_bytes'])}" if data.get("capacity_bytes") else ""
        sentences.append(f"The allocator then held {size(data['reserved_bytes'])}{of_device}.")
    if gaps := data["fragmentation"]:
        sentences.append(
            f"At the snapshot, {size(gaps['stranded_bytes'])} ({percent(gaps['share'])} of what it held) was stranded "
            f"between live blocks, {size(gaps['releasable_bytes'])} could be released, and the largest free block was "
            f"{size(gaps['largest_free_bytes'])}."
        )
    return " ".join(sentences)


def _categories_text(data: Data) -> Document:
    points, heights = data["timeline"], BLOCKS
    times = [point["time_ns"] for point in points]
    span = times[-1] - times[0]
    cuts = [0, *(bisect_right(times, times[0] + span * cell // _CHART_CELLS) for cell in range(1, _CHART_CELLS + 1))]

    def chart(key: str) -> str:
        """Each cell shows the highest level of its stretch, against the row's own highest."""
        levels = [max(point[key] for point in points[max(first - 1, 0) : stop]) for first, stop in pairwise(cuts)]
        return "".join(heights[-(-level * (len(heights) - 1) // (max(levels) or 1))] for level in levels)

    shown = {name: f"{name}_bytes" for name in CATEGORIES if any(point[f"{name}_bytes"] for point in points)}
    sizes = [*(data["categories"][name] for name in shown), data["peak_bytes"]]
    columns = [
        TextColumn("Category", [*shown, "all"], is_text=True),
        TextColumn("At the peak", list(map(size, sizes))),
        TextColumn("Share", [percent(each, data["peak_bytes"]) for each in sizes]),
    ]
    if span:
        charts = list(map(chart, (*shown.values(), "allocated_bytes")))
        columns.append(TextColumn(f"Over {duration(span)}, each to its own scale", charts, is_text=True, style="cyan"))
    yield TextTable(columns)


def _failure_text(failure: Row) -> Document:
    request = f"a request for {size(failure['requested_bytes'])}" if failure["requested_bytes"] else "a request"
    text = f"Out of memory on {_place(failure)}" + (f" of rank {failure['rank']}" if failure["rank"] else "")
    if "DataLoader worker" in (failure["message"] or ""):
        yield Paragraph(f"{text}: {request} failed in a DataLoader worker, whose tensors are not seen.", "bold red")
        return
    text += f": {request} failed{_reached_text(failure | {'phase': None, 'operator': None})}."
    if failure["is_fatal"] is False:
        times = f" It happened {failure['count']:,} times." if failure["count"] > 1 else ""
        yield Paragraph(f"{text} The program went on.{times}", "yellow")
        return
    yield Paragraph(text, "bold red")
    facts = (
        [f"Alive then: {size(failure['alive_bytes'])}, {_shares(failure['categories'])}."] if failure["largest"] else []
    )
    if failure["resident_bytes"] and failure["device"] is None:
        facts.append(f"The process held {size(failure['resident_bytes'])} in all.")
    yield Paragraph(" ".join([*facts, reserved_text(failure)]).strip())
    if failure["largest"]:
        yield TextTable(owner_columns(failure["largest"][:_SHOWN_AT_FAILURE]))


def _last_sample_text(sample: Row) -> str:
    who = f"Rank {sample['rank']}" if sample["rank"] else "The process"
    was_killed = sample["ending"] in ("killed by SIGKILL", "exit status 137")
    text = (
        f"{who} was killed, which is what the system does when memory runs out."
        if was_killed
        else f"{who} ended abruptly."
    )
    sizes = {"resident": sample["resident_bytes"], "allocated on the GPU": sample["device_allocated_bytes"]}
    held = " and ".join(f"{size(amount)} {name}" for name, amount in sizes.items() if amount is not None)
    return f"{text} Its last sample, after {duration(sample['elapsed_ns'])}, had {held}."


def _leak_text(leak: Row) -> str:
    text = f"{'GPU' if leak['measure'] == 'device' else 'Host'} memory" + (
        f" of rank {leak['rank']}" if leak["rank"] else ""
    )
    text += f" grows by {size(leak['bytes_per_step'])} a step, and has for {counted(leak['steps'], 'step')}. "
    if not leak["file"]:
        unexplained = "No tensor or container accounts for it; it may be a library's cache, or happen in few steps."
        return text + (unexplained if leak["was_examined"] else "No window has looked for the cause.")
    if leak["holder"] == "graph":
        return (
            f"{text}{line_of(leak)} ties each step's autograd graph to the last one's; use .item() or .detach() there."
        )
    if leak["holder"] is None:
        return f"{text}What {line_of(leak)} allocates is kept."
    text += f"{line_of(leak)} keeps adding to a {leak['holder']}"
    if leak["has_graph"]:
        return f"{text}, and each tensor brings its autograd graph; use .item() or .detach() there."
    makers = [line_of(each) for each in leak["allocated_at"][:1] if each["file"] and line_of(each) != line_of(leak)]
    return text + "".join(f" what {maker} allocates" for maker in makers) + "."


# MERGED The columns of each table of `memory`.


def line_of(row: Row) -> str:
    return location(row["file"], row["line"], row["function"]) if row["file"] else ""


def module_of(row: Row) -> str:
    return "" if row["module"] is None else module_name(row["model"], row["module"], None)


def _sizes(rows: list[Row], **titles: str) -> list[TextColumn]:
    return [
        TextColumn(title, [UNKNOWN if row[key] is None else size(row[key]) for row in rows])
        for key, title in titles.items()
        if any(row[key] for row in rows)
    ]


def owner_columns(rows: list[Row]) -> list[TextColumn]:
    texts = {
        "Module": [row["module"] or row["model"] or "" for row in rows],
        "Line": [f"{PureWindowsPath(row['file']).name}:{row['line']}" if row["file"] else "" for row in rows],
        "Largest": [row["name"] or row["operator"] or "" for row in rows],
    }
    return [
        *_sizes(rows, bytes="Alive"),
        TextColumn("Category", [row["category"] for row in rows], is_text=True),
        *(TextColumn(title, cells, is_text=True) for title, cells in texts.items() if any(cells)),
    ]


def _categories(rows: list[Row]) -> list[TextColumn]:
    blocks = TextColumn("Blocks", [f"{row['blocks']:,}" for row in rows])
    return [
        TextColumn("Category", [row["category"] for row in rows], is_text=True),
        *_sizes(rows, bytes="Alive"),
        blocks,
    ]


def _flows(rows: list[Row]) -> list[TextColumn]:
    calls = TextColumn("Calls", [UNKNOWN if row["calls"] is None else f"{row['calls']:,}" for row in rows])
    return [calls, *_sizes(rows, peak_bytes="Peak", allocated_bytes="Allocated", net_bytes="Net")]


def _ranges(rows: list[Row]) -> list[TextColumn]:
    return [TextColumn("Name", [row["name"] for row in rows], is_text=True), *_flows(rows)]


def _modules(rows: list[Row]) -> list[TextColumn]:
    names = TextColumn("Module", list(map(module_of, rows)), is_text=True)
    return [names, *_sizes(rows, at_peak_bytes="At the peak"), *_flows(rows)]


def _levels(rows: list[Row]) -> list[TextColumn]:
    parts = _sizes(rows, **{f"{name}_bytes": name.title()[:9] for name in CATEGORIES}, reserved_bytes="Reserved")
    return [
        TextColumn("Time", [duration(row["time_ns"] - rows[0]["time_ns"]) for row in rows]),
        *_sizes(rows, allocated_bytes="All"),
        *(column._replace(is_optional=True) for column in parts),
    ]


_LAYOUTS: dict[str, Callable[[list[Row]], list[TextColumn]]] = {
    **dict.fromkeys(("owner", "block"), owner_columns),
    **dict.fromkeys(("operator", "annotation"), _ranges),
    "category": _categories,
    "module": _modules,
    "time": _levels,
}


def columns(data: Data) -> list[TextColumn]:
    return _LAYOUTS[data["by"]](data["rows"])
