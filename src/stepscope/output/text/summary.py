"""The summary as text. The report's overview uses the same sentences."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from stepscope.analyses.breakdown import PartOfStep, TopClassPart, TopLine, TopModule, TopModuleClass
from stepscope.analyses.device import DeviceUsage
from stepscope.analyses.steps import StepsOfKind, in_phase_order
from stepscope.contract.units import KIND_NAMES, amount, counted, covered, duration, module_name, percent, rate, size
from stepscope.diagnose.summary import Summary
from stepscope.output.document import BLANK, BLOCKS, Document, Paragraph, TextColumn, TextTable, caveats_text
from stepscope.output.text.coverage import uncovered_sentences
from stepscope.output.text.diagnosis import findings_text, stalls_text, verdict_text
from stepscope.output.text.hangs import hang_text, pause_sentences
from stepscope.output.text.memory import peak_sentence, trouble_text
from stepscope.output.text.ranks import places_text, ranks_sentence
from stepscope.output.text.tables import library_sentences, line_name
from stepscope.output.text.tuning import trials_text
from stepscope.store.schema import PHASES

_BAR_CELLS, _NAME_CELLS = 24, 62
_NEARLY_ALL = 0.95
_NOTICEABLE_STARTUP_NS = 10_000_000
_NOTICEABLE_SLOWDOWN = 1.2
_NOTICEABLE_GC_SHARE = 1 / 200
_NOTICEABLE_PART, _STANDS_OUT = 0.03, 0.1  # These are shares of the modules' time.

_Part = TypeVar("_Part", bound=PartOfStep)


class NamedPart(PartOfStep):
    name: str
    row: Mapping[str, Any]  # what it is the name of


def summary_text(summary: Summary) -> Document:
    memory = summary["memory"]
    peak = peak_sentence(memory) if memory["peak_bytes"] else ""
    if all(process["tool"] == "allocator" for process in summary["processes"]):
        yield from trouble_text(memory)
        yield Paragraph(f"{peak} The file holds only memory; see `stepscope memory`.".lstrip())
        return
    yield from caveats_text(summary["warnings"])
    yield from hang_text(summary["hang"])
    if all(process["tool"] == "collectives" for process in summary["processes"]):
        agree = "" if summary["hang"] else "The ranks agree, and every collective has finished. "
        yield Paragraph(f"{agree}The source holds only collectives, which are in the table `collective_calls`.")
        return
    yield from trouble_text(memory)
    yield from places_text(summary["ranks"]["last_places"] if summary["ranks"] and not summary["hang"] else [])
    if summary["tuning"]:
        yield from trials_text(summary)
        yield BLANK
    yield from verdict_text(summary)
    yield from _headline_text(summary)
    yield BLANK
    yield from findings_text(summary)
    yield from stalls_text(summary)
    yield _phase_table(summary)
    used = f"{utilisation_sentence(summary)} {tokens_sentence(summary)}".strip()
    for sentence in (device_sentence(summary), ranks_sentence(summary["ranks"]), used, peak):
        if sentence:
            yield BLANK
            yield Paragraph(sentence)
    yield from _largest_parts_text(summary)
    if sentences := list(closing_sentences(summary)):
        yield BLANK
        yield Paragraph(" ".join(sentences), "dim")


def kind_sentences(summary: Summary) -> Iterator[str]:
    """Give the count and time of each kind of step, the main kind first."""
    for position, kind in enumerate(summary["kinds"]):
        noun = "empty step" if position and kind["kind"] == "other" else KIND_NAMES[kind["kind"]]
        text = f"{counted(kind['steps'], noun)}, {duration(kind['step_ns'])}"
        if kind["steps"] > 1:
            text += f" {'at p50' if kind['kind'] == 'call' else 'each'} ({spread_phrase(kind)})"
        yield text + throughput_suffix(kind)


def spread_phrase(kind: StepsOfKind) -> str:
    tail, tail_ns = ("p99", kind["step_p99_ns"]) if kind["kind"] == "call" else ("p95", kind["step_p95_ns"])
    return f"mean {duration(kind['step_mean_ns'])}, {tail} {duration(tail_ns)}"


def throughput_suffix(kind: StepsOfKind) -> str:
    unit = {"decode": "tokens", "prefill": "prompts"}.get(kind["kind"], "samples")
    return f", {rate(kind['samples_per_second'])} {unit}/s" if kind["samples_per_second"] else ""


def at_least_suffix(summary: Summary) -> str:
    """Qualify the title of device time that is placed by its launches, if much of that time has no launch."""
    return ", at least" if _share_without_launch(summary) else ""


def generation_sentence(summary: Summary) -> str:
    if not (generation := summary["generation"]):
        return ""
    parts = []
    if generation["time_to_first_token_ns"] is not None:
        caveats = {
            "the model's first call": generation["first_token_is_cold"],
            "slowed by the profiler": generation["first_token_is_profiled"],
            "one prefill step, without queueing": not summary["processes"][0]["watched"],
        }
        first = f"to first token {duration(generation['time_to_first_token_ns'])}"
        remark = "; ".join(text for text, applies in caveats.items() if applies)
        parts.append(f"{first} ({remark})" if remark else first)
    if generation["time_per_token_ns"] is not None:
        parts.append(f"per token {duration(generation['time_per_token_ns'])}")
    return f"Time {', '.join(parts)}"


def setting_line(summary: Summary) -> str:
    """Name the device, ranks, version of torch and commit that the program ran with, and any bad ending."""
    first, parts = summary["processes"][0], []
    if first["device_name"] == "CPU" and first["threads"]:
        parts.append(f"CPU with {counted(first['threads'], 'thread')}")
    elif first["device_name"]:
        parts.append(first["device_name"])
    if summary["ranks"] and summary["ranks"]["ranks"] > 1:
        ranks = counted(summary["ranks"]["ranks"], "rank")
        parts.append(f"rank {first['rank']} of {ranks}" if rank_count(summary) == 1 else ranks)
    if first["torch_version"]:
        parts.append(f"torch {first['torch_version']}")
    if first["git_commit"]:
        parts.append(f"commit {first['git_commit'][:10]}")
    if ending := bad_ending(summary):
        parts.append(ending)
    return ", ".join(parts)


def rank_count(summary: Summary) -> int:
    """Count the ranks that the figures are of, which in a large job is fewer than were compared."""
    return len({process["rank"] for process in summary["processes"]})


def bad_ending(summary: Summary) -> str | None:
    ending = summary["processes"][0]["ending"]
    return None if ending == "exit status 0" else ending


def least_busy_device(summary: Summary) -> DeviceUsage:
    devices: Sequence[DeviceUsage] = summary["devices_per_step"] or summary["devices"]
    return max(devices, key=lambda row: row["idle_ns"] / (row["span_ns"] or 1))


def device_sentence(summary: Summary) -> str:
    if not summary["devices"]:
        return ""
    device = least_busy_device(summary)
    span = device["span_ns"]
    which = f"least busy device (rank {device['rank']})" if len(summary["devices"]) > 1 else "device"
    whole = f"a mean step of {duration(span)}" if summary["devices_per_step"] else duration(span)
    text = f"The {which} ran {counted(device['kernels'], 'kernel')} and was busy {percent(device['busy_ns'], span)}"
    text += f" of {whole}"
    if device["exposed_comm_ns"]:
        text += f", including {percent(device['exposed_comm_ns'], span)} only communicating"
    causes = {
        "waiting for the host": device["idle_host_ns"],
        "after syncs": device["idle_sync_ns"],
        "between launch and start": device["idle_launch_ns"],
        "unknown": device["idle_unknown_ns"],
    }
    if idle := [f"{percent(ns, span)} {cause}" for cause, ns in causes.items() if ns]:
        text += f". Idle: {', '.join(idle)}"
    return text + "."


def utilisation_sentence(summary: Summary) -> str:
    coverage, gaps = summary["flops_coverage"], list(uncovered_sentences(summary["uncovered"]))
    if coverage is None:
        coverage = round(1 - sum(each["share"] for each in summary["uncovered"]), 6) if gaps else 0
    share = covered(coverage) if coverage else "none"
    cover = " ".join([f"FLOPs are known for {share} of {'device' if summary['devices'] else 'operator'} time.", *gaps])
    if not summary["flops_per_step"]:
        return cover if gaps else ""
    computes = "computes at least" if coverage < _NEARLY_ALL else "computes"
    text = (
        f"{'A step' if summary['kinds'] else 'The capture'} {computes} {amount(summary['flops_per_step'], 'FLOP')} "
        f"(a multiply-add is 2), at {amount(summary['flops_per_second'], 'FLOP/s')}."
    )
    if summary["mfu"] is not None and summary["hfu"] is not None:
        mfu, hfu = fine_percent(summary["mfu"]), fine_percent(summary["hfu"])
        used = f"MFU {mfu}" if hfu == mfu else f"MFU {mfu} and HFU {hfu}"
        text += f" {used} of the {summary['peaks'][0]['source']} peak."
    return f"{text} {cover}"


def tokens_sentence(summary: Summary) -> str:
    if not (tokens := summary["tokens"]):
        return ""
    useful, whole = tokens["useful_per_step"], tokens["per_step"]
    counts_padding = " FLOPs count the padding too." if summary["flops_per_step"] else ""
    return (
        f"Of {whole:,.0f} tokens a step, {percent(useful, whole)} are real and the rest padding: "
        f"{rate(tokens['useful_per_second'])} useful tokens/s.{counts_padding}"
    )


def fine_percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def library_rows(rows: list[TopLine]) -> tuple[str, list[NamedPart]]:
    """Name the library that these lines are in, and each line. One that is in another library says which."""
    main, *others = dict.fromkeys(row["library"] for row in rows) or [None]
    title = f"{main} and {others[0] if len(others) == 1 else 'others'}" if others else f"{main}"
    suffixes = {library: f" ({library})" for library in others}
    return title, [_named(line_name(row) + suffixes.get(row["library"], ""), row) for row in rows]


def class_rows(summary: Summary, indent: str) -> list[NamedPart]:
    """Name the largest classes. One that matters in several others is followed by its part in each."""
    rows = []
    for row in summary["module_classes"]:
        rows.append(_named(f"{row['type']}{_copies_suffix(row['instances'])}", row))
        rows += (_named(indent + _part_name(part), part) for part in _listed_parts(row))
    return rows


def single_modules(summary: Summary) -> list[TopModule]:
    """Beside classes, a module is listed only if it is large and would hide among the other copies of its class."""
    if not summary["module_classes"]:
        return summary["modules"]
    listed = [each for row in summary["module_classes"] for each in (row, *_listed_parts(row))]
    alone = {(each["type"], each["amount_ns"]) for each in listed if each["instances"] == 1}
    large = (row for row in summary["modules"] if row["share"] >= _STANDS_OUT)
    return [row for row in large if (row["type"], row["amount_ns"]) not in alone]


def top_module_name(summary: Summary, row: TopModule, longest: int = 0) -> str:
    """A name of more than `longest` characters loses its model, if all the modules that are listed share that."""
    name = module_name(row["model"], row["path"], row["type"])
    is_only_model = all(each["model"] == row["model"] for each in summary["modules"])
    return name.removeprefix(f"{row['model']}.") if is_only_model and len(name) > longest else name


def closing_sentences(summary: Summary) -> Iterator[str]:
    """Say what lies outside the steps, and what the figures rest on."""
    if summary["startup_ns"] is not None:
        yield from _startup_sentences(summary)
        if summary["recorded_steps"] and summary["processes"][0]["watched"]:
            yield f"Operators and modules are from {_recorded_steps_phrase(summary)}."
    slowdown = summary["findings_basis"]["window_slowdown"] if summary["findings_basis"] else None
    if slowdown and slowdown >= _NOTICEABLE_SLOWDOWN:
        yield f"Profiling made those {slowdown:.1f} times slower, so their times were scaled back to a usual step."
    if share := _share_without_launch(summary):
        yield f"{percent(share)} of device time has no launch call in the capture."
    step_ns = summary["step_mean_ns"] or 0
    if summary["generation"] and (between := summary["generation"]["between_ns"] or 0) > step_ns:
        yield f"Between generations {duration(between)} passed, which is in no step."
    yield from pause_sentences(summary)
    if summary["user_paused_ns"]:
        yield f"The program paused the recording for {duration(summary['user_paused_ns'])}, which is not counted."
    if (summary["gc_ns"] or 0) > _NOTICEABLE_GC_SHARE * step_ns:
        yield f"Garbage collection takes {duration(summary['gc_ns'])} a step."
    if summary["peak_resident_bytes"]:
        on_gpu = f", and {size(summary['peak_device_bytes'])} on the GPU" if summary["peak_device_bytes"] else ""
        yield f"The process's memory reached {size(summary['peak_resident_bytes'])}{on_gpu}."


def _headline_text(summary: Summary) -> Document:
    if not summary["kinds"]:
        yield Paragraph(f"{duration(summary['total_ns'])} in all, with no steps")
    for sentence in kind_sentences(summary):
        yield Paragraph(sentence, indent="  ")
    if text := generation_sentence(summary):
        yield Paragraph(text, indent="  ")
    if text := setting_line(summary):
        yield Paragraph(text, "dim")


def _phase_table(summary: Summary) -> TextTable:
    times = in_phase_order(summary["phases"])
    whole = sum(times)
    bars = [BLOCKS[-1] * round(_BAR_CELLS * time / (whole or 1)) for time in times]
    columns = [
        TextColumn("Phase (GPU clock)" if summary["clock"] == "device" else "Phase", PHASES, is_text=True),
        TextColumn("Per step" if summary["kinds"] else "Total", [duration(time) for time in times]),
        TextColumn("Share", [percent(time, whole) for time in times]),
        TextColumn("", bars, is_text=True, style="cyan"),
    ]
    if summary["device_phases"]:
        launched = [duration(time) for time in in_phase_order(summary["device_phases"])]
        columns.append(TextColumn(f"Device work{at_least_suffix(summary)}", launched))
    return TextTable(columns)


def _largest_parts_text(summary: Summary) -> Document:
    def name(row: NamedPart) -> str:
        return row["name"]

    def in_libraries(rows: list[TopLine], suffix: str, unit: str) -> Document:
        where, named = library_rows(rows)
        yield from _top_text(f"Lines in {where}{suffix}", unit, named, name)

    def module(row: TopModule) -> str:
        return top_module_name(summary, row, _NAME_CELLS)

    recorded = "Per step" if summary["recorded_steps"] else "Total"
    sampled = "Per step" if summary["steady_steps"] else "Total"
    measure = f"device time{at_least_suffix(summary)}" if summary["devices"] else "self time"
    # Under graph replay the largest operator is only the launch call, so kernels say more.
    ops_are_launches = all(row["kind"] == "runtime" for row in summary["ops"][:1])
    if ops_are_launches or _share_without_launch(summary):
        yield from _top_text("Kernels", recorded, summary["kernels"], lambda row: row["short_name"])
    if not (ops_are_launches and summary["kernels"]):
        yield from _top_text(f"Operators, by {measure}", recorded, summary["ops"], lambda row: row["name"])
    yield from _top_text(f"Module classes, by {measure}", recorded, class_rows(summary, "  "), name)
    yield from _top_text(f"Modules, by {measure}", recorded, single_modules(summary), module)
    by_host = ", by host time" if summary["devices"] else ""
    yield from _top_text(f"Lines, by {measure}", recorded, summary["device_lines"], line_name)
    yield from in_libraries(summary["device_library_calls"], f", by {measure}", recorded)
    yield from _top_text(f"Lines{by_host}", sampled, summary["lines"], line_name)
    yield from in_libraries(summary["library_calls"], by_host, sampled)
    if summary["libraries"]:
        yield Paragraph(" ".join(["See `lines --libraries` for all.", *library_sentences(summary["libraries"])]), "dim")
    yield from _top_text("Lines in DataLoader workers", sampled, summary["worker_lines"], line_name)


def _named(name: str, part: PartOfStep) -> NamedPart:
    return {"name": name, "amount_ns": part["amount_ns"], "share": part["share"], "row": part}


def _listed_parts(row: TopModuleClass) -> list[TopClassPart]:
    parts = [part for part in row["parts"] if part["share"] >= _NOTICEABLE_PART]
    return parts if len(parts) > 1 else []


def _copies_suffix(instances: int) -> str:
    return f" ({instances:,} copies)" if instances > 1 else ""


def _part_name(part: TopClassPart) -> str:
    if not part["parent"]:
        return f"on its own{_copies_suffix(part['instances'])}"
    place = f"as {part['parent']}.{part['attribute']}" if part["attribute"] else f"in {part['parent']}"
    return place + _copies_suffix(part["instances"])


def _top_text(title: str, unit: str, rows: list[_Part], name: Callable[[_Part], str]) -> Document:
    if rows:
        yield BLANK
        yield TextTable(
            [
                TextColumn(title.ljust(_NAME_CELLS), [name(row) for row in rows], is_text=True),
                TextColumn(unit.rjust(8), [duration(row["amount_ns"]) for row in rows]),
                TextColumn("Share", [percent(row["share"]) for row in rows]),
            ]
        )


def _share_without_launch(summary: Summary) -> float:
    """The share of device time whose launch is not in the capture, or 0 if it is too small to mention."""
    coverage = summary["device_coverage"]
    return 1 - coverage if coverage is not None and coverage < _NEARLY_ALL else 0


def _startup_sentences(summary: Summary) -> Iterator[str]:
    steps = summary["warmup_steps"]
    warmup = f"{duration(summary['warmup_ns'])} ({counted(steps, 'step')})" if steps else None
    if (summary["startup_ns"] or 0) >= _NOTICEABLE_STARTUP_NS:
        startup = f"Start-up took {duration(summary['startup_ns'])}"
        yield f"{startup} and warm-up {warmup}." if warmup else f"{startup}."
    elif warmup:
        yield f"Warm-up took {warmup}."
    if summary["compile_ns"]:
        yield f"torch.compile took {duration(summary['compile_ns'])}, which `stepscope compile` explains."


def _recorded_steps_phrase(summary: Summary) -> str:
    noun, steps = "call" if summary["kind"] == "call" else "step", summary["recorded_steps"]
    if steps < _NEARLY_ALL:
        return f"{percent(steps)} of one {noun}"
    whole = counted(round(steps), f"recorded {noun}")
    return f"about {whole}" if abs(steps - round(steps)) > 1 - _NEARLY_ALL else whole
