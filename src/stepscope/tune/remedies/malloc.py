"""Raises glibc's thresholds on a CPU, so that each step need not fault in again the pages that the last one freed."""

import os
import platform
from collections.abc import Iterator

from stepscope.tune.editing.edits import after_imports
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program, Way, edited

_VARIABLES = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(1 << 28)}
_CODE = """\
if platform.libc_ver()[0] == "glibc":  # Keep freed memory for the next step.
    ctypes.CDLL(None).mallopt(-1, 1 << 30)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-3, 1 << 28)  # M_MMAP_THRESHOLD
"""
_NS_PER_FAULT = 700


def changes(program: Program) -> Iterator[Change]:
    survey = program.survey
    share = survey.page_faults * _NS_PER_FAULT / survey.loop_ns
    is_set = _VARIABLES.keys() & os.environ.keys()
    if not program.on_gpu and share >= WORTH_A_TRIAL / 3 and platform.libc_ver()[0] == "glibc" and not is_set:
        settings = " ".join(f"{name}={value}" for name, value in _VARIABLES.items())
        yield Change(
            label="malloc keeps memory",
            instruction=f"Start the program with {settings}.",
            ways=[edited([after_imports(program.main_file, _CODE, "platform", "ctypes")]), Way(environment=_VARIABLES)],
            promise=share,
        )
