"""Does the first finding, or one of the first two, name a planted fault, and is its price what the fix really saves?

    python benchmarks/findings.py [PART | PROGRAM ...] [--rounds 3] [--keep DIR [--rescore]]

Each folder of benchmarks/faults is a part of the suite, scored apart. A program there has one fault, on the lines
that end in `# planted: CAUSE`, and runs without it when given `--fixed`. One named healthy_* has none. The parts
`libraries`, `reports_1` and `reports_2` need more packages than the tests do, so they run only when named. Those
are torchvision, transformers, peft, gymnasium, Pillow, SciPy and scikit-learn.

A round runs the bare program, the program under `stepscope run`, and the bare fixed twin, one after the other,
because a machine's speed drifts. The true saving is the difference between the mean steps of the bare twins.

A finding names the fault if it has the planted cause, and its line or its first line to change is a planted one. The
programs are model-written and model-labelled. `reports_1` and `reports_2` were written from public reports of slow
programs. They and `blind` were written without sight of the rules, but have informed them since, so a new score is no
blind test. The rules were adjusted on `open` and `libraries`.

No program has `sync`, `copy`, `empty_cache` or `autotuning`, which need a GPU, or `precision` or `denormals`, which
need a particular processor. The healthy programs that train use fused optimizers, since a default Adam can be a true
finding. These causes of large errors are known:

- The gains of fewer threads and of `fused=True` depend on the processor.
- An estimate counts recompiling in the first five steps, which the true saving skips as warm-up.
- Starting workers is priced in the recorded run, where it is slower.
- Under DDP only exposed time is priced, but on few cores gloo's hidden transfers slow the computation too.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from shutil import rmtree
from statistics import fmean, median
from typing import Any, NamedTuple

FAULTS = Path(__file__).resolve().parent / "faults"
_PLANTED = re.compile(r"#\s*planted:\s*(\w+)")
# A program is marked with a rule's kind, or with one of these causes. Each is matched against `kind: title`.
_CAUSES = {
    "one_at_a_time": "unbatched",
    "rebuilt_constant": "unchanging",
    "unread_result": "unread|slow_op: Most of a result is thrown away",
    "growing_step": "growth|slow_op: A tensor grows",
    "memory_format": "layout",
    "dense_embedding": "dense_grad",
    "pandas_rows": r"\w+: .*(DataFrame|pandas)",
    "tensor_from_list": r"\w+: .*copies a list",
    "image_decoding": r"\w+: .*image decoder",
    "anomaly_mode": "debug",
    "worker_restarts": "input_wait: .*restarted",
    "worker_count": "input_wait",
    "needless_gradients": "needless_grad",
    "python_loop": "tiny_ops|python: Plain",
    "kv_cache_off": "kv_cache",
    "gc_collect": "gc",
    "unfused_optimizer": "optimizer",
    "wrong_dtype": "dtype",
    "frequent_metrics": "python|growth|unread",
    "denormals": "denormals",
}
_WARMUP_STEPS = 5
_TIMEOUT_SECONDS = 300
_TRUTH = "truth.json"

Finding = dict[str, Any]


class Failure(Exception):
    """A program or stepscope did not finish as it should."""


class Program(NamedTuple):
    path: Path
    planted: dict[int, str]  # the kind, by line

    @property
    def part(self) -> str:
        return self.path.parent.name

    @property
    def name(self) -> str:
        return f"{self.part}/{self.path.stem}"

    @property
    def healthy(self) -> bool:
        return self.path.stem.startswith("healthy_")

    @property
    def kind(self) -> str:
        return next(iter(self.planted.values()))

    def holds(self, finding: Finding) -> bool:
        # A kept run may come from another checkout.
        return Path(finding["file"] or "").parts[-2:] == self.path.parts[-2:]

    def has_the_cause_of(self, finding: Finding) -> bool:
        return bool(re.match(_CAUSES.get(self.kind, f"{self.kind}:"), f"{finding['kind']}: {finding['title']}"))

    def is_named_by(self, finding: Finding) -> bool:
        places = [finding, *finding["lines_to_change"][:1]]
        return self.has_the_cause_of(finding) and any(self.holds(at) and at["line"] in self.planted for at in places)


class Round(NamedTuple):
    step_ns: float
    fixed_step_ns: float | None
    profiled_step_ns: float | None
    findings: list[Finding]

    @property
    def top_share(self) -> float:
        return self.findings[0]["saving_ns"] / (self.profiled_step_ns or self.step_ns) if self.findings else 0


class Score(NamedTuple):
    program: Program
    rounds: list[Round]

    @property
    def truth_ns(self) -> float:
        return median(each.step_ns - each.fixed_step_ns for each in self.rounds)

    @property
    def right(self) -> int:
        return sum(self.program.is_named_by(each.findings[0]) for each in self.rounds if each.findings)

    @property
    def among_two(self) -> int:
        return sum(any(map(self.program.is_named_by, each.findings[:2])) for each in self.rounds)

    def estimate(self, key: str = "saving_ns") -> float:
        """The median over rounds of the top finding of the planted kind. A round without one estimates nothing."""
        is_it = self.program.has_the_cause_of
        return median(next((one[key] for one in each.findings if is_it(one)), 0) for each in self.rounds)

    @property
    def error(self) -> float:
        return abs(self.estimate() - self.truth_ns) / max(abs(self.truth_ns), 1)

    @property
    def within_range(self) -> bool:
        return self.estimate("saving_low_ns") <= self.truth_ns <= self.estimate("saving_high_ns")

    @property
    def worst_round(self) -> Round:
        return max(self.rounds, key=lambda each: each.top_share)


def read_program(path: Path) -> Program:
    lines = enumerate(path.read_text().splitlines(), 1)
    program = Program(path, {number: found[1] for number, line in lines if (found := _PLANTED.search(line))})
    if len(set(program.planted.values())) != (0 if program.healthy else 1):
        sys.exit(f"{program.name}: a faulty program must plant one kind, and a healthy one none")
    return program


def execute(*arguments: str | Path, **environment: str) -> str:
    """Runs Python with the stopwatch on its path, and returns what it prints."""
    command = [sys.executable, *map(str, arguments)]
    path = os.pathsep.join(filter(None, [str(FAULTS), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, errors = process.communicate(timeout=_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise Failure(f"{' '.join(command)} took over {_TIMEOUT_SECONDS} s") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
    if process.returncode:
        raise Failure(f"{' '.join(command)} failed:\n{errors}")
    return output


def ticks_of(program: Program, *arguments: str) -> tuple[int, float]:
    """Return how often a bare run ticks, and its mean step."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "ticks.json")
        execute(program.path, *arguments, STOPWATCH_FILE=str(file))
        ticks = json.loads(file.read_text())[_WARMUP_STEPS - 1 :] if file.exists() else []
    if len(ticks) < 2:
        raise Failure(f"{program.name} must tick more than {_WARMUP_STEPS} times")
    return len(ticks) + _WARMUP_STEPS - 1, (ticks[-1] - ticks[0]) / (len(ticks) - 1)


