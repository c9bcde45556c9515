"""The callback is built once, and no job loads one that has not proved itself."""

import os
import shutil
import subprocess
import sys

import pytest

from flight.flights import FLAGS, LOOP, fly, stalls_of
from programs import record
from reading.terminal import refusal

JOB = "train(30, lambda step: step == 20 and time.sleep(STALL))\n"
WARNING = "stepscope: The flight recorder is off: "


@pytest.fixture
def library(libraries, tmp_path_factory):
    if not list(libraries.glob("*/proven.sha256")):
        fly(tmp_path_factory.mktemp("first"), "")
    return next(libraries.glob("*/callback.so"))


@pytest.fixture
def compiler(tmp_path, monkeypatch, nothing_built):
    """Makes a script the compiler. Returns how often it has been called."""
    script, calls = tmp_path / "my c++", tmp_path / "calls"

    def use(commands):
        find_output = 'for word; do [ "$previous" = -o ] && output=$word; previous=$word; done'
        script.write_text(f"#!/bin/sh\necho >> '{calls}'\n{find_output}\n{commands}\n")
        script.chmod(0o755)
        monkeypatch.setenv("CXX", f"'{script}'")
        return lambda: len(calls.read_text())

    return use


def check_it_went_on(run, cause):
    (warning,) = [line for line in run.programs_stderr.splitlines() if line.startswith(WARNING)]
    assert cause in warning and "flight_recorder_off" in run.warnings
    assert run.calls("aten::addmm") >= 6 and (stalls_of(run)[20]["kind"], stalls_of(run)[20]["ring"]) == ("sleep", None)


def test_with_no_compiler_there_is_one_warning_and_the_watch_and_windows_go_on(tmp_path, monkeypatch, nothing_built):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    check_it_went_on(record(tmp_path, LOOP + JOB, *FLAGS), "it needs a C++ compiler")


def test_a_failed_build_is_tried_and_told_once_for_all_processes(tmp_path, compiler):
    calls = compiler("echo 'no such header' >&2; exit 1")
    forked = "if not (child := os.fork()):\n    train(3, print)\n    os._exit(0)\nos.waitpid(child, 0)\n"
    check_it_went_on(record(tmp_path, LOOP + JOB + forked, *FLAGS), "it did not compile (exit status 1; see ")
    assert calls() == 1 and "no such header" in next(tmp_path.glob("cache/*/*/compile.log")).read_text()


def test_a_library_that_crashes_never_enters_the_job(tmp_path, compiler):
    source = "__attribute__((constructor)) void crash() { __builtin_trap(); }"
    compiler(f"echo '{source}' | c++ -shared -x c++ - -o \"$output\"")
    check_it_went_on(record(tmp_path, LOOP + JOB, *FLAGS), "it failed its check")
    assert not list(tmp_path.glob("cache/*/*/callback.so"))


def test_one_that_is_built_for_another_layout_fails_its_check(tmp_path, compiler):
    compiler('exec c++ "$@" -U_GLIBCXX_USE_CXX11_ABI -D_GLIBCXX_USE_CXX11_ABI=0')
    check_it_went_on(record(tmp_path, LOOP + JOB, *FLAGS), "it failed its check")


RANKS = """
import os, sys, pathlib
from stepscope.capture.flight.building import proven_library
for _ in range(8):
    if not os.fork():
        os.write(1, b"%a " % proven_library(*map(pathlib.Path, sys.argv[1:])).exists())
        os._exit(0)
for _ in range(8):
    os.wait()
"""


@pytest.mark.slow
def test_ranks_that_start_together_build_once_and_a_damaged_library_is_built_again(tmp_path, library, compiler):
    calls = compiler(f"cp '{library}' \"$output\"")
    cached = shutil.copytree(library.parent, tmp_path / "cache" / library.parent.name)
    os.truncate(cached / library.name, 5000)
    command = [sys.executable, "-c", RANKS, tmp_path / "cache", tmp_path / "failure"]
    started = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert (started.stdout.split(), calls()) == (["True"] * 8, 1), started.stderr
    assert (cached / library.name).read_bytes() == library.read_bytes()


def test_another_torch_gets_another_library(monkeypatch):
    from stepscope.capture.flight import building
    from stepscope.capture.torch_internals import program

    keys = {building._key()}
    for name, value in (("compiled_with_cxx11_abi", lambda: False), ("version.git_version", "0" * 40)):
        monkeypatch.setattr(f"torch.{name}", value)
        keys.add(building._key())
    monkeypatch.setattr(program, "VERSION", "2.99.0")
    assert len({*keys, building._key()}) == 4


def test_its_options_need_it(tmp_path):
    assert "need --flight-recorder" in refusal("run", "--flight-saves", 2, "-o", tmp_path / "run", __file__)
