"""Writes changed files as a patch, and reads a patch as changed files."""

import difflib
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from stepscope.contract.errors import StepscopeError

_MOST_BYTES = 64 << 20


def as_patch(contents: Mapping[Path, bytes], originals: Mapping[Path, bytes], root: Path) -> bytes:
    """Leave out git's own header, with which `git apply` would read the paths from the top of the repository."""
    lines: list[bytes] = []
    for path in sorted(contents):
        name = os.fsencode(path.relative_to(root)) + (b"\t" if " " in str(path.relative_to(root)) else b"")
        old, new = (io.BytesIO(content).readlines() for content in (originals[path], contents[path]))
        lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def read_patch(file: Path, work: Path) -> tuple[bytes, dict[Path, bytes | None]]:
    """Return the patch, and what each file would hold after it. None stands for a file that it deletes."""
    if not shutil.which("git"):
        raise StepscopeError("--patch needs git, to read the patch")
    with file.open("rb") as stream:
        patch = stream.read(_MOST_BYTES + 1)
    if len(patch) > _MOST_BYTES:
        raise StepscopeError(f"{file}: a patch may have at most {_MOST_BYTES >> 20} MiB")
    # The paths in what `git diff` writes start at the top of the repository.
    top = _git(work, "rev-parse", "--show-toplevel", in_repository=True).stdout.rstrip(b"\n")
    errors, roots = [], [Path(os.fsdecode(top)), work] if top and b"diff --git " in patch else [work]
    for root in roots:
        try:
            return patch, _applied_to_copies(patch, root.resolve())
        except StepscopeError as error:
            errors.append(error)
    for root in roots:
        if not _git(root, "apply", "--reverse", "--check", given=patch).returncode:
            raise StepscopeError(f"{file} is applied already; take it back out with `git apply -R` to measure it")
    raise StepscopeError(f"{file} does not apply in {work}: {errors[0]}")


def _applied_to_copies(patch: bytes, root: Path) -> dict[Path, bytes | None]:
    with tempfile.TemporaryDirectory() as scratch:
        copies = Path(scratch)
        # Only the reverse of a patch lists the old name of a file that it renames.
        listed = b"".join(_apply(copies, patch, "--numstat", "-z", *flags) for flags in ([], ["--reverse"]))
        names = {os.fsdecode(entry.split(b"\t", 2)[2]) for entry in listed.split(b"\0") if entry}
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise StepscopeError(f"{name} is outside that folder")
            if (root / name).is_file():
                (copies / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(root / name, copies / name)
        _apply(copies, patch)
        return {
            (root / name).resolve(): (copies / name).read_bytes() if (copies / name).exists() else None
            for name in names
        }


def _apply(folder: Path, patch: bytes, *flags: str) -> bytes:
    finished = _git(folder, "apply", "--whitespace=nowarn", *flags, given=patch)
    if finished.returncode:
        raise StepscopeError(
            finished.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("error: ")
        )
    return finished.stdout


def _git(
    folder: Path, *words: str, given: bytes = b"", in_repository: bool = False
) -> subprocess.CompletedProcess[bytes]:
    environment = os.environ if in_repository else {**os.environ, "GIT_DIR": os.devnull}
    return subprocess.run(["git", *words], cwd=folder, input=given, capture_output=True, env=environment)
