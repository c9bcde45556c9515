"""Turns the state of the search into the rows that are stored."""

from collections.abc import Iterator, Mapping, Sequence

from stepscope.analyses.tuning import Measurement, PatchRow, Status, TrialRow
from stepscope.contract.redaction import redact_source
from stepscope.tune.candidates import Contender, Patch
from stepscope.tune.measuring.bench import Bench
from stepscope.tune.measuring.checking import Verdict
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.remedies.change import Change
from stepscope.tune.search import LEAST_GAIN, is_gain, payback_step

_WIDE = 1.1  # An interval that reaches this far does not show that there is no gain.
_ORDER: list[Status] = ["faster", "no_gain", "unknown", "slower", "out_of_memory", "timed_out", "failed", "not_tried"]


def trial_row(bench: Bench, contender: Contender, patches: Mapping[str, Patch], left_out: str | None) -> TrialRow:
    change, measurement = contender.change, _measurement(bench, contender.entry)
    if measurement["status"] == "faster":
        measurement["remarks"] += filter(None, (left_out, change.caution))
    return {
        "remedy": contender.remedy,
        "label": change.label,
        **measurement,
        "instruction": change.instruction,
        "file": change.site.file if change.site else None,
        "line": change.site.line if change.site else None,
        "patch": next((name for name, patch in patches.items() if contender in patch.contenders), None),
        "is_by_hand": not contender.way.edits,
        "on_top_of": [each.change.label for each in contender.on_top_of],
    }


def given_row(bench: Bench, entry: Entry, name: str) -> TrialRow:
    return {
        "remedy": "patch",
        "label": entry.label,
        **_measurement(bench, entry),
        "instruction": "Apply the patch.",
        "file": None,
        "line": None,
        "patch": name,
        "is_by_hand": False,
        "on_top_of": [],
    }


def patch_row(bench: Bench, entry: Entry, name: str, changes: Sequence[Change], text: bytes) -> PatchRow:
    measurement, labels = _measurement(bench, entry), [each.label for each in changes]
    measurement["remarks"] += filter(None, (each.caution for each in changes))
    step_ns = round(bench.step_ns / measurement["speedup"]) if bench.step_ns and measurement["speedup"] else None
    diff = redact_source(text.decode(errors="replace"))
    return {"file": name, "changes": labels, **measurement, "step_ns": step_ns, "diff": diff}


def in_order(rows: list[TrialRow]) -> list[TrialRow]:
    return sorted(rows, key=lambda row: (_ORDER.index(row["status"]), -(row["speedup"] or 0)))


def _measurement(bench: Bench, entry: Entry) -> Measurement:
    speedup = None if entry.failure else bench.speedup(entry)
    verdict = (None if entry.failure else entry.verdict) or Verdict("unverified")
    if bench.may_differ_by_draws(entry):
        verdict = Verdict("unverified", remark="Its results differ, perhaps only by the random numbers.")
    return {
        "status": _status(bench, entry),
        "speedup": speedup.estimate if speedup else None,
        "speedup_low": speedup.low if speedup else None,
        "speedup_high": speedup.high if speedup else None,
        "steady_speedup": entry.speedup_once_compiled if speedup else None,
        "basis": "measured",
        "results": verdict.results,
        "difference": verdict.difference,
        "differs_in": verdict.differs_in,
        "peak_bytes": entry.evidence.peak_bytes if entry.evidence else None,
        "one_off_ns": round(entry.one_off_ns or 0),
        "payback_step": payback_step(bench, entry),
        "rounds": len(entry.rounds),
        "remarks": list(filter(None, _remarks(bench, entry, verdict))),
    }


def _status(bench: Bench, entry: Entry) -> Status:
    if entry.failure:
        return entry.failure.status
    if not (speedup := bench.speedup(entry)):
        return "unknown" if entry.busy_rounds else "not_tried"
    if is_gain(speedup):
        return "faster"
    if speedup.high < 1 and speedup.estimate <= 1 / LEAST_GAIN:
        return "slower"
    return "unknown" if speedup.high > _WIDE and speedup.estimate >= LEAST_GAIN else "no_gain"


def _remarks(bench: Bench, entry: Entry, verdict: Verdict) -> Iterator[str]:
    if entry.failure:
        yield entry.failure.cause
        return
    if entry.busy_rounds and not entry.rounds:
        yield "The machine was too busy to tell."
    yield verdict.remark
    if bench.baseline.compiles_in_laps and entry.rounds and not entry.compiles_in_laps:
        steady = entry.speedup_once_compiled
        then = f"Once its compiling is over, the speed-up is {steady:.2f}x." if steady else "That part is a one-off."
        yield f"Part of this gain is the time in which the unchanged program compiled again. {then}"
