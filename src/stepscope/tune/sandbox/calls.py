"""Has a trial's calls that change files wait for its supervisor, by seccomp, so that a backend can prepare for them."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import select
import struct
from collections.abc import Callable, Collection
from typing import NamedTuple

from stepscope.tune.sandbox.linux import call


class Call(NamedTuple):
    kind: str
    paths: list[str]  # absolute, with links and `..` left in
    flags: int


# An answer is None to let the kernel make the call, or else the error number to report, which is 0 for success.
Handler = Callable[[Call], int | None]

# Each row has a kind, the arguments, and the numbers on x86-64 and on ARM64. Among the arguments, `p` is a path,
# `d` is the descriptor that it starts from, `o` is an open file, and `f` is the flags.
_CALLS = [
    ("open", "pf", [2], []), ("open", "dpf", [257], [56]), ("write", "p", [76, 85], [45]),
    ("rename", "pp", [82], []), ("rename", "dpdp", [264], [38]), ("rename", "dpdpf", [316], [276]),
    ("link", "pp", [86], []), ("link", "dpdp", [265], [37]),
    ("make", "p", [83, 133], []), ("make", "dp", [258, 259], [33, 34]),
    ("make", "-p", [88], []), ("make", "-dp", [266], [36]),
    ("remove", "p", [84, 87], []), ("remove", "dp", [263], [35]), ("enter", "p", [80], [49]),
    # These set a file's mode, owner, times or attributes.
    ("mark", "p", [90, 92, 94, 132, 188, 189, 197, 198, 235], [5, 6, 14, 15]),
    ("mark", "dp", [260, 261, 268, 280, 452], [53, 54, 88, 452]), ("mark", "o", [91, 93, 190, 199], [7, 16, 52, 55]),
    # These are io_uring, openat2 and newer ways to set attributes. Their users fall back on the calls above.
    ("recent", "", [425, 437, 463, 466, 469], [425, 437, 463, 466, 469]),
]  # fmt: skip
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}  # the audit code, and seccomp's number
_MACHINE = os.uname().machine
_FORMS = {n: (kind, form) for kind, form, x86, arm in _CALLS for n in (x86 if _MACHINE == "x86_64" else arm)}
KINDS = {kind for kind, *_ in _CALLS}

_LOAD, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_SET_FILTER, _NEW_LISTENER, _ONLY_KILLABLE, _CONTINUE = 1, 8, 32, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTICE = struct.Struct("QI4xi12x6Q")
_AT_CWD = -100


def intercept(kinds: Collection[str], unless_opened_with: int = 0) -> int:
    """Have these calls wait, in this process and all that it starts. Return the descriptor to `serve`."""
    if _MACHINE not in _MACHINES:
        raise OSError(errno.ENOSYS, f"system calls on {_MACHINE} are not known")
    architecture, seccomp = _MACHINES[_MACHINE]
    allow, notify = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)
    refuse = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), refuse, (_LOAD, 0, 0, 0)]
    for number, (kind, form) in _FORMS.items():
        steps = [refuse if kind == "recent" else notify]
        if kind == "open":  # reading never waits
            flags, writing = (_LOAD, 0, 0, 16 + 8 * form.index("f")), os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
            steps = [flags, (_IF_ANY, 2, 0, unless_opened_with), (_IF_ANY, 0, 1, writing), notify, allow]
        if kind in kinds:
            program += [(_IF_EQUAL, 0, len(steps), number), *steps]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [*program, allow]))
    description = struct.pack("HP", len(program) + 1, ctypes.addressof(code))
    return call("syscall", seccomp, _SET_FILTER, _NEW_LISTENER | _ONLY_KILLABLE, description)


def serve(listener: int, handle: Handler) -> None:
    """Answer calls until no process is left to make any."""
    (poller := select.poll()).register(listener, select.POLLIN)
    while poller.poll()[0][1] & select.POLLIN:
        with contextlib.suppress(OSError):  # the caller has been killed or stopped meanwhile
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(_NOTICE.size))
            identity, pid, number, *arguments = _NOTICE.unpack(notice)
            try:
                answer = handle(_decode(pid, number, arguments))
            except Exception as error:
                answer = getattr(error, "errno", None) or errno.EIO
            fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, -(answer or 0), _CONTINUE * (answer is None)))


def _decode(pid: int, number: int, arguments: list[int]) -> Call:
    kind, form = _FORMS[number]
    paths, flags, start = [], 0, _AT_CWD
    for letter, value in zip(form, arguments, strict=False):
        if letter in "do":
            start = ctypes.c_int(value).value
        if letter == "f":
            flags = ctypes.c_int(value).value
        if letter in "po":
            path = _read_text(pid, value) if letter == "p" and value else ""
            if through := re.fullmatch(r"/(?:proc/self|proc/thread-self|dev)/fd/(\d+)/?(.*)", path):
                start, path = int(through[1]), through[2]
            if not path.startswith("/"):
                folder = os.readlink(f"/proc/{pid}/cwd" if start == _AT_CWD else f"/proc/{pid}/fd/{start}")
                if not path and start == _AT_CWD and kind != "mark":
                    raise FileNotFoundError(errno.ENOENT, "the path is empty")
                path = os.path.join(folder, path) if path else folder
            paths.append(path)
    return Call(kind, paths, flags)


def _read_text(pid: int, address: int) -> str:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.fsdecode(os.pread(memory.fileno(), 4096, address).partition(b"\0")[0])
