"""The summary as text."""

from collections.abc import Callable, Iterator

from stepscope.analyses.table import Data
from stepscope.contract.units import amount, counted, covered, duration, location, module_name, percent, rate, size
from stepscope.output.document import BLANK, BLOCKS, Document, Paragraph, TextColumn, TextTable
from stepscope.output.text.diagnosis import findings_text, stalls_text
from stepscope.output.text.memory import peak_sentence, trouble_text
from stepscope.output.text.ranks import places_text, ranks_sentence
from stepscope.store.database import Row
from stepscope.store.schema import PHASES

_NOTICEABLE_NS = 10_000_000
_BAR_CELLS, _NAME_CELLS = 24, 62
KIND_NAMES = {"train": "training step", "eval": "evaluation step", "inference": "inference step", "other": "step"}
KIND_NAMES |= {kind: f"{kind} step" for kind in ("prefill", "decode", "mixed")} | {"call": "call"}
_NEARLY_ALL = 0.95


def summary_text(data: Data) -> Document:
    if all(process["tool"] == "allocator" for process in data["processes"]):
        yield from trouble_text(data["memory"])
        peak = f"{peak_sentence(data['memory'])} " if data["memory"]["peak_bytes"] else ""
        yield Paragraph(f"{peak}The file holds only memory; see `stepscope memory`.")
        return
    yield from _headline_text(data)
    yield BLANK
    yield from trouble_text(data["memory"])
    yield from places_text(data["ranks"]["last_places"] if data["ranks"] else [])
    yield from findings_text(data)
    yield from stalls_text(data)
    yield from _phases_text(data)
    peak = peak_sentence(data["memory"]) if data["memory"]["peak_bytes"] else ""
    on_devices = device_sentence(data)
    for sentence in filter(None, (on_devices, ranks_sentence(data["ranks"]), utilisation_sentence(data), peak)):
        yield BLANK
        yield Paragraph(sentence)
    window = "Per step" if data["recorded_steps"] else "Total"
    watched = "Per step" if data["steady_steps"] else "Total"
    where = f"device time{at_least(data)}" if data["devices"] else "self time"

    models = {row["model"] for row in data["modules"]}

    def line(row: Row) -> str:
        return location(row["file"], row["line"], row["function"])

    def function(row: Row) -> str:
        return f"{row['function']} ({row['library']})"

    def module(row: Row) -> str:
        name, is_only_model = module_name(row["model"], row["path"], row["type"]), len(models) == 1
        return name.removeprefix(f"{row['model']}.") if is_only_model and len(name) > _NAME_CELLS else name

    are_launches = all(row["kind"] == "runtime" for row in data["ops"][:1])  # as for graph replays
    if data["kernels"] and (are_launches or at_least(data)):
        yield from _top_text("Kernels", window, data["kernels"], lambda row: row["short_name"])
    if not (data["kernels"] and are_launches):
        yield from _top_text(f"Operators, by {where}", window, data["ops"], lambda row: row["name"])
    yield from _top_text(f"Modules, by {where}", window, data["modules"], module)
    yield from _top_text(f"Lines, by {where}", window, data["device_lines"], line)
    yield from _top_text("Lines, by host time" if data["devices"] else "Lines", watched, data["lines"], line)
    yield from _top_text("Library functions in the phase `other`", watched, data["library_calls"], function)
    yield from _top_text("Lines in DataLoader workers", watched, data["worker_lines"], line)
    if sentences := facts(data):
        yield BLANK
        yield Paragraph(" ".join(sentences), "dim")


def _headline_text(data: Data) -> Document:
    if not data["kinds"]:
        yield Paragraph(f"{duration(data['total_ns'])} in all, with no steps", "bold")
    for position, sentence in enumerate(kind_sentences(data)):
        yield Paragraph(sentence, "" if position else "bold", indent="  ")
    if text := generation_sentence(data):
        yield Paragraph(text, indent="  ")
    if text := setting(data):
        yield Paragraph(text, "dim")


