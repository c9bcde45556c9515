"""What torch.compile has compiled, and why."""

import sys
from typing import Any

from stepscope.capture.user_code import file_name


def compilations() -> list[tuple[int, int, int, str, int, str, str | None]]:
    """Start, length, how often it had been compiled before, file, line, function and the guard that failed."""
    return [
        (
            *(1000 * each.start_time_us, 1000 * each.duration_us, int(each.compile_id.split("/")[-1].split("_")[0])),
            *(file_name(each.co_filename), each.co_firstlineno, each.co_name, _first_words(each.recompile_reason)),
        )
        for each in list(getattr(_utilities(), "_compilation_metrics", ()))
        if each.compile_id and each.co_filename and each.start_time_us and each.duration_us
    ]


def graph_breaks() -> list[tuple[str, int, str, str | None]]:
    """File, line, function and reason."""
    return [
        (file_name(place.filename), place.lineno, place.name, _first_words(each.reason))
        for each in list(getattr(_utilities(), "graph_break_reasons", ()))
        for place in each.user_stack[-1:]
        if each.graph_break
    ]


def _utilities() -> Any:
    return sys.modules.get("torch._dynamo.utils")


def _first_words(reason: str | None) -> str | None:
    """torch goes on to quote the program's source, which a run does not keep."""
    return reason and " ".join(reason.partition("\n")[0].partition("  # ")[0].split(": ", 1)[-1].split())[:160]
