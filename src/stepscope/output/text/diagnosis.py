"""The verdict, findings and stalls as text."""

from collections.abc import Iterator

from stepscope.contract.results import Located
from stepscope.contract.units import counted, duration, location, percent
from stepscope.contract.warnings import KERNELS_LOST, WORK_OUTSIDE_WINDOW, has_warning
from stepscope.diagnose.findings import Finding
from stepscope.diagnose.headroom import Gap
from stepscope.diagnose.rules import RULES
from stepscope.diagnose.stalls import Stall
from stepscope.diagnose.summary import Summary
from stepscope.output.document import BLANK, Document, Paragraph

HEADROOM_TITLE = "Where the most room is left (upper bounds, not estimates)"
_MARGIN = " " * 3
_MUCH_OF_THE_TIME = 0.05
_MOST_STALLS = 10
_NOTICEABLY_LONGER = 1.1
_LITTLE_TO_SAVE = 0.25  # With findings of less than this share of the step, the headroom is shown too.


def verdict_text(summary: Summary) -> Document:
    """A hang or a fatal lack of memory stands above, and is the verdict itself. So is a leak, if nothing is slow."""
    failure, leaks = summary["memory"]["out_of_memory"], summary["memory"]["growth"] and not summary["findings"]
    if (basis := summary["findings_basis"]) is None or summary["hang"] or (failure and failure["is_fatal"]) or leaks:
        return
    if summary["findings"]:
        verdict, style = _largest_finding(*summary["findings"]), "bold"
    else:
        verdict = " ".join(_without_a_finding(summary, basis["has_operators"]))
        style = "bold red" if has_warning(summary["warnings"], KERNELS_LOST) else "bold"
    yield Paragraph(f"{'Before any patch' if summary['tuning'] else 'Verdict'}: {verdict}", style, "  ")
    yield BLANK


def _largest_finding(first: Finding, *others: Finding) -> str:
    at = f", at {location(first['file'], first['line'], None)}" if first["file"] else ""
    saving = f"Fixing that would save about {percent(first['share'])} of the time"
    if others:
        rest = percent(sum(each["share"] for each in others))
        saving += f", and {counted(len(others), 'smaller fix', 'smaller fixes')} another {rest}"
    return f"{first['title']}{at}. {saving}."


def _without_a_finding(summary: Summary, has_operators: bool) -> Iterator[str]:
    yield nothing_found(summary)
    if _stalls_matter(summary):
        longest = max(summary["stalls"], key=lambda stall: stall["duration_ns"])
        yield f"{stalls_headline(summary['stalls'])}. The longest was step {longest['step']}: {longest['cause']}."
    elif summary["headroom"] and shows_headroom(summary) and has_operators:
        gap = summary["headroom"][0]
        yield f'The most room is in "{gap["name"]}": at most {percent(gap["share"])} of the time.'


def findings_text(summary: Summary) -> Document:
    if (basis := summary["findings_basis"]) is None:
        return
    for number, finding in enumerate(summary["findings"], 1):
        is_of_one_rank = len(summary["processes"]) > 1 and not RULES[finding["kind"]].is_about_all_ranks
        on_rank = f" on rank {basis['rank']}" if is_of_one_rank else ""
        amount = _saving(finding, is_per_step=bool(summary["kinds"]))
        yield Paragraph(f"{number}. Save about {amount}{on_rank}: {finding['kind']}", "bold", _MARGIN)
        yield Paragraph(f"{_MARGIN}{finding['title']}.", "bold", _MARGIN)
        yield from _location(finding, _MARGIN)
        yield Paragraph(_MARGIN + " ".join(finding["evidence"]), "dim", _MARGIN)
        yield Paragraph(f"{_MARGIN}Fix: {finding['fix']}", "", _MARGIN)
        if to_change := change_sentence(finding):
            yield Paragraph(_MARGIN + to_change, "cyan", _MARGIN)
        yield BLANK
    if shows_headroom(summary):
        yield from _headroom_text(summary)


def change_sentence(finding: Finding) -> str:
    places = [location(each["file"] or "", each["line"], each["function"]) for each in finding["lines_to_change"]]
    return f"The change is probably at {' or '.join(places)}." if places else ""


def shows_headroom(summary: Summary) -> bool:
    has_failed = has_warning(summary["warnings"], KERNELS_LOST)
    return not has_failed and sum(finding["share"] for finding in summary["findings"]) < _LITTLE_TO_SAVE


def gap_sentence(gap: Gap) -> str:
    at_best = f"{duration(gap['saving_ns'])} ({percent(gap['share'])})"
    if gap["efficiency"] is None:
        return f"{gap['name']} takes {duration(gap['time_ns'])}. Removing it would save {at_best}. {gap['hint']}"
    speed = percent(gap["efficiency"]) if gap["efficiency"] >= 0.01 else "under 1%"
    takes = f"{gap['name']} takes {duration(gap['time_ns'])}, at {speed} of the device's top speed."
    return f"{takes} Reaching it would save {at_best}. {gap['hint']}"