def kind_sentences(data: Data) -> Iterator[str]:
    for position, kind in enumerate(data["kinds"]):
        noun = "empty step" if position and kind["kind"] == "other" else KIND_NAMES[kind["kind"]]
        text = f"{counted(kind['steps'], noun)}, {duration(kind['step_ns'])}"
        if kind["steps"] > 1:
            text += f" {'at p50' if kind['kind'] == 'call' else 'each'} ({spread(kind)})"
        if kind["samples_per_second"]:
            text += f", {throughput(kind)}"
        yield text


def spread(kind: Row) -> str:
    tail = "p99" if kind["kind"] == "call" else "p95"
    return f"mean {duration(kind['step_mean_ns'])}, {tail} {duration(kind[f'step_{tail}_ns'])}"


def at_least(data: Data) -> str:
    """For the title of device time that is given by its launches, if some of it has none."""
    return ", at least" if data["device_coverage"] is not None and data["device_coverage"] < _NEARLY_ALL else ""


def throughput(kind: Row) -> str:
    unit = {"decode": "tokens", "prefill": "prompts"}.get(kind["kind"], "samples")
    return f"{rate(kind['samples_per_second'])} {unit}/s"


def generation_sentence(data: Data) -> str:
    if not (generation := data["generation"]):
        return ""
    parts = []
    if generation["time_to_first_token_ns"] is not None:
        caveats = {
            "the model's first call": generation["first_token_is_cold"],
            "slowed by the profiler": generation["first_token_is_profiled"],
            "one prefill step, without queueing": not data["processes"][0]["watched"],
        }
        remark = "; ".join(text for text, applies in caveats.items() if applies)
        parts.append(f"to first token {duration(generation['time_to_first_token_ns'])}" + f" ({remark})" * bool(remark))
    if generation["time_per_token_ns"] is not None:
        parts.append(f"per token {duration(generation['time_per_token_ns'])}")
    return f"Time {', '.join(parts)}"


def setting(data: Data) -> str:
    first, ranks = data["processes"][0], (data["ranks"] or {}).get("ranks", 1)
    shown = {process["rank"] for process in data["processes"]}
    device = first["device_name"]
    parts = [
        f"CPU with {counted(first['threads'], 'thread')}" if device == "CPU" and first["threads"] else device,
        (f"rank {first['rank']} of " * (len(shown) == 1) + counted(ranks, "rank")) if ranks > 1 else None,
        first["torch_version"] and f"torch {first['torch_version']}",
        first["git_commit"] and f"commit {first['git_commit'][:10]}",
        first["ending"] != "exit status 0" and first["ending"],
    ]
    return ", ".join(filter(None, parts))


def _phases_text(data: Data) -> Document:
    times = [data["phases"][f"{phase}_ns"] for phase in PHASES]
    whole = sum(times)
    block = BLOCKS[-1]
    title = "Phase, by the GPU's clock" if data["clock"] == "device" else "Phase"
    columns = [
        TextColumn(title, PHASES, is_text=True),
        TextColumn("Per step" if data["kinds"] else "Total", [duration(time) for time in times]),
        TextColumn("Share", [percent(time, whole) for time in times]),
        TextColumn("", [block * round(_BAR_CELLS * time / (whole or 1)) for time in times], is_text=True, style="cyan"),
    ]
    if launched := data["device_phases"]:
        columns.append(
            TextColumn(f"Device work{at_least(data)}", [duration(launched[f"{phase}_ns"]) for phase in PHASES])
        )
    yield TextTable(columns)


def least_busy_of(data: Data) -> Row:
    devices: list[Row] = data["devices_per_step"] or data["devices"]
    return max(devices, key=lambda row: row["idle_ns"] / (row["span_ns"] or 1))


