"""A hang as text: the verdict, where each rank is, and the stacks of all threads."""

from collections.abc import Iterator

from stepscope.analyses.hangs import HangResult, ThreadRow
from stepscope.contract.units import counted, location, wait
from stepscope.launch.hangs.verdict import Hang, Hangs, RankGroup, headline, ranks_named
from stepscope.output.document import BLANK, Document, Paragraph

_MOST_GROUPS = 8
_INNER_FRAMES = 4  # of a library, at the end of a stack


def hang_sentences(hang: Hang | None) -> Iterator[str]:
    if not hang:
        return
    yield headline(hang)
    if len(hang["groups"]) > 1:
        yield from map(_group_sentence, hang["groups"][:_MOST_GROUPS])
    if hang["advice"]:
        yield hang["advice"]


def hang_text(hang: Hang | None) -> Document:
    for position, sentence in enumerate(hang_sentences(hang)):
        yield Paragraph(f"  {sentence}", indent="    ") if position else Paragraph(sentence, "bold red")
    if hang:
        yield BLANK


def pause_sentences(found: Hangs) -> Iterator[str]:
    """Name the longest pause of each kind."""
    for pause in {each["kind"]: each for each in sorted(found["pauses"], key=lambda each: each["silent_ns"])}.values():
        at = f" at {location(pause['file'], pause['line'], None)}" if pause["file"] else ""
        then = "and then the job went on" if pause["state"] == "withdrawn" else f"in a pause ({pause['kind']})"
        yield f"No step ended for {wait(pause['silent_ns'])}{at}, {then}."


def threads_text(result: HangResult) -> Document:
    yield from hang_text(result["hang"])
    if not result["hang"]:
        yield Paragraph(" ".join(["No hang was found.", *pause_sentences(result)]))
        if result["rows"]:
            yield Paragraph("These were the threads in the latest of those times.")
            yield BLANK
    for row in result["rows"]:
        yield from _thread_text(row)


def _group_sentence(group: RankGroup) -> str:
    at = f", at {location(group['file'], group['line'], group['function'])}" if group["file"] else ""
    step = "" if group["step"] is None else f", step {group['step']:,}"
    return f"{ranks_named(group['ranks'])}{step}{at}: {group['activity']}."


def thread_title(row: ThreadRow) -> str:
    process = {"rank": "", "worker": ", DataLoader worker"}.get(row["process"], f", child {row['process']}")
    copies = f" ({counted(row['threads'], 'thread')})" if row["threads"] > len(row["ranks"]) else ""
    return f"{ranks_named(row['ranks'])}{process}, {row['thread']}{copies}: {row['state']}"


def _thread_text(row: ThreadRow) -> Document:
    yield Paragraph(thread_title(row), "bold", "  ")
    stack, skipped = row["stack"], 0
    for position, frame in enumerate(stack):
        if not frame["is_users"] and position < len(stack) - _INNER_FRAMES:
            skipped += 1
            continue
        if skipped:
            yield Paragraph(f"  ({counted(skipped, 'frame')} in libraries)", "dim")
        file, skipped = frame["file"] or "", 0
        file = file if frame["is_users"] else file.rpartition("-packages/")[2]
        yield Paragraph(
            f"  {location(file, frame['line'], frame['function'])}", "" if frame["is_users"] else "dim", wraps=False
        )
    yield BLANK
