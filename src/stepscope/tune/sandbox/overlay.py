"""The best backend: a mount namespace with overlays, and help with what an unprivileged overlay cannot do."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path

from stepscope.tune.sandbox import calls
from stepscope.tune.sandbox.linux import call, copy_file, draft_beside, is_within, remove_tree
from stepscope.tune.sandbox.trial import Trial
from stepscope.tune.sandbox.view import View

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_NO_REPLACING, _DETACH = 1, 2


class Overlay:
    """Gives this process, and those that it starts, their own view of all files from the moment it is made."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self._ids = user, group = os.geteuid(), os.getegid()
        try:
            call("unshare", _NEW_MOUNTS)
            self._is_unprivileged = False
        except PermissionError:
            call("unshare", _NEW_MOUNTS | _NEW_USER)
            self._is_unprivileged = True
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        self._pinned = View(trial, self._is_unprivileged).enter()
        os.chdir(trial.work)

    def intercept(self) -> int | None:
        """Ask for the calls that an unprivileged overlay may refuse. Without our help they fail, which is safe."""
        if self._is_unprivileged or self._pinned:
            kinds = {"open", "write", "rename", *(("remove", "mark") if self._pinned else ())}
            with contextlib.suppress(OSError):
                return calls.intercept(kinds, unless_opened_with=os.O_EXCL)
        return None

    def handle(self, made: calls.Call) -> int | None:
        is_emptied = made.kind == "remove" or (made.kind == "open" and bool(made.flags & os.O_TRUNC))
        is_followed = made.kind not in ("rename", "remove")
        for path in (os.path.realpath(name) for name in made.paths if is_followed or not os.path.islink(name)):
            if path in self._pinned and (
                made.kind == "rename" or os.path.isfile(path) or (made.kind == "remove" and not os.listdir(path))
            ):
                self._unpin(path, is_emptied)
        if made.kind == "rename":
            if made.flags & ~_NO_REPLACING or (made.flags and os.path.lexists(made.paths[1])):
                return None
            _move(*made.paths)
            return 0
        # The overlay cannot copy a file whose owner or group has no name in the namespace.
        path = os.path.realpath(made.paths[0])
        if self._is_unprivileged and is_followed and os.path.isfile(path) and os.access(path, os.W_OK):
            status = os.stat(path)
            if (status.st_uid, status.st_gid) != self._ids and not is_within(path, "/proc", "/sys", self.trial.shared):
                copy_file(path, path, is_emptied=is_emptied)
        return None

    def close(self) -> None:
        """Do nothing, since the mounts end with the last process."""

    def _unpin(self, path: str, is_emptied: bool) -> None:
        """Put a copy in the place of one of our mounts, which could be neither renamed nor deleted."""
        if os.path.isdir(path):
            shutil.copytree(path, draft := draft_beside(path), symlinks=True)
        else:
            copy_file(path, draft := draft_beside(path), is_emptied=is_emptied)
        with contextlib.suppress(OSError):  # an overlay lies on top of a read-only mount
            while True:
                call("umount2", path, _DETACH)
        os.replace(draft, path)
        self._pinned.remove(path)


def _move(source: str, target: str) -> None:
    """Rename, or else copy: an unprivileged overlay cannot move old folders, and one disk may have several overlays."""
    try:
        os.rename(source, target)
        return
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
            raise
    source, target = source.rstrip("/"), target.rstrip("/")
    is_folder, draft = stat.S_ISDIR(os.lstat(source).st_mode), draft_beside(target)
    try:
        if is_folder:
            shutil.copytree(source, draft, symlinks=True)
        else:
            shutil.copy2(source, draft, follow_symlinks=False)
        os.rename(draft, target)
    except OSError:
        (remove_tree if is_folder else os.unlink)(draft)
        raise
    (remove_tree if is_folder else os.unlink)(source)