def device_sentence(data: Data) -> str:
    if not (devices := data["devices"]):
        return ""
    least_busy = least_busy_of(data)

    def share(key: str) -> str:
        return percent(least_busy[key], least_busy["span_ns"])

    causes = {
        "idle_host_ns": "waiting for the host",
        "idle_sync_ns": "drained by syncs",
        "idle_launch_ns": "launch delay",
        "idle_unknown_ns": "unknown",
    }
    which = f"least busy device (rank {least_busy['rank']})" if len(devices) > 1 else "device"
    text = f"The {which} ran {counted(least_busy['kernels'], 'kernel')} and was busy {share('busy_ns')} of "
    text += "a mean step of " * bool(data["devices_per_step"]) + duration(least_busy["span_ns"])
    if least_busy["exposed_comm_ns"]:
        text += f", {share('exposed_comm_ns')} only communicating"
    if idle := [f"{share(key)} {cause}" for key, cause in causes.items() if least_busy[key]]:
        text += f". Idle: {', '.join(idle)}"
    return text + "."


def utilisation_sentence(data: Data) -> str:
    if not data["flops_per_step"]:
        return ""
    text = f"{'A step' if data['kinds'] else 'The capture'} computes "
    text += ("at least " if (data["flops_coverage"] or 0) < 0.95 else "") + amount(data["flops_per_step"], "FLOP")
    text += f" (a multiply-add is 2), at {amount(data['flops_per_second'], 'FLOP/s')}."
    if data["mfu"] is not None:
        peak, mfu, hfu = data["peaks"][0], fine_percent(data["mfu"]), fine_percent(data["hfu"])
        text += f" MFU {mfu}{f' and HFU {hfu}' * (hfu != mfu)} of the {peak['source']} peak."
    text += f" Formulas cover {covered(data['flops_coverage'])} of {'device' if data['devices'] else 'operator'} time."
    return text


def fine_percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def _top_text(title: str, unit: str, rows: list[Row], name: Callable[[Row], str]) -> Document:
    if rows:
        yield BLANK
        yield TextTable(
            [
                TextColumn(title.ljust(_NAME_CELLS), [name(row) for row in rows], is_text=True),
                TextColumn(unit.rjust(8), [duration(row["amount_ns"]) for row in rows]),
                TextColumn("Share", [percent(row["share"]) for row in rows]),
            ],
        )


def _recorded(data: Data) -> str:
    noun, steps = "call" if data["kind"] == "call" else "step", float(data["recorded_steps"])
    if steps < _NEARLY_ALL:
        return f"{percent(steps)} of one {noun}"
    return "about " * (abs(steps - round(steps)) > 1 - _NEARLY_ALL) + counted(round(steps), f"recorded {noun}")


def facts(data: Data) -> list[str]:
    found = []
    if data["startup_ns"] is not None:
        warmup = f"{duration(data['warmup_ns'])} ({counted(data['warmup_steps'], 'step')})"
        if data["startup_ns"] >= _NOTICEABLE_NS:
            found.append(f"Start-up took {duration(data['startup_ns'])}")
            found[0] += f" and warm-up {warmup}." if data["warmup_steps"] else "."
        elif data["warmup_steps"]:
            found.append(f"Warm-up took {warmup}.")
        if data["recorded_steps"] and data["processes"][0]["watched"]:
            found.append(f"Operators and modules are from {_recorded(data)}.")
    if (slowdown := (data["findings_basis"] or {}).get("window_slowdown")) and slowdown >= 1.2:
        found.append(f"Those ran {slowdown:.1f} times slower than the rest, which the figures allow for.")
    if at_least(data):
        found.append(f"{percent(1 - data['device_coverage'])} of device time has no launch call in the capture.")
    if data["generation"] and (data["generation"]["between_ns"] or 0) > data["step_mean_ns"]:
        found.append(f"Between generations {duration(data['generation']['between_ns'])} passed, which is in no step.")
    if data["user_paused_ns"]:
        found.append(f"The program paused the recording for {duration(data['user_paused_ns'])}, which is not counted.")
    if data["gc_ns"] and data["gc_ns"] > data["step_mean_ns"] / 200:
        found.append(f"Garbage collection takes {duration(data['gc_ns'])} a step.")
    if data["peak_resident_bytes"]:
        on_gpu = f", and {size(data['peak_device_bytes'])} on the GPU" if data["peak_device_bytes"] else ""
        found.append(f"The process's memory reached {size(data['peak_resident_bytes'])}{on_gpu}.")
    return found
