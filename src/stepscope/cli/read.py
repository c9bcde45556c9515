"""The commands that read a capture."""

import argparse
import contextlib
import sys
from typing import Any

from stepscope.cli.own_process import prepare_to_read
from stepscope.cli.progress import progress

_TEXT_ROWS = 30
_PATH_ROWS = 12
_COMMANDS = {
    "summary": "step time, what is worth fixing, and where the time goes",
    "steps": "each step's time, by phase",
    "ops": "time, FLOPs and bytes by operator",
    "modules": "forward and backward time, FLOPs and bytes by module",
    "kernels": "each GPU kernel with its operator, layer, line, FLOPs and bytes",
    "lines": "time by line of your own code",
    "device": "how busy each GPU was, and why it was idle",
    "memory": "what is alive at the peak, who owns it, what grows, and why the job ran out",
    "ranks": "which rank the others wait for and why, and what communication costs",
    "whatif": "the step time with some work removed or made faster, and the critical path",
    "sql": "query the tables; start with SHOW TABLES",
    "report": "write one HTML page that explains the run, and opens offline",
    "export": "write a file for Perfetto or speedscope, or Parquet",
}
_OF_LOADING = ("stall", "trigger", "graph_capture", "ray")
_NOT_ARGUMENTS = ("command", "execute", "program", "source", "printed_as", "formulas", *_OF_LOADING)


def add_commands(commands: Any) -> None:
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    for name, parser in parsers.items():
        parser.set_defaults(execute=_execute)
        parser.add_argument("source", metavar="SOURCE", help="a run folder, a capture file, or a folder of those")
        parser.add_argument("--rank", type=int, metavar="N", help="only this rank")
        parser.add_argument("--stall", type=int, metavar="STEP", help="only this step, as the flight recorder saved it")
        parser.add_argument("--trigger", type=int, metavar="N", help="only the window of this `stepscope trigger`")
        parser.add_argument(
            "--graph-capture", metavar="FILE", help="a trace of the CUDA graphs' capture, to name their operators"
        )
        parser.add_argument("--ray", metavar="ADDRESS", help="read the ranks on this Ray cluster, or on a `local` one")
        if name not in ("report", "export"):
            parser.add_argument("--format", dest="printed_as", choices=("text", "json", "csv"), default="text")
        if name not in ("summary", "report", "export"):
            parser.add_argument("--sort", metavar="COLUMN", help="a JSON key, optionally with :asc or :desc")
            parser.add_argument(
                "--limit", type=int, metavar="N", help=f"rows (default: {_TEXT_ROWS} as text, else all)"
            )
        if name in ("summary", "ops", "modules", "kernels", "report"):
            parser.add_argument(
                "--peak", help="a device from `stepscope peaks`, `local`, or figures as in bf16=989T,bandwidth=3.35T"
            )
        if name in ("summary", "ops", "modules", "kernels", "report", "sql"):
            parser.add_argument("--formulas", metavar="FILE", help="run this Python file for its @stepscope.formula")
    parsers["kernels"].add_argument("--by-launch", action="store_true", help="a row for each launch, not each name")
    parsers["ops"].add_argument("--by-shape", action="store_true", help="a row for each set of input shapes")
    parsers["lines"].add_argument("--whole-run", action="store_true", help="include start-up and warm-up")
    parsers["memory"].add_argument(
        "--by",
        choices=("owner", "category", "block", "operator", "module", "annotation", "time"),
        default="owner",
        help="the first three split the peak; the next three give net and peak bytes; time gives the timeline",
    )
    parsers["memory"].add_argument("--device", metavar="cpu|N", help="default: the GPU with the highest peak, else cpu")
    selected = "phase=input, op=aten::mm, module=PATH, line=FILE:N, or kernel= with all, a class or part of a name"
    parsers["whatif"].add_argument("--remove", action="append", metavar="WHAT", help=f"one of {selected}")
    parsers["whatif"].add_argument(
        "--speedup", action="append", metavar="WHAT:N", help="make it N times faster; both flags can be repeated"
    )
    parsers["sql"].add_argument("text", metavar="QUERY", help="one SELECT, in DuckDB's dialect")
    parsers["report"].add_argument("-o", "--output", default="report.html", metavar="FILE", help="(report.html)")
    parsers["report"].add_argument(
        "--share", action="store_true", help="leave out source text, folders, the command line and the commit"
    )
    export = parsers["export"]
    export.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="NAME.json[.gz] for Perfetto, NAME.speedscope.json, NAME.parquet for one table, or a folder for all",
    )
    export.add_argument("--format", choices=("perfetto", "speedscope", "parquet"), help="default: by FILE's name")
    export.add_argument("--table", help="the table for a Parquet file (default: events)")


def _execute(options: argparse.Namespace) -> int:
    prepare_to_read()
    from stepscope.ingest.databases import open_source

    arguments = {name: value for name, value in vars(options).items() if name not in _NOT_ARGUMENTS}
    printed_as = getattr(options, "printed_as", None)
    if printed_as == "text" and arguments.get("limit", 0) is None:
        arguments["limit"] = _PATH_ROWS if options.command == "whatif" else _TEXT_ROWS
    if formulas := getattr(options, "formulas", None):
        _run_formulas(formulas)
    with progress(options.source) as on_progress:
        given = {name: vars(options)[name] for name in _OF_LOADING}
        databases = open_source(options.source, on_progress=on_progress, **given)

    # Only now, because a large source's workers leave time to import these.
    from stepscope.api.loading import Profile
    from stepscope.api.result import result_text
    from stepscope.cli.printing import print_as, print_notes

    result = getattr(Profile(databases.source, databases), options.command)(**arguments)
    if printed_as:
        print_as(printed_as, result, result_text)
    else:
        print_notes(result)
        print(f"Wrote {options.output}", file=sys.stderr)
    return 0


def _run_formulas(file: str) -> None:
    import runpy

    from stepscope.contract.errors import StepscopeError
    from stepscope.costs.user import REGISTERED

    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(file)
    except Exception as error:
        raise StepscopeError(f"{file}: {type(error).__name__}: {error}") from None
    if not REGISTERED:
        raise StepscopeError(f"{file}: registers no formula; decorate a function with @stepscope.formula(NAME)")
