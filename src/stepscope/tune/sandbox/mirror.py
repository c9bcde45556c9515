"""A writable likeness of `/` made of links, which become real folders and copies as a trial writes through them.

The working directory is mirrored ahead of time, since programs find their own files by resolving links.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import shutil
from collections.abc import Iterator

from stepscope.tune.sandbox.linux import call, copy_file, draft_beside, is_within
from stepscope.tune.sandbox.trial import Trial

_MOST_ENTRIES = 1000  # in the folders below the working directory that are mirrored ahead of time
_SMALL_BYTES, _COPIED_BYTES = 256 << 10, 16 << 20
_MOST_LINKS = 40
_AT_CWD, _EXCHANGE = -100, 2
_PLACES_WRITTEN = re.compile(r"HOME|PWD|TMP|TEMP|TMPDIR|TORCH_HOME|HF_.*|XDG_.*|.*CACHE.*|.*_DIR")


class Mirror:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._root = trial, trial.root
        self._unmirrored = ("/proc", "/sys", os.path.dirname(trial.folder))
        self._entries, self._bytes = _MOST_ENTRIES, _COPIED_BYTES
        self._fill("/", self._root)

    def redirect(self) -> Trial:
        """Return the trial with the paths that it is given leading into the mirror."""
        trial = self._trial
        work = self.reach(self._root + trial.work)
        environment = {"TMPDIR": "/tmp", "HOME": os.path.expanduser("~"), **trial.environment}
        for name, value in environment.items():
            if _PLACES_WRITTEN.fullmatch(name) or (os.pathsep not in value and self._is_in_work(value)):
                environment[name] = self._inside(value)
        self.reach(environment["TMPDIR"])  # binding a socket there is not among the calls that wait

        # A package that is installed as editable would otherwise be read from the real files, without their changes.
        editable = [path for path in trial.import_paths if self._is_in_work(path) and not _is_in_environment(path)]
        imports = [*filter(None, environment.get("PYTHONPATH", "").split(os.pathsep)), *editable]
        if imports:
            environment["PYTHONPATH"] = os.pathsep.join(self._inside(p) if self._is_in_work(p) else p for p in imports)

        program, *words = trial.command
        if self._is_in_work(program) and not _is_in_environment(program):
            program = self._inside(program)
        words = [re.sub(r"^([\w.+-]+=)?(/.*)", lambda m: (m[1] or "") + self._inside(m[2]), word) for word in words]
        # Python looks for a script's modules beside the file that a link leads to.
        scripts = [self.reach(os.path.join(work, word)) for word in (program, *words) if word.endswith(".py")]

        replaced = {}
        for path, content in trial.replaced.items():
            place = self.reach(self._root + path, is_followed=content is not None)
            if not (is_within(path, trial.work) or is_within(place, work, *map(os.path.dirname, scripts))):
                raise OSError(f"{path} is outside the working directory, so a change to it cannot be tried here")
            replaced[place] = content
        return trial._replace(work=work, command=[program, *words], environment=environment, replaced=replaced)

    def reach(self, path: str, *, is_followed: bool = True, is_emptied: bool = False) -> str:
        """Resolve a path, and make real each of the mirror's links on the way that leads to the user's files."""
        here, names, links = "/", _names(path), 0
        while names:
            step = os.path.normpath(os.path.join(here, names.pop()))
            if os.path.islink(step) and (names or is_followed):
                target = os.readlink(step)
                if not self._make_real(step, target, names[-1:], is_emptied):
                    if (links := links + 1) > _MOST_LINKS:
                        raise OSError(errno.ELOOP, path)
                    if step == "/proc/self":  # it would be the supervisor's
                        return step
                    step, names = "/" if target.startswith("/") else here, names + _names(target)
            here = step
        return here

    def _make_real(self, link: str, target: str, needed: list[str], is_emptied: bool) -> bool:
        if not (is_within(link, self._root) and target.startswith("/")) or is_within(target, *self._unmirrored):
            return False
        if os.path.isfile(target):
            copy_file(target, link, is_emptied=is_emptied)
        elif os.path.isdir(target):
            self._fill(target, draft := draft_beside(link), needed)
            call("renameat2", _AT_CWD, draft, _AT_CWD, link, _EXCHANGE)
            os.unlink(draft)
        return not os.path.islink(link)

    def _fill(self, source: str, folder: str, needed: list[str] | None = None, is_whole: bool = False) -> None:
        os.mkdir(folder)
        is_in_work, subfolders = is_within(source, self._trial.work), []
        for entry in _listing(source):
            place = f"{folder}/{entry.name}"
            with contextlib.suppress(FileNotFoundError):  # it has been deleted meanwhile
                if entry.is_symlink():
                    target = os.readlink(entry)
                    os.symlink(self._root + target if target.startswith("/") else target, place)
                elif is_in_work and entry.is_dir() and not is_within(entry.path, *self._unmirrored):
                    subfolders.append((0 if is_whole else _size(entry.path, self._entries), entry.path, place))
                elif not (is_in_work and self._copy(entry, place)):
                    os.symlink(entry.path, place)
        # A tree is mirrored whole or not at all, since `os.walk` would silently skip its linked parts.
        for size, path, place in sorted(subfolders):
            if size <= self._entries:
                self._entries -= size
                self._fill(path, place, is_whole=True)
            else:
                os.symlink(path, place)
        for name in needed or []:  # a folder may be entered without being listed
            if not os.path.lexists(f"{folder}/{name}") and os.path.lexists(f"{source}/{name}"):
                os.symlink(f"{source}/{name}", f"{folder}/{name}")

    def _copy(self, entry: os.DirEntry[str], place: str) -> bool:
        with contextlib.suppress(OSError):
            # Every file counts as a block, which bounds their number too.
            size = max(entry.stat().st_size, 4096)
            if entry.is_file() and (size <= min(_SMALL_BYTES, self._bytes) or entry.name.endswith(".py")):
                self._bytes -= size
                shutil.copy2(entry, place)
                return True
        return False

    def _inside(self, path: str) -> str:
        """Return the mirror's name for a word, if that is an absolute path."""
        top = "/".join(path.split("/")[:2])
        is_path = path.startswith("/") and top != "/" and os.path.isdir(top)
        is_device = top == "/dev" and not is_within(path, "/dev/shm")
        return self._root + path if is_path and not is_device and not is_within(path, *self._unmirrored) else path

    def _is_in_work(self, path: str) -> bool:
        if not path.startswith("/") or is_within(path, *self._unmirrored):
            return False
        return is_within(path, self._trial.work) or is_within(os.path.realpath(path), self._trial.work)


def _names(path: str) -> list[str]:
    return [name for name in reversed(path.split("/")) if name]


def _listing(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(PermissionError, FileNotFoundError), os.scandir(folder) as entries:
        yield from entries


def _size(folder: str, most: int) -> int:
    """Count the entries of a tree, but stop just beyond `most`."""

    def entries(path: str) -> Iterator[object]:
        for entry in _listing(path):
            yield entry
            if entry.is_dir(follow_symlinks=False):
                yield from entries(entry.path)

    return most + 1 if folder.endswith("/.git") else sum(1 for _ in itertools.islice(entries(folder), most + 1))


def _is_in_environment(path: str) -> bool:
    """Tell whether it is part of a Python installation, which is best left where it is."""
    return "site-packages" in path or any(
        os.path.exists(os.path.normpath(f"{path}/../../{name}")) for name in ("pyvenv.cfg", "conda-meta")
    )