def run_round(program: Program, folder: Path) -> None:
    folder.mkdir(parents=True)
    ticks, step_ns = ticks_of(program)
    execute("-m", "stepscope", "run", "--no-report", "-o", folder / "run", program.path)
    fixed_step_ns = None if program.healthy else ticks_of(program, "--fixed")[1]
    (folder / _TRUTH).write_text(json.dumps({"ticks": ticks, "step_ns": step_ns, "fixed_step_ns": fixed_step_ns}))


def read_round(folder: Path) -> Round:
    truth = json.loads((folder / _TRUTH).read_text())
    summary = json.loads(execute("-m", "stepscope", "summary", folder / "run", "--format", "json"))
    steps, ticks = summary["kinds"][0]["steps"], truth["ticks"]
    findings = [per_tick(each, steps, ticks) for each in summary["findings"]]
    return Round(
        truth["step_ns"], truth["fixed_step_ns"], summary["findings_basis"]["step_ns"] * steps / ticks, findings
    )


def per_tick(finding: Finding, steps: int, ticks: int) -> Finding:
    """The truth is a mean over ticks, each of which can hold many tokens or items. A one-off cost is spread too."""
    return finding | {
        f"saving_{end}": (finding[f"saving_{end}"] * steps + finding[f"one_off_{end}"]) / ticks
        for end in ("ns", "low_ns", "high_ns")
    }


def score(program: Program, folder: Path, rounds: int, rescore: bool) -> Score:
    if not rescore:
        rmtree(folder, ignore_errors=True)  # earlier rounds would be scored with these
        for number in range(1, rounds + 1):
            run_round(program, folder / f"round-{number}")
    return Score(program, [read_round(truth.parent) for truth in sorted(folder.glob(f"round-*/{_TRUTH}"))])


