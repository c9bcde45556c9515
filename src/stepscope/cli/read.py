"""The commands that read captures."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING, Any, cast

from stepscope.cli.own_process import prepare_to_read
from stepscope.cli.streams import Answer, add_format_option, answer_of, print_answer, print_as, progress
from stepscope.contract.errors import StepscopeError

if TYPE_CHECKING:
    from stepscope.analyses.diff.comparison import DiffResult

_TEXT_ROWS = 30
_PATH_ROWS = 12
_DIFF_ROWS = 5
_COMMANDS = {
    "summary": "step time, what is worth fixing, and where the time goes",
    "steps": "each step's time, by phase",
    "ops": "time, FLOPs and bytes by operator",
    "modules": "forward and backward time, FLOPs and bytes by module",
    "kernels": "each GPU kernel with its operator, layer, line, FLOPs and bytes",
    "lines": "time by line of your own code",
    "device": "how busy each GPU was, and why it was idle",
    "memory": "what is alive at the peak, who owns it, what grows, and why the job ran out",
    "compile": "torch.compile's graph breaks and recompiles, with their lines and costs, and whether it pays",
    "ranks": "which rank the others wait for and why, and what communication costs",
    "hang": "why the job hangs or hung, with the stacks of all its threads",
    "whatif": "the step time with some work removed or made faster, and the critical path",
    "sql": "query the tables; start with SHOW TABLES",
    "report": "write one HTML page that explains the run, and opens offline",
    "export": "write a file for Perfetto or speedscope, or Parquet",
}
# A query can name other files, the time or random numbers, and the last two commands are run for the files they write.
_NEVER_KEPT = ("sql", "report", "export")
_NEEDED_BY = {
    "summary": ("stepscope.peaks.selection", "stepscope.diagnose.summary", "stepscope.output.text.summary"),
    "report": ("stepscope.peaks.selection", "stepscope.diagnose.summary", "stepscope.output.html.page"),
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
            add_format_option(parser)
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
    parsers["lines"].add_argument(
        "--libraries", action="store_true", help="go on into the lines of the libraries that you call, but not torch's"
    )
    parsers["modules"].add_argument(
        "--by",
        choices=("module", "class", "role"),
        default="module",
        help="add up each class, or each role such as Qwen2MLP.down_proj, over all layers",
    )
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
    from stepscope.store.memo import remembered

    prepare_to_read("duckdb", "stepscope.api.reading", *_NEEDED_BY.get(options.command, ()), "rich.console")
    if getattr(options, "formulas", None):
        _run_formulas(options.formulas)
    question = {name: value for name, value in vars(options).items() if name != "execute"}
    is_kept = options.command not in _NEVER_KEPT
    print_answer(remembered(question, lambda: _answer(options)) if is_kept else _answer(options))
    if "output" in options:
        print(f"Wrote {options.output}", file=sys.stderr)
    return 0


def _answer(options: argparse.Namespace) -> Answer:
    from stepscope.ingest.databases import open_source

    arguments = {name: value for name, value in vars(options).items() if name not in _NOT_ARGUMENTS}
    printed_as = getattr(options, "printed_as", None)
    if printed_as == "text" and arguments.get("limit", 0) is None:
        arguments["limit"] = _PATH_ROWS if options.command == "whatif" else _TEXT_ROWS
    with progress(options.source) as on_progress:
        given = {name: vars(options)[name] for name in _OF_LOADING}
        databases = open_source(options.source, on_progress=on_progress, **given)

    # This import comes only now, so that reading starts sooner.
    from stepscope.api.reading import Profile

    result = getattr(Profile(databases), options.command)(**arguments)
    return answer_of(printed_as, result, result._as_text)


def _run_formulas(file: str) -> None:
    import runpy

    from stepscope.costs.user import REGISTERED
    from stepscope.store import memo

    memo.is_on = False  # What a formula gives can depend on anything.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(file)
    except Exception as error:
        raise StepscopeError(f"{file}: {type(error).__name__}: {error}") from None
    if not REGISTERED:
        raise StepscopeError(f"{file}: registers no formula; decorate a function with @stepscope.formula(NAME)")


def add_diff(commands: Any) -> None:
    text = "whether step time changed beyond noise, and what explains it"
    parser = commands.add_parser("diff", help=text, description=text)
    parser.set_defaults(execute=_diff)
    parser.add_argument("sides", nargs="*", metavar="BEFORE AFTER", help="each a source, or a folder of run folders")
    for side in ("before", "after"):
        parser.add_argument(f"--{side}", nargs="+", action="extend", metavar="SOURCE", help=f"the runs {side}")
    parser.add_argument(
        "--fail-above",
        metavar="PERCENT",
        help="exit 1 if the whole 95%% interval of the slowdown lies above this, such as 5%%; 2 if there is none",
    )
    parser.add_argument("--report", "-o", metavar="FILE", help="also write a before-and-after page, as HTML")
    parser.add_argument("--share", action="store_true", help="leave folders and source text out of that page")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank")
    add_format_option(parser)
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"rows of each table (default: {_DIFF_ROWS} as text, else all)"
    )


def _diff(options: argparse.Namespace) -> int:
    prepare_to_read()
    from stepscope.api.reading import diff
    from stepscope.output.text.diff import as_one_table, diff_text, why_not_judged

    before, after = _sides(options)
    limit = _DIFF_ROWS if options.printed_as == "text" and options.limit is None else options.limit
    given = {name: getattr(options, name) for name in ("fail_above", "rank", "report", "share")}
    with progress("the runs") as on_progress:
        result = cast("DiffResult", diff(before, after, limit=limit, on_progress=on_progress, **given))
    if options.report:
        print(f"Wrote {options.report}", file=sys.stderr)
    print_as(options.printed_as, result, diff_text, as_one_table)
    status = result["gate"] and result["gate"]["status"]
    if status == "not_judged":
        raise StepscopeError(f"--fail-above cannot be judged: {why_not_judged(result)}")
    return 1 if status == "failed" else 0


def _sides(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    if len(options.sides) == 2 and not options.before and not options.after:
        return options.sides[:1], options.sides[1:]
    if options.before and options.after and not options.sides:
        return options.before, options.after
    raise StepscopeError("name two sides: `diff BEFORE AFTER`, or `diff --before A B C --after D E F`")