def _headroom_text(summary: Summary) -> Document:
    if summary["headroom"]:
        yield Paragraph(HEADROOM_TITLE, "bold")
        step_ns = summary["findings_basis"]["step_ns"] if summary["findings_basis"] else 0
        if len(summary["kinds"]) > 1 and step_ns > _NOTICEABLY_LONGER * (summary["step_mean_ns"] or 0):
            yield Paragraph(f"  A step here is {duration(step_ns)}, with the other kinds of step averaged in.", "dim")
    for gap in summary["headroom"]:
        yield Paragraph(f"  {gap_sentence(gap)}", indent="    ")
        yield from _location(gap, "    ")
    yield Paragraph("Not checked", "bold")
    for sentence in summary["unchecked"]:
        yield Paragraph(f"  {sentence}", "dim", "    ")
    yield BLANK


def nothing_found(summary: Summary) -> str:
    if has_warning(summary["warnings"], KERNELS_LOST):
        return "The recording failed: it has none of the GPU's kernels, so they could not be looked into."
    if (basis := summary["findings_basis"]) and not basis["has_operators"]:
        return "No known fault was found, though no operators were recorded to look into."
    if has_warning(summary["warnings"], WORK_OUTSIDE_WINDOW):
        return "No known fault was found, but a large cost lay outside the profiled steps."
    if _stalls_matter(summary):
        return "No known fault was found, apart from the stalls."
    return "No known fault was found."


def _stalls_matter(summary: Summary) -> bool:
    steady_ns = (summary["step_mean_ns"] or 0) * (summary["steady_steps"] or 0)
    return _lost_ns(summary["stalls"]) > _MUCH_OF_THE_TIME * steady_ns


def stalls_text(summary: Summary) -> Document:
    if not (stalls := summary["stalls"]):
        return
    yield Paragraph(stalls_headline(stalls), "bold")
    for stall in listed_stalls(stalls):
        yield Paragraph(f"  {stall_sentence(stall, summary)}", indent="    ")
        yield from _location(stall, "    ")
    for sentence in stall_remarks(summary):
        yield Paragraph(f"  {sentence}", "dim", "  ")
    yield BLANK


def stalls_headline(stalls: list[Stall]) -> str:
    return f"{counted(len(stalls), 'stall')} cost {duration(_lost_ns(stalls))}"


def listed_stalls(stalls: list[Stall]) -> list[Stall]:
    """Choose the stalls to show, preferring those with a ring and then the longest, and put them in order of step."""
    chosen = sorted(stalls, key=lambda stall: (not stall["ring"], -stall["duration_ns"]))[:_MOST_STALLS]
    return sorted(chosen, key=lambda stall: stall["step"])


def stall_sentence(stall: Stall, summary: Summary) -> str:
    took = "took" if stall["has_ended"] else "had not ended after"
    on_rank = f" on rank {stall['rank']}" if summary["ranks"] and summary["ranks"]["ranks"] > 1 else ""
    saved = f" {counted(stall['operators'] or 0, 'operator')} saved." if stall["ring"] else ""
    return (
        f"Step {stall['step']} {took} {duration(stall['duration_ns'])} (usually {duration(stall['usual_ns'])})"
        f"{on_rank}: {stall['cause']}.{saved}"
    )


def stall_remarks(summary: Summary) -> Iterator[str]:
    stalls = summary["stalls"]
    if _stalls_matter(summary):
        yield "Times per step are means, so they include this."
    if len(stalls) > _MOST_STALLS:
        yield f"`stepscope summary --format json` has the other {len(stalls) - _MOST_STALLS:,}."
    if any(process["tool"] == "ring" for process in summary["processes"]):
        return
    if with_rings := [stall for stall in stalls if stall["ring"]]:
        step = max(with_rings, key=lambda stall: stall["duration_ns"])["step"]
        yield f"For a stall's operators or timeline, add `--stall {step}` to `stepscope ops` or `stepscope report`."
    elif any(process["command"] and not process["flight_recorder"] for process in summary["processes"]):
        yield "With `stepscope run --flight-recorder`, a stall's operators are saved too."


def _saving(finding: Finding, is_per_step: bool) -> str:
    saving = duration(finding["saving_ns"]) + (" a step" if is_per_step else "")
    spread = f"{finding['basis']}, {_between(finding['saving_low_ns'], finding['saving_high_ns'])}"
    share = percent(finding["share"])
    if not finding["one_off_ns"]:
        return f"{saving} ({spread}, {share})"
    once = f"{duration(finding['one_off_ns'])} once"
    once_spread = f"{_between(finding['one_off_low_ns'], finding['one_off_high_ns'])}, {share} of all steps' time"
    if finding["saving_ns"]:
        return f"{saving} ({spread}) and {once} ({once_spread})"
    return f"{once} ({finding['basis']}, {once_spread})"


def _between(low_ns: int, high_ns: int) -> str:
    return f"{duration(low_ns)} to {duration(high_ns)}"


def _location(located: Located, margin: str) -> Document:
    if located["file"]:
        yield Paragraph(margin + location(located["file"], located["line"], located["function"]), "cyan", margin)


def _lost_ns(stalls: list[Stall]) -> int:
    return sum(stall["duration_ns"] - stall["usual_ns"] for stall in stalls)