def describe_top(program: Program, findings: Sequence[Finding]) -> str:
    if not findings:
        return "none"
    top = findings[0]
    if not top["file"]:
        return f"`{top['kind']}`, no line"
    place = "line " if program.holds(top) else f"{Path(top['file']).name}:"
    return f"`{top['kind']}`, {place}{top['line']}"


def ms(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e6:.1f}"


def faulty_row(result: Score) -> list[str]:
    low, high = result.estimate("saving_low_ns"), result.estimate("saving_high_ns")
    return [
        result.program.name,
        f"`{result.program.kind}`",
        ms(median(each.step_ns for each in result.rounds)),
        ms(result.truth_ns),
        "; ".join(dict.fromkeys(describe_top(result.program, each.findings) for each in result.rounds)),
        f"{result.right} of {len(result.rounds)}",
        f"{result.among_two} of {len(result.rounds)}",
        f"{ms(result.estimate())} ({ms(low)} to {ms(high)})" if high else "none",
        f"{result.error:.0%}",
    ]


def healthy_row(result: Score) -> list[str]:
    worst, step_ns = result.worst_round, median(each.step_ns for each in result.rounds)
    return [result.program.name, ms(step_ns), describe_top(result.program, worst.findings), f"{worst.top_share:.1%}"]


def total_row(part: str, results: Sequence[Score]) -> list[str]:
    faulty = [result for result in results if result.program.part == part and not result.program.healthy]
    healthy = [result for result in results if result.program.part == part and result.program.healthy]
    right, rounds = sum(result.right for result in faulty), sum(len(result.rounds) for result in faulty)
    return [
        part,
        f"{len(faulty)} faulty, {len(healthy)} healthy",
        f"{right / rounds:.0%} ({right} of {rounds})" if faulty else "-",
        f"{sum(result.among_two for result in faulty)} of {rounds}" if faulty else "-",
        f"{median(result.error for result in faulty):.0%}" if faulty else "-",
        f"{fmean(result.within_range for result in faulty):.0%}" if faulty else "-",
        f"{max(result.worst_round.top_share for result in healthy):.1%}" if healthy else "-",
    ]


def print_table(header: str, rows: Iterable[Sequence[str]]) -> None:
    if lines := [f"| {' | '.join(row)} |" for row in rows]:
        print(f"| {header} |", "|---" * (header.count("|") + 1) + "|", *lines, "", sep="\n")


def report(results: Sequence[Score]) -> None:
    print_table(
        "Program | Planted | Step, ms | True saving, ms | Top finding | First | In two | Estimate, ms | Error",
        (faulty_row(result) for result in results if not result.program.healthy),
    )
    print_table(
        "Healthy program | Step, ms | Largest finding | Share of the step, worst round",
        (healthy_row(result) for result in results if result.program.healthy),
    )
    print_table(
        "Part | Programs | First | In two | Median error | Truth within the range | Worst healthy share",
        (total_row(part, results) for part in dict.fromkeys(result.program.part for result in results)),
    )


def names_of(path: Path) -> set[str]:
    return {path.parent.name, path.stem, f"{path.parent.name}/{path.stem}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", default=["blind", "open"], metavar="NAME", help="parts or programs")
    parser.add_argument("--rounds", type=int, default=3, metavar="N")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders and measured truths here")
    parser.add_argument("--rescore", action="store_true", help="run nothing, and summarize the kept runs again")
    options = parser.parse_args()
    if options.rescore and not options.keep:
        parser.error("--rescore needs --keep")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    paths = sorted(FAULTS.glob("*/*.py"))
    if unknown := set(options.names).difference(*map(names_of, paths)):
        parser.error(f"no part or program is named {', '.join(sorted(unknown))}")
    programs = [read_program(path) for path in paths if names_of(path) & set(options.names)]
    if options.rescore:
        programs = [program for program in programs if any((options.keep / program.name).glob(f"round-*/{_TRUTH}"))]
        if not programs:
            parser.error(f"{options.keep} holds no runs of these programs")

    results, failed = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for number, program in enumerate(programs, 1):
            print(f"{number} of {len(programs)}: {program.name}", file=sys.stderr)
            try:
                results.append(
                    score(program, Path(options.keep or scratch, program.name), options.rounds, options.rescore)
                )
            except Failure as failure:
                print(failure, file=sys.stderr)
                failed.append(program.name)
    report(results)
    if failed:
        print(f"Failed, and left out of these tables: {', '.join(failed)}")
        sys.exit(1)


if __name__ == "__main__":
    main()
