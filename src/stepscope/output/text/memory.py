"""Memory in words: the peak and its course, growth, and running out."""

from bisect import bisect_right
from itertools import pairwise

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import counted, duration, percent, size
from stepscope.output.terminal import Column, print_line, print_table
from stepscope.output.text.memory_tables import line_of, module_of, owner_columns
from stepscope.store.database import Row
from stepscope.store.memory_schema import CATEGORIES

_CHART_CELLS = 44
_HEIGHTS, _ASCII_HEIGHTS = " ▁▂▃▄▅▆▇█", " ..::--=#"
_SHOWN_AT_FAILURE = 5


def print_overview(console: Console, data: Data) -> None:
    """What stands above the table."""
    print_trouble(console, data)
    if data["peak_bytes"] is None:
        return
    print_line(console, headline(data), "bold", indent="  ")
    if text := reserved_text(data):
        print_line(console, text)
    if data["by"] in ("owner", "time"):
        console.print()
        _print_categories(console, data)
    console.print()


def headline(data: Data) -> str:
    return f"Peak: {_peak_text(data)}{_reached_text(data['reached'])}."


def peak_sentence(data: Data) -> str:
    step = data["reached"]["step"]
    subject = "Tensors" if step is None else f"In step {step}, tensors"
    return f"{subject} reach {_peak_text(data)}: {_shares(data['categories'])}."


def print_trouble(console: Console, data: Data) -> None:
    """A failed allocation, a kill, and growth, each followed by an empty line."""
    if failure := data["out_of_memory"]:
        _print_failure(console, failure)
        console.print()
    if sample := data["last_sample"]:
        print_line(console, _last_sample_text(sample), "bold red")
        console.print()
    for on_gpu in (True, False):
        if leaks := [leak for leak in data["growth"] if (leak["measure"] == "device") == on_gpu]:
            others = f" It grows on {counted(len(leaks) - 1, 'other rank')} too." * (len(leaks) > 1)
            print_line(console, _leak_text(leaks[0]) + others, "bold yellow")
            console.print()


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


def _print_categories(console: Console, data: Data) -> None:
    points, heights = data["timeline"], _ASCII_HEIGHTS if console.options.ascii_only else _HEIGHTS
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
        Column("Category", [*shown, "all"], is_text=True),
        Column("At the peak", list(map(size, sizes))),
        Column("Share", [percent(each, data["peak_bytes"]) for each in sizes]),
    ]
    if span:
        charts = list(map(chart, (*shown.values(), "allocated_bytes")))
        columns.append(Column(f"Over {duration(span)}, each to its own scale", charts, is_text=True, style="cyan"))
    print_table(console, columns)


def _print_failure(console: Console, failure: Row) -> None:
    request = f"a request for {size(failure['requested_bytes'])}" if failure["requested_bytes"] else "a request"
    text = f"Out of memory on {_place(failure)}" + (f" of rank {failure['rank']}" if failure["rank"] else "")
    if "DataLoader worker" in (failure["message"] or ""):
        print_line(console, f"{text}: {request} failed in a DataLoader worker, whose tensors are not seen.", "bold red")
        return
    text += f": {request} failed{_reached_text(failure | {'phase': None, 'operator': None})}."
    if failure["is_fatal"] is False:
        times = f" It happened {failure['count']:,} times." if failure["count"] > 1 else ""
        print_line(console, f"{text} The program went on.{times}", "yellow")
        return
    print_line(console, text, "bold red")
    facts = (
        [f"Alive then: {size(failure['alive_bytes'])}, {_shares(failure['categories'])}."] if failure["largest"] else []
    )
    if failure["resident_bytes"] and failure["device"] is None:
        facts.append(f"The process held {size(failure['resident_bytes'])} in all.")
    print_line(console, " ".join([*facts, reserved_text(failure)]).strip())
    if failure["largest"]:
        print_table(console, owner_columns(failure["largest"][:_SHOWN_AT_FAILURE]))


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
