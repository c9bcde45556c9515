"""The result of `stepscope doctor` as text."""

from itertools import groupby

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.units import counted
from stepscope.output.terminal import print_line

_NAMES = {"python": "Python", "cuda": "CUDA", "driver": "driver API", "rocm": "ROCm"}
_STYLES = {"pass": "", "fail": "bold red", "skipped": "dim"}
_MARGIN = " " * 22


def print_doctor(console: Console, data: Data) -> None:
    versions = (f"{_NAMES.get(name, name)} {version}" for name, version in data["versions"].items() if version)
    print_line(console, ", ".join(versions))
    for device, rows in groupby(data["rows"], lambda row: row["device"]):
        console.print()
        if device:
            print_line(console, device, "bold")
        for row in rows:
            line = f"  {row['result']:8}{row['check']:12}{row['detail']}"
            print_line(console, line, _STYLES[row["result"]], _MARGIN)
            if row["remedy"]:
                print_line(console, f"{_MARGIN}Remedy: {row['remedy']}", "", _MARGIN)
    console.print()
    failures = sum(row["result"] == "fail" for row in data["rows"])
    verdict = f"{counted(failures, 'check')} failed." if failures else "No check failed."
    print_line(console, verdict, "bold red" if failures else "bold green")
