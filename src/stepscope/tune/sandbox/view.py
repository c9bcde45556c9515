"""Builds a view of `/` in a mount namespace, with an overlay on every writable file system.

Everything is made read-only first, so whatever cannot be overlaid refuses writes and never lets them through.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import stat
import struct
import time
from collections import deque
from pathlib import Path

from stepscope.tune.sandbox.linux import call, copy_file, is_within
from stepscope.tune.sandbox.trial import Trial

_BIND, _MOVE, _RECURSIVE, _PRIVATE = 0x1000, 0x2000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000
_READ_ONLY = struct.pack("4Q", 1, 0, 0, 0)
_NOT_FILES = {"autofs", "devtmpfs", "devpts", "mqueue", "hugetlbfs", "nsfs", "rpc_pipefs"}
_SYSTEM_FOLDERS = {"/proc", "/sys", "/dev", "/usr", "/etc", "/snap", "/var/lib"}
_COPIED_BYTES = 16 << 20
_SEARCH_SECONDS = 0.1
_MOST_FOREIGN = 300


class View:
    def __init__(self, trial: Trial, is_unprivileged: bool) -> None:
        self._trial, self._root, self._is_unprivileged = trial, trial.root, is_unprivileged
        self._scratch = os.path.dirname(trial.folder)
        self._mounts = _mounts()
        self._count = 0
        self._pinned: set[str] = set()

    def enter(self) -> set[str]:
        """Make the view this process's root. Return the paths that are mount points here but not for the user."""
        # Our mounts must not show outside, and one made outside later would be writable here.
        _mount("none", "/", _RECURSIVE | _PRIVATE)
        os.mkdir(self._root)
        self._show("/")
        self._cover("/")
        for path in ("/proc", "/sys"):
            if path in self._mounts:
                _mount(path, self._root + path, _BIND | _RECURSIVE)
        # A socket cannot be reached through an overlay, and the GPU's and the name service's daemons listen on some.
        for path in set(re.findall(r" (/.*)", os.fsdecode(Path("/proc/net/unix").read_bytes()))):
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(path).st_mode):
                    self._show(os.path.realpath(path))
        _mount("tmpfs", self._root + self._scratch, kind="tmpfs", options="size=1m,mode=700")  # hides the other trials
        os.mkdir(self._root + self._trial.shared)
        _mount(self._trial.shared, self._root + self._trial.shared, _BIND)
        # After a plain chroot the program could not make a user namespace of its own.
        os.chdir(self._root)
        _mount(".", "/", _MOVE)
        os.chroot(".")
        return self._pinned

    def _show(self, path: str) -> None:
        """Show the real path, with all mounts below it, read-only."""
        _mount(path, self._root + path, _BIND | _RECURSIVE)
        call("syscall", _MOUNT_SETATTR, _AT_CWD, self._root + path, _AT_RECURSIVE, _READ_ONLY, len(_READ_ONLY))

    def _cover(self, path: str) -> None:
        """Make writable what can be of a path that is shown read-only."""
        if is_within(path, "/proc", "/sys", self._scratch):
            return
        below = [point for point in self._mounts if point != path and is_within(point, path)]
        parts = [point for point in below if not any(other != point and is_within(point, other) for other in below)]
        # Devices can be written on a read-only mount, and cannot be opened through an overlay.
        if path != "/dev" and self._mounts.get(path, True):
            if os.path.isfile(path):
                self._copy_mounted_file(path)
            elif self._overlay(path):
                for part in parts:
                    if os.path.exists(self._root + part):
                        self._show(part)
            elif below and os.access(path, os.R_OK | os.X_OK):
                # In a user namespace, a folder with mounts below it cannot be a layer. Those beside them can.
                entries = list(os.scandir(path))
                parts = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False) or entry.path in below]
                if path == self._trial.work or (os.access(path, os.W_OK) and not is_within(path, *_SYSTEM_FOLDERS)):
                    self._rebuild(path, entries, below)
        for part in parts:
            self._cover(part)

    def _overlay(self, path: str) -> bool:
        layer = self._new_folder()
        try:
            if path == "/dev/shm":  # a loader's batches must stay in memory, with the room that they would have had
                _mount("tmpfs", layer, kind="tmpfs", options=f"size={shutil.disk_usage(path).total}")
            os.mkdir(f"{layer}/work")
            for folder in sorted({path, *(name for name in self._trial.foreign_folders if is_within(name, path))}):
                with contextlib.suppress(FileNotFoundError):
                    self._make_like(folder, f"{layer}/upper/{os.path.relpath(folder, path)}".removesuffix("/."))
            # Names that are relative or go through a descriptor need no escaping. Unless the overlay is volatile,
            # its end waits until the whole file system is flushed.
            os.chdir(layer)
            lower = os.open(path, os.O_PATH | os.O_DIRECTORY)
            features = "userxattr" if self._is_unprivileged else "redirect_dir=on,metacopy=on"
            options = f"lowerdir=/proc/self/fd/{lower},upperdir=upper,workdir=work,index=off,volatile,{features}"
            try:
                _mount("overlay", self._root + path, kind="overlay", options=options)
            finally:
                os.close(lower)
        except OSError:
            return False
        return True

    def _rebuild(self, path: str, entries: list[os.DirEntry[str]], below: list[str]) -> None:
        """Stand a writable folder in for one that cannot be overlaid, with each of its entries mounted in it."""
        self._make_like(path, folder := f"{self._new_folder()}/folder")
        _mount(folder, self._root + path, _BIND)
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):  # it has been deleted meanwhile
                if entry.is_symlink():
                    os.symlink(os.readlink(entry), f"{folder}/{entry.name}")
                    continue
                (Path.mkdir if entry.is_dir() else Path.touch)(Path(folder, entry.name))
                self._show(entry.path)
                if (entry.is_dir() or entry.is_file()) and not any(is_within(point, entry.path) for point in below):
                    self._pinned.add(entry.path)

    def _copy_mounted_file(self, path: str) -> None:
        with contextlib.suppress(OSError):
            if os.access(path, os.W_OK) and os.path.getsize(path) <= _COPIED_BYTES:
                copy_file(path, copy := f"{self._new_folder()}/file")
                _mount(copy, self._root + path, _BIND)

    def _make_like(self, path: str, target: str) -> None:
        status = os.stat(path)
        os.mkdir(target)
        os.chmod(target, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
        if not self._is_unprivileged:
            with contextlib.suppress(OSError):  # root in a container may not know the owner
                os.chown(target, status.st_uid, status.st_gid)

    def _new_folder(self) -> str:
        self._count += 1
        os.mkdir(folder := f"{self._trial.folder}/{self._count}")
        return folder


def foreign_folders(work: str) -> list[str]:
    """Find the folders on the way to likely writes whose owner or group is not the user's own.

    A user namespace has no name for those owners, so an overlay cannot copy such a folder, nor write anything below it.
    """
    ours = (os.geteuid(), os.getegid())
    named = [work, *(os.path.realpath(value) for value in os.environ.values() if value.startswith("/"))]
    found = {path for path in named if os.access(path, os.W_OK) and os.path.isdir(path)}
    automounts = {point for point, holds_files in _mounts().items() if not holds_files}
    for start in dict.fromkeys((work, os.path.dirname(work), "/")):
        queue, deadline, most = deque([start]), time.monotonic() + _SEARCH_SECONDS, len(found) + _MOST_FOREIGN
        while queue and time.monotonic() < deadline and len(found) < most:
            with contextlib.suppress(OSError), os.scandir(queue.popleft()) as entries:
                for entry in entries:
                    if time.monotonic() > deadline or len(found) >= most:
                        break
                    if entry.path in _SYSTEM_FOLDERS | automounts or not entry.is_dir(follow_symlinks=False):
                        continue
                    status = entry.stat()
                    is_foreign = (status.st_uid, status.st_gid) != ours
                    if (is_foreign or start == "/") and os.access(entry, os.W_OK):
                        found.add(entry.path)
                    if is_foreign or start != "/":
                        queue.append(entry.path)
    return sorted({str(folder) for path in found for folder in (Path(path), *Path(path).parents)})


def _mounts() -> dict[str, bool]:
    """Return each mount point, with whether it holds files that can be written."""
    mounts = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), fields[4]))
        kind = os.fsdecode(fields[fields.index(b"-") + 1])
        mounts[point] = fields[5].startswith(b"rw") and kind not in _NOT_FILES
    return mounts


def _mount(source: str, target: str, flags: int = 0, kind: str | None = None, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)
