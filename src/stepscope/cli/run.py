"""The commands that record a job: `run` and `trigger`."""

import argparse
import contextlib
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stepscope.cli.own_process import prepare_to_read
from stepscope.cli.streams import add_format_option, print_as, progress
from stepscope.contract.criteria import StallRule
from stepscope.contract.errors import StepscopeError
from stepscope.contract.layout import DEFAULT_HANG_SECONDS, DEFAULT_LOG_MEGABYTES, DEFAULT_WINDOW, KEPT_SEGMENTS

_USAGE = """stepscope {0} [OPTIONS] SCRIPT [ARGS...]
       stepscope {0} [OPTIONS] -m MODULE [ARGS...]
       stepscope {0} [OPTIONS] -- COMMAND [ARGS...]"""


def _at_least(least: float, kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more, not {text}")
        return value

    return number


_WINDOW_OPTIONS = {
    "start": (DEFAULT_WINDOW.start, _at_least(0, int), "steps to let pass first; 0 starts when torch is imported"),
    "steps": (DEFAULT_WINDOW.steps, _at_least(0, int), "steps to profile; 0 profiles none, and only times them"),
    "events": (DEFAULT_WINDOW.events, _at_least(1, int), "stop early at about this many events"),
    "seconds": (DEFAULT_WINDOW.seconds, _at_least(0.001, float), "stop early after this long"),
}
_FLIGHT_OPTIONS = {
    "megabytes": (24, _at_least(0.01, float), "each thread's buffer, at 48 bytes an operator, and the largest save"),
    "saves": (8, _at_least(1, int), "the most stalls whose operators each process keeps"),
}
_STALL_OPTIONS = {
    "factor": (StallRule().factor, _at_least(1, float), "a stall takes more than this many times the usual step"),
    "ms": (StallRule().ms, _at_least(0, float), "a stall also takes this many milliseconds more than the usual step"),
}
_GROUPS: dict[str, Mapping[str, tuple[float, Callable[[str], float], str]]] = {
    "window": _WINDOW_OPTIONS,
    "flight": _FLIGHT_OPTIONS,
    "stall": _STALL_OPTIONS,
}
_GROUPED_FLAGS = [f"--{prefix}-{name}" for prefix, group in _GROUPS.items() for name in group]
_COMMON_NAMES = ("output", "force", "join", "kernels", "command", "program", "execute")
TAKE_A_VALUE = ["-o", "--output", "--memory-steps", "--hang-after", "--log-megabytes", *_GROUPED_FLAGS]


def add_program_command(commands: Any, name: str, text: str, execute: Callable[[argparse.Namespace], int]) -> Any:
    """Add a command that starts a program and writes a run folder, and return its parser."""
    parser = commands.add_parser(name, description=text, usage=_USAGE.format(name))
    parser.set_defaults(execute=execute)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help="the run folder, new or empty (default: stepscope-runs/NAME-DATE-TIME)",
    )
    parser.add_argument("--force", action="store_true", help="replace the run that DIR holds, unless it is still going")
    return parser


def add_run(commands: Any) -> None:
    text = (
        "Record an unchanged program, and say what to fix. When it ends, the summary goes to stderr and the report "
        "into the run folder. Options go before the program. A script or a module runs under stepscope's own Python, "
        "and a command can use any environment."
    )
    parser = add_program_command(commands, "run", text, _run)
    parser.add_argument(
        "--join", action="store_true", help="share DIR with the job's other hosts (assumed under torchrun, Slurm, MPI)"
    )
    parser.add_argument("--no-report", action="store_true", help="do not write report.html")
    window = parser.add_argument_group("the window: the few steps that are profiled in full")
    stalls = parser.add_argument_group("stalls: steps that are far slower than usual")
    meaning = "keep the last seconds of operators, and save them at a stall; needs a C++ compiler"
    stalls.add_argument("--flight-recorder", action="store_true", help=meaning)
    for prefix, group in _GROUPS.items():
        for name, (default, kind, meaning) in group.items():
            (window if prefix == "window" else stalls).add_argument(
                f"--{prefix}-{name}", type=kind, default=default, metavar="N", help=f"{meaning} (default: {default:,g})"
            )
    meaning = "steps in which every tensor is followed; 0 turns that off (default: 1)"
    window.add_argument(
        "--memory-steps", type=_at_least(0, int), default=DEFAULT_WINDOW.memory_steps, metavar="N", help=meaning
    )
    meaning = (
        f"diagnose a hang once no step has ended for this long; 0 turns that off (default: {DEFAULT_HANG_SECONDS})"
    )
    parser.add_argument(
        "--hang-after", type=_at_least(0, float), default=DEFAULT_HANG_SECONDS, metavar="SECONDS", help=meaning
    )
    meaning = f"once a process's log is this large, keep only totals of most steps (default: {DEFAULT_LOG_MEGABYTES})"
    parser.add_argument(
        "--log-megabytes", type=_at_least(0.1, float), default=DEFAULT_LOG_MEGABYTES, metavar="N", help=meaning
    )
    meaning = "do not look at tensors' values and data flow, which finds padding and needless results"
    parser.add_argument("--no-inspect", action="store_true", help=meaning)
    meaning = "profile even where that leaves the job's launches slower, or wakes a GPU that it has not used"
    window.add_argument("--kernels", action="store_true", help=meaning)


