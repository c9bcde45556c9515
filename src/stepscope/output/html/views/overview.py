"""The first screen: the step, where it goes, and what to fix."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypedDict

from stepscope.analyses.breakdown import PartOfStep, TopKernel, TopLine, TopModule
from stepscope.analyses.steps import in_phase_order
from stepscope.contract.units import KIND_NAMES, counted, duration, percent, size
from stepscope.contract.warnings import Topic
from stepscope.diagnose.summary import Summary
from stepscope.output.columns import Selectable
from stepscope.output.html.finding_cards import finding_cards
from stepscope.output.html.names import module_label, place
from stepscope.output.html.view import Subject, View, notes_on
from stepscope.output.text import diagnosis
from stepscope.output.text import summary as wording
from stepscope.output.text.hangs import hang_sentences
from stepscope.output.text.memory import peak_sentence, trouble_sentences
from stepscope.output.text.ranks import place_sentences, ranks_sentence
from stepscope.output.text.tables import library_sentences

_Entry = tuple[str, str | None, PartOfStep]  # a row's text, the name of what it selects, and its size
_VIEW_OF = {"line": "python", "operator": "operators", "kernel": "kernels", "class": "modules", "module": "modules"}


class _Tile(TypedDict):
    title: str
    view: str | None  # The tile links to this view.
    notes: list[str]


class _FigureTile(_Tile):
    value: str
    text: str


class _ListTile(_Tile):
    unit: str
    kind: Selectable
    rows: list[View]


def overview(subject: Subject, views: Mapping[str, View], absent: Mapping[str, list[str]]) -> View:
    """`absent` has the names of the views without data, under the reason for that."""
    of_memory = subject.memory["warnings"] if subject.summary["memory"]["peak_bytes"] else []
    warnings = subject.summary["warnings"] + of_memory
    summary: Summary = {**subject.summary, "warnings": warnings}
    has_time = any(in_phase_order(summary["phases"])) and subject.process["tool"] not in ("allocator", "collectives")
    figures, largest = list(_figures(summary, views)), list(_largest_parts(subject, summary, views))
    step_notes = notes_on(warnings, Topic.STEP) + notes_on(warnings, None) if has_time else []
    finding_notes = notes_on(warnings, Topic.FINDINGS) if has_time else []
    # A note stands beside the figures that it bears on, and those that found no such place go at the end.
    placed = {*step_notes, *finding_notes, *absent, *(note for tile in (*figures, *largest) for note in tile["notes"])}
    others = notes_on(warnings, None, *(set(Topic) - {Topic.STEP, Topic.FINDINGS}))
    other_kinds = [f"Also {text}." for text in wording.kind_sentences(summary)][1:]
    return {
        "step": _step(summary, step_notes) if has_time else None,
        "trouble": list(_trouble(summary)),
        "findings": finding_cards(subject.source, summary, subject.is_shared),
        "verdict": _verdict(summary) if has_time and not subject.is_from_ring else None,
        "finding_notes": finding_notes,
        "headroom": _headroom(summary) if has_time and not subject.is_from_ring else None,
        "stalls": _stalls(summary),
        "figures": figures,
        "largest": largest,
        "facts": [*other_kinds, *filter(None, [wording.tokens_sentence(summary)]), *wording.closing_sentences(summary)],
        "notes": [note for note in others if note not in placed],
        "absent": [{"views": names, "why": why} for why, names in absent.items()],
    }


def _trouble(summary: Summary) -> Iterator[str]:
    yield from hang_sentences(summary["hang"])
    if ending := wording.bad_ending(summary):
        yield f"The program did not end normally ({ending}). The figures are of what ran until then."
    if summary["ranks"] and not summary["hang"]:
        yield from place_sentences(summary["ranks"]["last_places"])
    yield from trouble_sentences(summary["memory"])


def _step(summary: Summary, notes: list[str]) -> View:
    title, caption, details = "The whole capture", "Where the time goes", []
    if summary["kinds"]:
        main = summary["kinds"][0]
        noun = KIND_NAMES[main["kind"]]
        title, caption = f"Median {noun}", "Where a mean step goes"
        if main["steps"] > 1:
            details.append(wording.spread_phrase(main))
        details.append(counted(main["steps"], noun.split()[-1]) + wording.throughput_suffix(main))
    if summary["clock"] == "device":
        caption += ", by the GPU's clock"
    if (ranks := wording.rank_count(summary)) > 1:
        caption += f", over all {ranks:,} ranks"
    return {
        "title": title,
        "ns": summary["step_ns"] if summary["kinds"] else summary["total_ns"],
        "details": details,
        "caption": caption,
        "phases": in_phase_order(summary["phases"]),
        "notes": notes,
    }


def _verdict(summary: Summary) -> str:
    basis = summary["findings_basis"]
    if basis is None:
        return "Findings need the steps of a PyTorch program, and this capture has none."
    if not summary["findings"]:
        return diagnosis.nothing_found(summary)
    whole = "the mean step" if summary["kinds"] else "the capture"
    if len(summary["processes"]) > 1:
        whole += f" of rank {basis['rank']}"
    averaged_in = [each["kind"] for each in summary["kinds"][1:] if each["kind"] != "other"]
    if averaged_in:
        whole += " with " + " and ".join("evaluation" if kind == "eval" else f"{kind} steps" for kind in averaged_in)
    return f"Savings are estimates that do not overlap. Shares are of {whole}, {duration(basis['step_ns'])}."


def _headroom(summary: Summary) -> View | None:
    if not (summary["findings_basis"] and diagnosis.shows_headroom(summary)):
        return None
    rows = [
        {"text": diagnosis.gap_sentence(gap), "place": place(gap["file"], gap["line"])} for gap in summary["headroom"]
    ]
    return {
        "title": diagnosis.HEADROOM_TITLE,
        "rows": rows,
        "remark": " ".join(["Not checked:", *summary["unchecked"]]),
    }


def _stalls(summary: Summary) -> View | None:
    if not (stalls := summary["stalls"]):
        return None
    rows = [
        {
            "text": diagnosis.stall_sentence(each, summary),
            "place": place(each["file"], each["line"]),
            "step": each["step"],
        }
        for each in diagnosis.listed_stalls(stalls)
    ]
    return {
        "title": diagnosis.stalls_headline(stalls),
        "rows": rows,
        "remark": " ".join(diagnosis.stall_remarks(summary)),
    }


def _figures(summary: Summary, views: Mapping[str, View]) -> Iterator[_FigureTile]:
    def tile(title: str, value: str, text: str, view: str, *topics: Topic) -> _FigureTile:
        notes = notes_on(summary["warnings"], *topics)
        return {"title": title, "value": value, "text": text, "notes": notes, "view": view if view in views else None}

    if (generation := summary["generation"]) and generation["time_to_first_token_ns"] is not None:
        first_token = duration(generation["time_to_first_token_ns"])
        yield tile("Time to first token", first_token, f"{wording.generation_sentence(summary)}.", "steps")
    if summary["devices"]:
        device = wording.least_busy_device(summary)
        busy = percent(device["busy_ns"], device["span_ns"])
        yield tile("GPU busy", busy, wording.device_sentence(summary), "timeline", Topic.DEVICE)
    if (ranks := summary["ranks"]) and (exposed_ns := ranks["communication"]["exposed_ns"]) is not None:
        yield tile("Exposed communication", duration(exposed_ns), ranks_sentence(ranks), "ranks", Topic.RANKS)
    if summary["mfu"] is not None and summary["hfu"] is not None:
        used = wording.fine_percent(summary["mfu"])
        text = f"{wording.utilisation_sentence(summary)} MFU counts the model's matrix work."
        if wording.fine_percent(summary["hfu"]) != used:
            text += " HFU adds what is recomputed."
        yield tile("Computing power used (MFU)", used, text, "roofline", Topic.FLOPS)
    if peak_bytes := summary["memory"]["peak_bytes"]:
        yield tile("Peak tensor memory", size(peak_bytes), peak_sentence(summary["memory"]), "memory", Topic.MEMORY)


def _largest_parts(subject: Subject, summary: Summary, views: Mapping[str, View]) -> Iterator[_ListTile]:
    def tile(title: str, kind: Selectable, rows: Iterable[_Entry], *topics: Topic) -> Iterator[_ListTile]:
        entries: list[View] = [
            {"text": text, "name": name, "ns": part["amount_ns"], "share": part["share"]} for text, name, part in rows
        ]
        if entries and (view := _VIEW_OF[kind]) in views:
            is_per_step = summary["steady_steps" if view == "python" else "recorded_steps"]
            yield {
                "title": title,
                "unit": "per step" if is_per_step else "in all",
                "view": view,
                "kind": kind,
                "rows": entries,
                "notes": notes_on(summary["warnings"], *topics),
            }

    def line(row: TopLine) -> _Entry:
        at, function = f"{place(row['file'], row['line'])}", row["function"]
        return f"{at} in {function}" if function and not function.startswith("<") else at, at, row

    def in_library(part: wording.NamedPart) -> _Entry:
        return part["name"], place(part["row"]["file"], part["row"]["line"]), part

    def module(row: TopModule) -> _Entry:
        return wording.top_module_name(summary, row), module_label(row["model"], row["path"]), row

    def kernel(row: TopKernel) -> _Entry:
        # A name such as `elementwise_kernel` says little without its operator.
        label = subject.kernel_labels[row["name"]]
        callers = next((each["operators"] for each in subject.kernels["rows"] if each["name"] == row["name"]), None)
        return f"{label} ({', '.join(callers[:3])})" if callers else label, label, row

    by = f"device time{wording.at_least_suffix(summary)}" if summary["devices"] else "own time"
    yield from tile("Lines of your code", "line", map(line, summary["lines"]), Topic.LINES)
    where, on_host = wording.library_rows(summary["library_calls"])
    limits = list(library_sentences(summary["libraries"])) if summary["libraries"] else []
    for found in tile(f"Lines in {where}, by host time", "line", map(in_library, on_host)):
        yield {**found, "notes": [" ".join(limits)]}
    where, on_device = wording.library_rows(summary["device_library_calls"])
    yield from tile(f"Lines in {where}, by {by}", "line", map(in_library, on_device))
    operators = ((row["name"], row["name"], row) for row in summary["ops"])
    yield from tile(f"Operators, by {by}", "operator", operators, Topic.OPERATORS)
    yield from tile("Kernels and copies", "kernel", map(kernel, summary["kernels"]))
    classes = ((part["name"], part["row"]["type"], part) for part in wording.class_rows(summary, "↳ "))
    yield from tile(f"Module classes, by {by}", "class", classes)
    yield from tile(f"Modules, by {by}", "module", map(module, wording.single_modules(summary)))
