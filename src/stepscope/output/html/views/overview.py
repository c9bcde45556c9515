"""The first screen: the step, where it goes, and what to fix."""

from collections.abc import Callable, Iterator

from stepscope.analyses.table import Data
from stepscope.contract.units import counted, duration, module_name, percent, size
from stepscope.output.html.finding_cards import finding_cards
from stepscope.output.html.sentences import printed_by
from stepscope.output.html.tables import place
from stepscope.output.html.view import EVERYTHING, Subject, notes_on
from stepscope.output.text import diagnosis as stall_wording
from stepscope.output.text import summary as wording
from stepscope.output.text.diagnosis import nothing_found
from stepscope.output.text.memory import peak_sentence, trouble_text
from stepscope.output.text.ranks import place_sentences, ranks_sentence
from stepscope.store.database import Row
from stepscope.store.schema import PHASES

_AVERAGED_IN = {"eval": "evaluation", "other": ""}


def overview(subject: Subject, views: dict[str, Data], absent: list[Row]) -> Data:
    of_memory = subject.memory["warnings"] if subject.summary["memory"]["peak_bytes"] else []
    warnings = subject.summary["warnings"] + of_memory
    summary = subject.summary | {"warnings": warnings}
    has_time = any(summary["phases"].values()) and subject.process["tool"] != "allocator"
    last_places = summary["ranks"]["last_places"] if summary["ranks"] else []
    figures = list(_figures(summary, views))
    largest = list(_largest(summary, views))
    placed = {note for each in (*figures, *largest) for note in each["notes"]}
    beside = {topic: notes_on(warnings, topic) if has_time else [] for topic in ("step", "findings", EVERYTHING)}
    placed.update(*beside.values(), (each["why"] for each in absent))
    others = notes_on(warnings, EVERYTHING, "operators", "device", "flops", "lines", "memory", "ranks")
    return {
        "step": _step(summary) | {"notes": beside["step"] + beside[EVERYTHING]} if has_time else None,
        "trouble": _bad_ending(summary)
        + list(place_sentences(last_places))
        + printed_by(trouble_text, summary["memory"]),
        "findings": finding_cards(subject.source, summary, subject.is_shared, views),
        "verdict": _verdict(summary) if has_time and not subject.is_of_a_ring else None,
        "finding_notes": beside["findings"],
        "stalls": _stalls(summary),
        "figures": figures,
        "largest": largest,
        "facts": [f"Also {text}." for text in wording.kind_sentences(summary)][1:] + wording.facts(summary),
        "notes": [note for note in others if note not in placed],
        "absent": absent,
    }


def _bad_ending(summary: Data) -> list[str]:
    ending = summary["processes"][0]["ending"]
    if ending in (None, "exit status 0"):
        return []
    return [f"The program did not end normally ({ending}). The figures are of what ran until then."]


def _step(summary: Data) -> Row:
    if not summary["kinds"]:
        title, details = "The whole capture", []
    else:
        main, noun = summary["kinds"][0], wording.KIND_NAMES[summary["kind"]]
        title = f"Median {noun}"
        speed = f", {wording.throughput(main)}" if main["samples_per_second"] else ""
        details = [wording.spread(main)] * (main["steps"] > 1) + [counted(main["steps"], noun.split()[-1]) + speed]
    by_clock = ", by the GPU's clock" * (summary["clock"] == "device")
    ranks = len({process["rank"] for process in summary["processes"]})
    by_clock += f", over all {ranks:,} ranks" * (ranks > 1)
    return {
        "title": title,
        "ns": summary["step_ns"] if summary["kinds"] else summary["total_ns"],
        "details": details,
        "caption": f"Where {'a mean step' if summary['kinds'] else 'the time'} goes{by_clock}",
        "phases": [summary["phases"][f"{phase}_ns"] for phase in PHASES],
    }


def _verdict(summary: Data) -> str:
    basis = summary["findings_basis"]
    if basis is None:
        return "Findings need the steps of a PyTorch program, and this capture has none."
    if not summary["findings"]:
        return f"{nothing_found(summary)} The largest parts are below."
    whole = "the mean step" if summary["kinds"] else "the capture"
    whole += f" of rank {basis['rank']}" * (len(summary["processes"]) > 1)
    others = [_AVERAGED_IN.get(kind["kind"], f"{kind['kind']} steps") for kind in summary["kinds"][1:]]
    if others := [name for name in others if name]:
        whole += f" with {' and '.join(others)}"
    return f"Savings are estimates that do not overlap. Shares are of {whole}, {duration(basis['step_ns'])}."