def split_off_program(arguments: list[str], take_a_value: list[str]) -> tuple[list[str], list[str]]:
    """Everything from the script, `-m` or `--` on is the program's, even if it looks like an option of ours."""
    at = 1
    while at < len(arguments) and arguments[at].startswith("-") and arguments[at] != "--":
        if arguments[at].startswith("-m"):
            break
        at += 2 if arguments[at] in take_a_value else 1
    return arguments[:at], arguments[at:]


def point_out_misplaced(program: list[str], ours: Mapping[str, object]) -> None:
    """A program that ignores unknown arguments would hide that one of our options came too late."""
    for flag in (word.partition("=")[0] for word in program if word.startswith("--")):
        if (name := flag[2:].replace("-", "_")) in ours and name not in _COMMON_NAMES:
            print(f"stepscope: {flag} goes to your program; if it is for stepscope, put it first", file=sys.stderr)


def command_of(program: list[str], subcommand: str) -> tuple[list[str], str, Path]:
    """Return the command to start, a name for its run, and the folder of its source."""
    from stepscope.contract.redaction import redact_command

    if program in ([], ["--"], ["-m"]):
        raise StepscopeError(f"name a script, -m MODULE, or -- COMMAND (see `stepscope {subcommand} --help`)")
    if program[0] == "--":
        shown = redact_command(program[1:])
        if not shutil.which(program[1]):
            raise StepscopeError(f"{shown[0]}: no such command")
        script = Path(next((word.split()[-1] for word in shown if word.endswith(".py")), Path(program[1]).name))
        return program[1:], script.stem, script.parent
    if program[0].startswith("-m"):
        return [sys.executable, *program], program[0][2:] or program[1], Path()
    script = Path(program[0])
    if not script.exists():
        hint = f"; to run a command, write `stepscope {subcommand} -- {script} ...`" if shutil.which(script) else ""
        raise StepscopeError(f"{redact_command(program)[0]}: no such file{hint}")
    return [sys.executable, *program], script.stem, script.resolve().parent


def _chosen(options: argparse.Namespace, prefix: str) -> dict[str, Any]:
    return {name: getattr(options, f"{prefix}_{name}") for name in _GROUPS[prefix]}


