"""What the readers of torch's and MXNet's traces share. Both formats are arrays of Chrome's trace events in JSON."""

import re
from collections.abc import Iterable
from decimal import Decimal

import msgspec
import numpy as np

from stepscope.contract.warnings import DAMAGED_GZIP, NEGATIVE_DURATIONS, TRUNCATED, UNKNOWN_CATEGORIES
from stepscope.ingest.recording import Recording
from stepscope.store.arrays import Array

UNREADABLE = np.iinfo(np.int64).min  # in the place of a time
LARGEST_MICROSECONDS = 4 * 10**15  # as in kineto/scanner.c
USUAL_EVENT_BYTES = 4096  # few events are longer

# Below this many microseconds, neighbouring doubles are less than a nanosecond apart.
_EXACT_AS_DOUBLE = 2.0**43
_decode_doubles = msgspec.json.Decoder(list[float], strict=False).decode
_decode_decimals = msgspec.json.Decoder(list[Decimal]).decode


def last_boundary(boundary: re.Pattern[bytes], text: bytes) -> re.Match[bytes] | None:
    """Find the last match of what lies between two events. All of the text is searched only if its end has none."""
    found = list(boundary.finditer(text, max(0, len(text) - USUAL_EVENT_BYTES))) or list(boundary.finditer(text))
    return found[-1] if found else None


def nanoseconds(microseconds: list[msgspec.Raw]) -> Array:
    """Convert JSON numbers exactly; anything that is not a usable time becomes UNREADABLE."""
    array = b"[" + b",".join(microseconds) + b"]"
    try:
        doubles = np.array(_decode_doubles(array))
    except ValueError:
        doubles = np.array([np.nan])
    largest = np.abs(doubles).max(initial=0)
    if not largest < LARGEST_MICROSECONDS:
        if len(microseconds) == 1:
            return np.array([UNREADABLE])
        half = len(microseconds) // 2
        return np.concatenate([nanoseconds(microseconds[:half]), nanoseconds(microseconds[half:])])
    if largest >= _EXACT_AS_DOUBLE and b"." in array:
        return np.array([round(value * 1000) for value in _decode_decimals(array)], np.int64)
    return _from_doubles(doubles)


def report_damage_after_events(recording: Recording, name: str, damage: str | None) -> None:
    """Warn if a file's events are complete, but its compression failed a check."""
    recording.warn(DAMAGED_GZIP, bool(damage), f"{name}: {damage}, so some of its figures may be wrong.")


def report_cut_short(recording: Recording, name: str, cause: str, events_read: int, bytes_left: int) -> None:
    loss = f"the {bytes_left:,} bytes after them, and whatever followed, are lost"
    recording.warn(TRUNCATED, 1, f"{name} is incomplete: {cause}. {events_read:,} whole events were read; {loss}.")


def report_skipped_events(recording: Recording, backwards: int, unknown: int, unknown_kinds: Iterable[str]) -> None:
    recording.warn(NEGATIVE_DURATIONS, backwards, "Events that end before they start were left out.")
    kinds = ", ".join(repr(kind[:40]) for kind in sorted(unknown_kinds)[:5])
    recording.warn(UNKNOWN_CATEGORIES, unknown, f"Events of unknown kinds were left out: {kinds}.")


def _from_doubles(doubles: Array) -> Array:
    whole = np.floor(doubles)
    exact: Array = whole.astype(np.int64) * 1000 + np.rint((doubles - whole) * 1000).astype(np.int64)
    return exact
