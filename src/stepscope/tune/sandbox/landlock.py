"""The backend for where namespaces are forbidden: Landlock denies all writes, and the trial works in a mirror.

Landlock does not guard a file's mode, owner, times and attributes, nor tell old files in /dev/shm from new ones. The
supervisor does both as it answers the trial's calls.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct

from stepscope.tune.sandbox import calls
from stepscope.tune.sandbox.linux import call, forbid_privileges, is_within
from stepscope.tune.sandbox.mirror import Mirror
from stepscope.tune.sandbox.trial import Trial

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_TRUNCATION_VERSION = 3
_WRITE, _REMOVE_FILE, _MAKE_FILE, _TRUNCATE = 1 << 1, 1 << 5, 1 << 8, 1 << 14
_ALL_CHANGES = _WRITE | 0x7FF0


class Landlock:
    """Confines this process, and those that it starts, from the moment it is made."""

    def __init__(self, trial: Trial) -> None:
        self._ours = (trial.folder, trial.shared)
        self._segments: set[str] = set()  # what the trial has made in /dev/shm
        self._restrict()
        self._mirror = Mirror(trial)
        self.trial = self._mirror.redirect()
        os.chdir(self.trial.work)

    def intercept(self) -> int | None:
        return calls.intercept(calls.KINDS)

    def handle(self, made: calls.Call) -> int | None:
        kind, flags, reach = made.kind, made.flags, self._mirror.reach
        if kind == "make" and os.path.lexists(made.paths[0]):
            return None  # it fails by itself, and a dataset's folder need not be mirrored for that
        if kind == "mark":
            # Which of a link and its target is meant depends on the call, so both must be the trial's own.
            places = (reach(made.paths[0], is_followed=False), reach(made.paths[0]))
            if all(is_within(place, *self._ours) for place in places):
                return None
            # `touch` creates a file only if it is told that there is none.
            is_missing = not os.path.lexists(places[0]) and not places[0].endswith(" (deleted)")
            return errno.ENOENT if is_missing else 0
        is_followed = kind in ("open", "write", "enter") and not flags & os.O_EXCL
        for path in made.paths:
            place = reach(path, is_followed=is_followed, is_emptied=kind == "open" and bool(flags & os.O_TRUNC))
            if kind != "enter" and is_within(place, "/dev") and not is_within(place, *self._ours):
                self._guard_memory(place, made, path)
        return None

    def close(self) -> None:
        for path in list(self._segments):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _guard_memory(self, place: str, made: calls.Call, path: str) -> None:
        """Let the trial change only those files under /dev that it has made itself."""
        is_in_memory = os.path.dirname(place) == "/dev/shm"
        if place in self._segments:
            if made.kind == "remove":
                self._segments.remove(place)
        elif is_in_memory and not os.path.lexists(place):
            if path == made.paths[-1] and made.kind != "remove" and (made.kind != "open" or made.flags & os.O_CREAT):
                self._segments.add(place)
        elif os.path.isfile(place) or is_within(os.path.dirname(place), "/dev/shm"):
            is_taken = made.kind == "open" and made.flags & os.O_EXCL and os.path.lexists(place)
            raise OSError(errno.EEXIST if is_taken else errno.EACCES, place)

    def _restrict(self) -> None:
        version = 0
        with contextlib.suppress(OSError):
            version = call("syscall", _CREATE, None, 0, 1)
        if version < _TRUNCATION_VERSION:
            raise OSError("it is too old to stop truncation" if version else "it is switched off or missing")
        rules = call("syscall", _CREATE, struct.pack("Q", _ALL_CHANGES), 8, 0)
        content = _WRITE | _TRUNCATE
        allowed = dict.fromkeys(self._ours, _ALL_CHANGES) | {"/dev": content, "/proc": content}
        allowed |= {"/dev/shm": _MAKE_FILE | _REMOVE_FILE, "/proc/self/fd/2": content}  # the last is the trial's output
        for path, rights in allowed.items():
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(path, os.O_PATH)
                call("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, descriptor), 0)
                os.close(descriptor)
        forbid_privileges()
        call("syscall", _RESTRICT, rules, 0)
        os.close(rules)