def _run(options: argparse.Namespace) -> int:
    from stepscope.launch import folder, job, sharing
    from stepscope.launch.journals import Journals
    from stepscope.launch.lookout import Lookout
    from stepscope.launch.monitor import Monitor

    command, name, place = command_of(options.program, "run")
    manifest: dict[str, Any] = {
        "command": command,
        "git_commit": folder.git_commit(place),
        "launcher_pid": os.getpid(),
        "window": _chosen(options, "window")
        | {"memory_steps": options.memory_steps, "kernels": options.kernels, "inspects": not options.no_inspect},
        "stall": _chosen(options, "stall"),
        "segment_bytes": round(min(options.log_megabytes, 1e9) * 1e6 / KEPT_SEGMENTS),
    }
    if options.flight_recorder:
        from stepscope.store.cache import cache_folder

        cache = cache_folder().with_name("flight-recorder").absolute()
        manifest["flight_recorder"] = _chosen(options, "flight") | {"cache": str(cache)}
    elif any(value != _FLIGHT_OPTIONS[name][0] for name, value in _chosen(options, "flight").items()):
        raise StepscopeError("--flight-megabytes and --flight-saves need --flight-recorder")
    is_shared = options.join or sharing.has_peers(command, os.environ)
    if is_shared and (shared := options.output or sharing.agreed_folder(name, os.environ)):
        seat: sharing.Lease = sharing.SharedLease(shared, force=options.force, manifest=manifest)
    elif options.join:
        raise StepscopeError("--join needs -o DIR, a folder that all hosts share")
    else:
        seat = sharing.exclusive_lease(options.output, name, force=options.force, manifest=manifest)
        if is_shared:
            print("stepscope: to record all hosts together, give each the same -o DIR", file=sys.stderr)
    run = seat.run
    monitor = Monitor(run, options.hang_after, isinstance(seat, sharing.SharedLease), "stepscope.ingest.folding")

    lookout = Lookout(_get_ready_to_summarise)

    def on_start(journals: Journals, child: int) -> None:
        prepare_to_read("duckdb", "stepscope.api.after_job", "stepscope.diagnose.summary")
        seat.keep_fresh()
        monitor.start(journals)
        lookout.start(journals, child)

    try:
        status, was_interrupted = job.run(command, run, on_start)
    finally:
        lookout.stop_looking()
    # From here on nothing may cost the program its exit status, not even a closed stderr.
    with contextlib.suppress(OSError, KeyboardInterrupt, SystemExit):
        monitor.stop(has_ended_well=not status and not was_interrupted)
        write_report: Callable[[], Path] | None = None
        with _told_if_it_fails("summary"):
            if seat.leave(status, job.describe(status)):
                lookout.wait()
                write_report = _summarise(run, may_measure=not was_interrupted)
            else:
                print("stepscope: other hosts are still running; the last to end prints the summary", file=sys.stderr)
        print(f"Saved in {run}", file=sys.stderr)
        print(f"More detail: stepscope lines {shlex.quote(str(run))} (or ops, modules, memory, steps)", file=sys.stderr)
        if write_report is not None and not options.no_report:
            with _told_if_it_fails("report"):
                print(f"Report: {write_report()}", file=sys.stderr)
        if write_report is not None and not is_shared:
            print(f"Measure the fixes: stepscope tune {_as_typed(options.program)}", file=sys.stderr)
    return job.exit_like(status)


def _as_typed(program: list[str]) -> str:
    """Quote the program for a shell. This often ends up in a job's log, so it goes without secrets."""
    from stepscope.contract.redaction import redact_command

    shown = redact_command(program)
    return shlex.join(shown) + ("" if shown == program else "  # put your own values in place of the dots")


@contextlib.contextmanager
def _told_if_it_fails(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"stepscope: no {what}:", *str(error).splitlines(), file=sys.stderr)


def _get_ready_to_summarise(process: Path) -> None:
    from stepscope.peaks.measuring import prepare_probe

    prepare_probe(process)
    import stepscope.api.after_job
    import stepscope.diagnose.summary
    import stepscope.ingest.derive.pipeline
    import stepscope.store.parquet  # noqa: F401


def _summarise(run: Path, may_measure: bool) -> Callable[[], Path]:
    """Print the summary, and return the function that writes the report from it."""
    from stepscope.api.after_job import load_finished, print_summary

    with progress(str(run)) as on_progress:
        profile = load_finished(run, on_progress)
    return print_summary(profile, may_measure=may_measure)


def add_trigger(commands: Any) -> None:
    text = (
        "Profile the next few steps of a running job, on every rank. It works from any host that can write to the run "
        "folder, and prints the command that reads the result."
    )
    parser = commands.add_parser("trigger", description=text)
    parser.set_defaults(execute=_trigger)
    parser.add_argument("run", type=Path, metavar="RUN", help="the job's run folder")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="steps to profile (default: 3)")
    parser.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="stop waiting after this long, and leave the request standing (default: 60)",
    )
    add_format_option(parser)


def _trigger(options: argparse.Namespace) -> int:
    from stepscope.launch.triggering import trigger
    from stepscope.output.text.trigger import trigger_text

    print_as(options.printed_as, trigger(options.run, options.steps, options.timeout), trigger_text)
    return 0
