"""The result of `stepscope doctor`, and its text."""

from itertools import groupby
from typing import Annotated, Literal, TypedDict

from stepscope.contract.results import TableResult
from stepscope.contract.units import counted
from stepscope.output.document import BLANK, Document, Paragraph

_NAMES = {"python": "Python", "cuda": "CUDA", "driver": "driver API", "rocm": "ROCm"}
_STYLES = {"pass": "", "fail": "bold red", "skipped": "dim"}
_MARGIN = " " * 22


class Versions(TypedDict):
    """The versions in the environment that was checked. One that is absent, or could not be read, is null."""

    stepscope: Annotated[str, "The version of stepscope that ran the checks"]
    python: Annotated[str | None, "Python's version"]
    torch: Annotated[str | None, "PyTorch's version"]
    cuda: Annotated[str | None, "The version of CUDA that torch was built for"]
    driver: Annotated[str | None, "The newest version of CUDA that the driver supports"]
    rocm: Annotated[str | None, "The version of ROCm that torch was built for"]


class CheckRow(TypedDict):
    """One check on one kind of device."""

    device: Annotated[str | None, "`CPU`, a GPU's name, or a skipped kind such as `GPU`; null for `environment`"]
    check: Annotated[str, "One of [the checks](commands.md#doctor), or `environment` or `job`"]
    result: Annotated[Literal["pass", "fail", "skipped"], "How the check ended"]
    detail: Annotated[str, "What was found, or why the check was skipped"]
    remedy: Annotated[str | None, "What to do about a failure"]


class DoctorResult(TableResult[CheckRow]):
    """Whether recording works on this machine."""

    passed: Annotated[bool, "No check failed"]
    versions: Annotated[Versions, "What is installed"]


def doctor_text(result: DoctorResult) -> Document:
    versions = (f"{_NAMES.get(name, name)} {version}" for name, version in result["versions"].items() if version)
    yield Paragraph(", ".join(versions))
    for device, rows in groupby(result["rows"], lambda row: row["device"]):
        yield BLANK
        if device:
            yield Paragraph(device, "bold")
        for row in rows:
            line = f"  {row['result']:8}{row['check']:12}{row['detail']}"
            yield Paragraph(line, _STYLES[row["result"]], _MARGIN)
            if row["remedy"]:
                yield Paragraph(f"{_MARGIN}Remedy: {row['remedy']}", "", _MARGIN)
    yield BLANK
    failures = sum(row["result"] == "fail" for row in result["rows"])
    verdict = f"{counted(failures, 'check')} failed." if failures else "No check failed."
    yield Paragraph(verdict, "bold red" if failures else "bold green")
