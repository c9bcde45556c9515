"""Keeps track of the ranges that torch has open during a window, and carries any label through its profiler.

torch writes a range's end into the buffers of the profile that saw it begin. If another has started since, that is
freed memory. So every range is ended with its window, and its owner's own ending then does nothing.
"""

import functools
import json
import os
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from stepscope.capture.process.log import Log
from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import End, Patches
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import features, profiler
from stepscope.contract.redaction import redact_text

_SAFE = re.compile(r"[ !#-\[\]-~]*")  # printable ASCII, less the double quote and the backslash
_PREFIX = "stepscope~"
_DISGUISED = re.compile(_PREFIX.encode() + rb"((?:[0-9a-f]{2})+)~")
_CHUNK_BYTES = 1 << 20


class TorchRanges:
    def __init__(self, log: Log) -> None:
        self.has_disguised = False
        self._log = log
        self._redact = functools.cache(redact_text)
        self._handles: list[weakref.ref[Any]] = []
        self._record_functions = WeakObjects()
        self._patches = Patches(lambda error: log.failure("following of ranges", error))
        self._patches.apply(PatchScope.WINDOW, {"range_followed": self._follow})

    def begin(self, label: str, values: Sequence[object] = ()) -> Any:
        """Open a range, and return a handle for `profiler.end_range`."""
        handle = profiler.begin_range(self._disguise(label), values)
        if handle is not None or features.RANGES.is_usable(self._log):
            self._handles.append(weakref.ref(handle))  # this runs inside the range, so it must be quick
        return handle

    def end_all(self) -> None:
        self._patches.undo()
        for user_range in self._record_functions.living():
            profiler.end_record_function(user_range)
        for reference in self._handles[::-1]:
            if (handle := reference()) is not None:
                profiler.end_range(handle)

    def _disguise(self, label: str) -> str:
        """Encode a label that torch would spoil: it writes quotes bare, and non-ASCII names as `unknown`."""
        label = self._redact(label)  # torch writes it straight into the trace
        if _SAFE.fullmatch(label) and _PREFIX not in label:
            return label
        self.has_disguised = True
        return f"{_PREFIX}{label.encode(errors='replace').hex()}~"

    def _follow(self, args: tuple[Any, ...], _: object) -> End | None:
        user_range, label = args[0], args[0].name
        self._record_functions.add(user_range)
        if type(label) is not str or (disguised := self._disguise(label)) == label:
            return None
        user_range.name = disguised
        return lambda *_: setattr(user_range, "name", label)


def restore_labels(path: str) -> None:
    """Rewrite a JSON file from torch with the true labels."""

    def true_label(found: re.Match[bytes]) -> bytes:
        return json.dumps(bytes.fromhex(found[1].decode()).decode(errors="replace"))[1:-1].encode()

    rewrite(path, lambda chunk: _DISGUISED.sub(true_label, chunk))


def rewrite(path: str, change: Callable[[bytes], bytes]) -> None:
    """Pass a large file through `change`, in chunks of whole lines."""
    with open(path, "rb") as old, open(f"{path}.new", "wb") as new:
        while chunk := old.read(_CHUNK_BYTES) + old.readline():
            new.write(change(chunk))
    os.replace(f"{path}.new", path)
