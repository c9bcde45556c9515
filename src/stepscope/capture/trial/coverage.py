"""Notes which of a patch's lines run. Tracing is slow, so this has a run of its own."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from stepscope.contract.trials import REACHED


def note_reached(wanted: Mapping[str, list[int]], run: str) -> None:
    """`wanted` has lines by their file's name. Each is appended to a file when it first runs, in whichever process."""
    waiting = {(name, line) for name, lines in wanted.items() for line in lines}

    def on_line(frame: FrameType, event: str, _: object) -> Callable[..., Any]:
        if event == "line" and (place := (os.path.basename(frame.f_code.co_filename), frame.f_lineno)) in waiting:
            waiting.discard(place)
            with open(os.path.join(run, REACHED), "a") as file:
                file.write(f"{place[0]}:{place[1]}\n")
        return on_line

    def on_call(frame: FrameType, *_: object) -> Callable[..., Any] | None:
        return on_line if frame.f_code.co_filename.rpartition(os.sep)[2] in wanted else None

    threading.settrace(on_call)
    sys.settrace(on_call)
