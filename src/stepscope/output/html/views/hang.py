"""A job's hang: where each rank was, and the stack of every thread."""

from stepscope.analyses.hangs import ThreadRow, hang_with_threads
from stepscope.launch.hangs.verdict import headline, ranks_named
from stepscope.output.columns import ColumnSpec
from stepscope.output.html.names import place
from stepscope.output.html.tables import LINE, table
from stepscope.output.html.view import Absent, Budget, Subject, View
from stepscope.output.text.hangs import thread_title

_COLUMNS = (
    ColumnSpec("who", "Ranks", "text"),
    LINE,
    ColumnSpec("step", "Steps done", "count"),
    ColumnSpec("activity", "Doing", "text"),
)
_MOST_THREADS = 100
_MOST_FRAMES = 100


def view(subject: Subject, budget: Budget) -> View:
    if not (hang := subject.summary["hang"]):
        raise Absent("")
    threads = hang_with_threads(subject.source, {"hang": hang, "pauses": [], "warnings": []})["rows"]
    groups = [{**each, "who": ranks_named(each["ranks"])} for each in hang["groups"]]
    return {
        "headline": headline(hang),
        "lead": hang["advice"] or "",
        "tables": [table("Where each rank was", groups, _COLUMNS, budget.rows)],
        "threads": [_thread(each) for each in threads[: min(_MOST_THREADS, budget.rows)]],
        "total_threads": len(threads),
        "notes": [],
    }


def _thread(row: ThreadRow) -> View:
    frames = [
        {"place": place(each["file"], each["line"]), "function": each["function"], "is_users": each["is_users"]}
        for each in row["stack"][-_MOST_FRAMES:]
    ]
    return {"title": thread_title(row), "frames": frames}
