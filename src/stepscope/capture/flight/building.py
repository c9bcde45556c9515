"""Compiles the callback against the job's torch, once, and has it prove itself before any job loads it."""

import contextlib
import fcntl
import hashlib
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from stepscope.capture.process import signals
from stepscope.capture.process.log import tell_user
from stepscope.capture.torch_internals import extension, program
from stepscope.contract import layout
from stepscope.contract.errors import CollectorUnavailable

SOURCES = Path(__file__).parent
_LIBRARY = "callback.so"
_PROVEN = "proven.sha256"
_COMPILE_SECONDS, _PROOF_SECONDS = 300, 120
_FLAGS = ("-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-plt")
# The job's environment need not have stepscope, and may have changed where torch is found.
_PROOF = """
import importlib.util, json, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
package, library, sys.path[:] = json.loads(sys.argv[1])
spec = importlib.util.spec_from_file_location("stepscope", package)
sys.modules["stepscope"] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
from stepscope.capture.flight.proof import prove
prove(library)
print("proven")
"""


def proven_library(cache: Path, failure_note: Path) -> Path:
    """Return the checked library, built if need be. A failure goes in `failure_note`, so that others need not try."""
    folder = cache / f"torch-{program.VERSION}-{_key()}"
    if not _is_proven(folder):
        with _locked(folder):
            if failure_note.exists() and (reason := failure_note.read_text()):
                raise CollectorUnavailable(reason)
            try:
                if not _is_proven(folder):
                    _build(folder)
            except CollectorUnavailable as failure:
                with contextlib.suppress(OSError):
                    failure_note.write_text(str(failure))
                raise
    return folder / _LIBRARY


def _compile_command(output: Path) -> list[str]:
    source = str(SOURCES / "callback.cpp")
    flags = *_FLAGS, *extension.compile_flags()
    return [*_compiler(), *flags, source, "-o", str(output), *extension.link_flags()]


def _key() -> str:
    facts = hashlib.sha256(repr((extension.abi(), platform.machine(), platform.libc_ver(), _FLAGS)).encode())
    for source in sorted((*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h"))):
        facts.update(source.read_bytes())
    return facts.hexdigest()[:16]


def _digest(library: Path) -> str:
    return hashlib.sha256(library.read_bytes()).hexdigest()


def _is_proven(folder: Path) -> bool:
    """Compare the library with the digest that passed the check, since loading one that was cut short kills the job."""
    try:
        return (folder / _PROVEN).read_text() == _digest(folder / _LIBRARY)
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("w")
    except OSError as error:
        raise CollectorUnavailable(f"cannot write {folder} ({error.strerror}); set STEPSCOPE_CACHE") from None
    with lock:
        with contextlib.suppress(OSError):  # a file system without locks costs only some builds more
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise CollectorUnavailable(f"it needs a C++ compiler, and CXX names {chosen[0]}, which was not found")
        return chosen
    if found := next(filter(shutil.which, ("c++", "g++", "clang++")), None):
        return [found]
    raise CollectorUnavailable("it needs a C++ compiler; install g++, or name one in CXX")


def _build(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        library = Path(scratch, _LIBRARY)
        command = _compile_command(library)
        tell_user(f"building the flight recorder for torch {program.VERSION}, this once")
        _run("it did not compile", command, _COMPILE_SECONDS, folder / "compile.log")
        places = json.dumps([str(SOURCES.parent.parent / "__init__.py"), str(library), list(map(str, sys.path))])
        _run("it failed its check", [sys.executable, "-c", _PROOF, places], _PROOF_SECONDS, folder / "check.log")
        # Where the program ignores SIGCHLD, every status is 0.
        if b"proven" not in (folder / "check.log").read_bytes().splitlines():
            raise CollectorUnavailable(f"it failed its check (see {folder / 'check.log'})")
        (proven := Path(scratch, _PROVEN)).write_text(_digest(library))
        library.replace(folder / _LIBRARY)
        proven.replace(folder / _PROVEN)


def _run(failure: str, command: Sequence[str], seconds: int, log: Path) -> None:
    environment = {name: value for name, value in os.environ.items() if name != layout.RUN_FOLDER_VARIABLE}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    with log.open("wb") as output:
        try:
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except OSError as error:
            raise CollectorUnavailable(f"{failure} ({command[0]}: {error.strerror})") from None
    deadline = time.monotonic() + seconds
    while (status := process.poll()) is None:
        if signals.held or time.monotonic() > deadline:
            process.kill()
            process.wait()
            raise CollectorUnavailable("a signal ended its build" if signals.held else f"{failure} within {seconds} s")
        time.sleep(0.02)
    if status:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        raise CollectorUnavailable(f"{failure} ({how}; see {log})")
