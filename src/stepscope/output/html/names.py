"""The one name that each line, module and kernel has on a page. Links and addresses find things by these names."""

import re
from collections import Counter

from stepscope.contract.units import location, module_name
from stepscope.costs.kernel_names import short_name
from stepscope.store.database import Database

_INSTALLED = re.compile(r".*/(?:site-packages|dist-packages|lib/python[\d.]+)/")


def place(file: str | None, line: int | None) -> str | None:
    if not file:
        return None
    return _INSTALLED.sub("", location(file, line or 0, None)).removesuffix(":0")


def module_label(model: str | None, path: str | None) -> str | None:
    return module_name(model, path, None) if model and path is not None else None


def kernel_labels(database: Database) -> dict[str, str]:
    """Give each kernel its short name, and each copy its own. Those that share one are numbered, the longest first."""
    rows = database.rows(
        "SELECT name, bool_or(kind = 'kernel') AS is_kernel FROM device_events GROUP BY name "
        "ORDER BY sum(duration_ns) DESC, name"
    )
    short = {row["name"]: short_name(row["name"]) if row["is_kernel"] else row["name"] for row in rows}
    sharers, met = Counter(short.values()), Counter[str]()
    for name, label in short.items():
        met[label] += 1
        short[name] = f"{label} #{met[label]}" if sharers[label] > 1 else label
    return short
