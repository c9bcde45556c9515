"""Run as `PYTHONPATH=tests python -m fuzz`. Exits with 1 if a case crashed, hung or ran out of memory."""

import argparse
import faulthandler
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from fuzz.cases import TARGETS, Case, Target, write_samples
from stepscope.contract.errors import StepscopeError
from stepscope.store.cache import FOLDER_VARIABLE

_OUTCOMES = ("derived", "analysed", "refused", "failed")


class Result(NamedTuple):
    outcome: str
    cause: str = ""  # the same for failures that are one bug
    details: str = ""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)} (all), or paths of sound sources")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=500, help="for each target (500)")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case, to repeat one")
    parser.add_argument("--analyse-every", type=int, default=10, metavar="N", help="the rest are only derived (10)")
    parser.add_argument("--seconds", type=float, default=60, help="the most that one case may take (60)")
    parser.add_argument("--gigabytes", type=float, default=2, help="the most memory that it may take (2)")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save the input of each distinct failure here")
    return parser.parse_args()


def _name(target: str, seed: int, number: int) -> str:
    return f"{Path(target).name}-{seed}-{number}"


def _target(name: str) -> Target:
    return TARGETS.get(name) or Target(os.path.abspath(name), "**/*.*" * os.path.isdir(name))


def _attempt(case: Case, analyse: bool) -> Result:
    try:
        case.ask_everything() if analyse else case.derive()
    except StepscopeError:
        return Result("refused")
    except Exception as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "/stepscope/" in frame.filename]
        place = f"{ours[-1].filename.rpartition('/stepscope/')[2]}:{ours[-1].lineno}" if ours else "the fuzzer"
        return Result("failed", f"{type(error).__name__} at {place}", "".join(traceback.format_exception(error)))
    return Result("analysed" if analyse else "derived")


def _work(target: str, numbers: range, options: argparse.Namespace, scratch: Path, results: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (int(options.gigabytes * 2**30),) * 2)
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's, of an overflow, would reach the user's terminal
    faulthandler.enable()
    os.environ[FOLDER_VARIABLE] = str(scratch / "case" / "cache")
    tempfile.tempdir = str(scratch)
    for number in numbers:
        shutil.rmtree(scratch / "case", ignore_errors=True)
        case = Case(_name(target, options.seed, number), _target(target), scratch / "samples", scratch / "case")
        faulthandler.dump_traceback_later(options.seconds, exit=True)
        results.send(_attempt(case, analyse=number % options.analyse_every == 0))


def _results(target: str, options: argparse.Namespace, scratch: Path) -> Iterator[tuple[int, Result]]:
    """One child takes case after case, and another goes on where it died."""
    context, numbers = multiprocessing.get_context("fork"), range(options.first, options.first + options.cases)
    while numbers:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(target, numbers, options, scratch, theirs), daemon=True)
        child.start()
        theirs.close()
        has_died = False
        while numbers and not has_died:
            try:
                result = ours.recv()
            except EOFError:
                has_died, result = True, Result("failed", f"case {numbers[0]} of {target} hung or killed its process")
            yield numbers[0], result
            numbers = numbers[1:]
        child.join()


def main() -> int:
    options, causes = _options(), set()
    with tempfile.TemporaryDirectory(prefix="stepscope-fuzz-") as folder:
        (originals := Path(folder, "samples")).mkdir()
        write_samples(originals)
        for target in options.targets or TARGETS:
            counts = Counter[str]()
            for number, result in _results(target, options, Path(folder)):
                counts[result.outcome] += 1
                if result.outcome == "failed" and result.cause not in causes:
                    causes.add(result.cause)
                    again = f"{target} --seed {options.seed} --first {number} --cases 1 --analyse-every 1"
                    print(f"FAILED {result.cause}; repeat with: {again}\n{result.details}", flush=True)
                    if options.keep:
                        options.keep.mkdir(exist_ok=True)
                        name = _name(target, options.seed, number)
                        shutil.rmtree(options.keep / name, ignore_errors=True)
                        Case(name, _target(target), originals, options.keep / name)
            print(f"{target}: {counts.total()} cases;", ", ".join(f"{counts[each]} {each}" for each in _OUTCOMES))
            sys.stdout.flush()
    return int(bool(causes))


if __name__ == "__main__":
    raise SystemExit(main())
