"""What joins the views: how operators, kernels, modules and lines belong together, and the text of those lines."""

from typing import Any

import numpy as np

from stepscope.analyses.causes import causes, nested_calls
from stepscope.contract.results import Located
from stepscope.output.html.names import module_label, place
from stepscope.output.html.source_text import SourceText
from stepscope.output.html.view import Budget, Subject, View
from stepscope.store.arrays import Pool

_AMOUNTS = ("calls", "self_cpu_ns", "flops", "bytes", "launches", "device_ns", "held_bytes")
_MOST_QUOTED = 200


def connections(subject: Subject, budget: Budget) -> View:
    """This is `Connections` in web/src/selection/causes.ts. Names are positions in `texts`, where 0 is none."""
    found, texts = causes(subject.database, subject.memory_history, budget.causes), Pool[str]({"": 0})
    names = {
        "operator": [row["operator"] for row in found.rows],
        "kernel": [subject.kernel_labels.get(row["kernel"] or "") for row in found.rows],
        "module": [module_label(row["model"], row["path"]) for row in found.rows],
        "line": [place(row["file"], row["line"]) for row in found.rows],
    }
    nested = [
        (texts[row["caller"]], texts[row["callee"]], row["cpu_ns"], row["device_ns"])
        for row in nested_calls(subject.database, 2 * budget.rows)
    ]
    classes = {
        (texts[module_label(row["model"], row["path"]) or ""], texts[row["type"]])
        for row in subject.database.rows("FROM modules WHERE type IS NOT NULL ORDER BY model, path")
    }
    return {
        "names": {kind: np.array([texts[each or ""] for each in column]) for kind, column in names.items()},
        "amounts": {key: _compact([dict(row)[key] for row in found.rows]) for key in _AMOUNTS},
        "left_out": found.total_rows - len(found.rows),
        "nested": np.array(nested),
        "classes": np.array(sorted(classes)),
        "texts": list(texts),
        "totals": subject.totals,
        "quoted": [] if subject.is_shared else _quoted(subject),
    }


def _compact(values: list[object]) -> list[object]:
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in values]


def _quoted(subject: Subject) -> list[View]:
    """Quote the lines that findings and tables name, each without its neighbours."""
    summary, text = subject.summary, SourceText(subject.source, subject.summary)
    groups = summary["hang"]["groups"] if summary["hang"] else []
    named: list[Any] = [*groups, *summary["findings"], *summary["stalls"], *summary["trials"]]
    named += [*summary["library_calls"], *summary["device_library_calls"], *subject.lines["rows"]]
    named += subject.database.rows(
        "SELECT file, line FROM graph_breaks UNION SELECT file, line FROM blocks ORDER BY ALL"
    )
    lines = [Located(file=each["file"], line=each["line"], function=each.get("function")) for each in named]
    by_place: dict[str | None, Located] = {}
    for each in (each for each in lines if each["file"]):
        by_place.setdefault(place(each["file"], each["line"]), each)
    return [
        {"place": at, "function": each["function"], "excerpt": text.excerpt(each)}
        for at, each in list(by_place.items())[:_MOST_QUOTED]
    ]
