"""The C++ under the address and thread sanitizers, and what it does for each operator."""

import os
import subprocess
from pathlib import Path

import pytest

from flight import hazards
from flight.flights import fly, stalls_of
from stepscope.capture.flight.building import SOURCES
from stepscope.capture.torch_internals import extension

ADDRESS, THREAD = "-fsanitize=address,undefined", "-fsanitize=thread"


def check(program, folder, *flags):
    source, built = Path(__file__).with_name(program), folder / "program"
    options = ["-O1", "-g1", "-Wall", "-Wextra", "-Werror", "-pthread", "-fno-sanitize-recover=all", f"-I{SOURCES}"]
    subprocess.run(["c++", *options, source, "-o", built, *flags], check=True, timeout=280)
    # The sanitizers' fixed layout does not fit the wide randomisation of new kernels.
    ended = subprocess.run(["setarch", "-R", built], capture_output=True, text=True, timeout=200)
    assert (ended.returncode, ended.stdout) == (0, "right\n"), ended.stderr


def with_torch():
    return *extension.compile_flags(), *(flags := extension.link_flags()), flags[0].replace("-L", "-Wl,-rpath,")


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD])
def test_rings_and_names_while_they_are_copied(tmp_path, sanitizer):
    check("stress.cpp", tmp_path, sanitizer, "-std=c++17")


def test_the_callback_beside_torch_under_the_thread_sanitizer(tmp_path):
    check("threads.cpp", tmp_path, THREAD, *with_torch())


@pytest.mark.slow
def test_a_warm_operator_allocates_nothing_and_takes_no_lock(tmp_path):
    check("allocations.cpp", tmp_path, *with_torch())


def test_a_real_job_under_the_address_sanitizer(tmp_path, nothing_built):
    def found(library):
        return subprocess.run(["c++", f"-print-file-name={library}"], capture_output=True, text=True).stdout.strip()

    environment = os.environ | {
        "CXX": f"c++ {ADDRESS} -fno-sanitize-recover=all",
        "LD_PRELOAD": f"{found('libasan.so')} {found('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    run = fly(tmp_path, hazards.PROGRAM, "--flight-megabytes", 0.05, "--window-steps", 0, env=environment)
    assert b"__asan_report" in next(tmp_path.glob("cache/flight-recorder/*/callback.so")).read_bytes()
    assert stalls_of(run)[30]["operators"] > 0 and "Sanitizer" not in run.process.stderr
