"""The result of `stepscope doctor` as text."""

from itertools import groupby

from stepscope.analyses.table import Data
from stepscope.contract.units import counted
from stepscope.output.document import BLANK, Document, Paragraph

_NAMES = {"python": "Python", "cuda": "CUDA", "driver": "driver API", "rocm": "ROCm"}
_STYLES = {"pass": "", "fail": "bold red", "skipped": "dim"}
_MARGIN = " " * 22


def doctor_text(data: Data) -> Document:
    versions = (f"{_NAMES.get(name, name)} {version}" for name, version in data["versions"].items() if version)
    yield Paragraph(", ".join(versions))
    for device, rows in groupby(data["rows"], lambda row: row["device"]):
        yield BLANK
        if device:
            yield Paragraph(device, "bold")
        for row in rows:
            line = f"  {row['result']:8}{row['check']:12}{row['detail']}"
            yield Paragraph(line, _STYLES[row["result"]], _MARGIN)
            if row["remedy"]:
                yield Paragraph(f"{_MARGIN}Remedy: {row['remedy']}", "", _MARGIN)
    yield BLANK
    failures = sum(row["result"] == "fail" for row in data["rows"])
    verdict = f"{counted(failures, 'check')} failed." if failures else "No check failed."
    yield Paragraph(verdict, "bold red" if failures else "bold green")