def _stalls(summary: Data) -> Row | None:
    if not (stalls := summary["stalls"]):
        return None
    rows = [
        {"text": stall_wording.stall_sentence(each, summary), "place": place(each["file"], each["line"])}
        for each in stall_wording.listed_stalls(stalls)
    ]
    return {
        "title": stall_wording.stalls_headline(stalls),
        "rows": rows,
        "remark": " ".join(stall_wording.stall_remarks(summary)),
    }


def _figures(summary: Data, views: dict[str, Data]) -> Iterator[Row]:
    def figure(title: str, value: str, text: str, topic: str, view: str) -> Row:
        notes = notes_on(summary["warnings"], topic)
        return {"title": title, "value": value, "text": text, "notes": notes, "view": view if view in views else None}

    if (generation := summary["generation"]) and generation["time_to_first_token_ns"] is not None:
        first_token = duration(generation["time_to_first_token_ns"])
        yield figure("Time to first token", first_token, f"{wording.generation_sentence(summary)}.", "", "steps")
    if summary["devices"]:
        device = wording.least_busy_of(summary)
        busy = percent(device["busy_ns"], device["span_ns"])
        yield figure("GPU busy", busy, wording.device_sentence(summary), "device", "timeline")
    if (ranks := summary["ranks"]) and (exposed_ns := ranks["communication"]["exposed_ns"]) is not None:
        yield figure("Exposed communication", duration(exposed_ns), ranks_sentence(ranks), "ranks", "ranks")
    if summary["mfu"] is not None:
        used = wording.fine_percent(summary["mfu"])
        text = f"{wording.utilisation_sentence(summary)} MFU counts the model's matrix work."
        text += " HFU adds what is recomputed." * (wording.fine_percent(summary["hfu"]) != used)
        yield figure("Computing power used (MFU)", used, text, "flops", "roofline")
    if (memory := summary["memory"])["peak_bytes"]:
        yield figure("Peak tensor memory", size(memory["peak_bytes"]), peak_sentence(memory), "memory", "memory")


def _largest(summary: Data, views: dict[str, Data]) -> Iterator[Row]:
    def line(row: Row) -> str:
        function = row["function"]
        return f"{place(row['file'], row['line'])}" + f" in {function}" * (bool(function) and function[0] != "<")

    def library_call(row: Row) -> str:
        return f"{row['function']} ({row['library']})"

    def module(row: Row) -> str:
        name, is_only_model = module_name(row["model"], row["path"], row["type"]), len(models) == 1
        return name.removeprefix(f"{row['model']}.") if is_only_model else name

    def kernel(row: Row) -> str:
        """Many share a short name, such as `elementwise_kernel`."""
        caller = views["kernels"]["callers"][summary["kernels"].index(row)]
        return f"{row['short_name']}" + f" ({caller})" * bool(caller)

    models = {row["model"] for row in summary["modules"]}
    by = f"device time{wording.at_least(summary)}" if summary["devices"] else "own time"
    lists: list[tuple[str, str, str, str, Callable[[Row], str]]] = [
        ("lines", "Lines of your code", "python", "lines", line),
        ("library_calls", "Library functions in the phase other", "python", "", library_call),
        ("ops", f"Operators, by {by}", "operators", "operators", lambda row: row["name"]),
        ("kernels", "Kernels", "kernels", "", kernel),
        ("modules", f"Modules, by {by}", "modules", "", module),
    ]
    for key, title, view, topic, name in lists:
        if summary[key] and view in views:
            is_per_step = summary["steady_steps" if view == "python" else "recorded_steps"]
            yield {
                "title": title,
                "unit": "per step" if is_per_step else "in all",
                "view": view,
                "rows": [{"name": name(row), "ns": row["amount_ns"], "share": row["share"]} for row in summary[key]],
                "notes": notes_on(summary["warnings"], topic),
            }
