"""Figures and names as a person reads them."""

import math
import os

UNKNOWN = "-"
KIND_NAMES = {
    "train": "training step",
    "eval": "evaluation step",
    "inference": "inference step",
    "prefill": "prefill step",
    "decode": "decode step",
    "mixed": "mixed step",
    "call": "call",
    "other": "step",
}


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def duration(nanoseconds: float | None) -> str:
    if not nanoseconds:
        return UNKNOWN if nanoseconds is None else "0"
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size * 0.9995:
            return f"{_three_digits(nanoseconds / size)} {unit}"
    return f"{nanoseconds:.0f} ns"


def wait(nanoseconds: float) -> str:
    """Write a long time in whole units."""
    minutes, seconds = divmod(round(nanoseconds / 1e9), 60)
    if minutes < 5:
        return f"{60 * minutes + seconds} s"
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60:,} h {minutes % 60} min"


def size(number_of_bytes: int | None) -> str:
    if number_of_bytes is None:
        return UNKNOWN
    if number_of_bytes < 0:
        return f"-{size(-number_of_bytes)}"
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if number_of_bytes >= scale:
            return f"{_three_digits(number_of_bytes / scale)} {unit}"
    return f"{number_of_bytes} B" if number_of_bytes else "0"


def amount(value: float | None, unit: str = "") -> str:
    """Write a figure with a decimal prefix, as peaks are quoted."""
    if not value:
        return UNKNOWN if value is None else "0"
    for prefix, scale in (("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale * 0.9995:
            return f"{_three_digits(value / scale)} {prefix}{unit}"
    return f"{value:.0f} {unit}".rstrip()


def rate(per_second: float) -> str:
    return _three_digits(per_second)


def percent(part: float | None, whole: float | None = 1) -> str:
    if part is None or not whole:
        return UNKNOWN
    return "<1%" if 0 < part / whole < 0.005 else f"{part / whole:.0%}"


def covered(share: float | None) -> str:
    """Write a share rounded down, so that 100% means all."""
    return percent(share and math.floor(100 * share) / 100)


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """Write a count with its noun. A mean over steps need not be whole, and no count gets an exponent."""
    number = f"{count:,.0f}" if count >= 99.95 else f"{round(count, 1 if count >= 0.95 else 2):g}"
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def printable(text: str) -> str:
    """Escape the control characters and line breaks that a label may hold, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_utf8(text: str) -> str:
    """Replace what is not valid text, which a file name or a command line can hold."""
    return text.encode(errors="replace").decode()


def location(file: str, line: int | None, function: str | None) -> str:
    inside = file.removeprefix(os.getcwd() + os.sep)
    return f"{inside}:{line}" + ("" if not function or function.startswith("<") else f" in {function}")


def module_name(model: str, path: str, kind: str | None) -> str:
    return f"{model}.{path}" + (f" ({kind})" if kind and kind not in path else "") if path else model
