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
    "summary": "Give the verdict, what to fix, and where the time goes. `run` ends by printing the same.",
    "steps": "List each step's time, by phase. The five phases add up to the step.",
    "ops": "List time, FLOPs and bytes by operator. Times are totals over the profiled steps, and the counts are those "
    "of torch's key_averages(). A GPU's work is charged to the operator that launched it.",
    "modules": "List forward and backward time by module. Times are totals over the profiled steps, and include a "
    "module's children, so only self time adds up. The reduction of gradients belongs to no module.",
    "kernels": "List each GPU kernel with its operator. It also says how near the kernel comes to the "
    "GPU's limit. In a row for a name, a column is empty unless all the launches agree.",
    "lines": "List time by line of your own code. It is estimated from stack samples over all steady steps. Backward "
    "is charged to the forward lines that caused it.",
    "device": "Say how busy each GPU was, and why it was idle. It is busy while any kernel or copy runs.",
    "memory": "Say who owns the peak, what leaks, and why memory ran out. Only tensors are counted, on one rank and "
    "device.",
    "compile": "List torch.compile's graph breaks and recompiles. Each has its line, its cost and a fix. Of several "
    "ranks, the one that compiled for longest is shown.",
    "ranks": "Say which rank the others wait for, and why. It also gives the cost of communication, as means per step.",
    "hang": "Say why the job hangs or hung, with every thread's stack. SOURCE can also be a folder of torch's dumps of "
    "collectives.",
    "whatif": "Predict the step time with some work removed or faster. With no option it shows the critical path: the "
    "work on which the step's length depends.",
    "sql": "Query the recorded tables. Start with the query SHOW TABLES.",
    "report": "Write all of the answers as one HTML page that opens offline.",
    "export": "Write a file for Perfetto or speedscope, or Parquet. The file appears only once it is whole.",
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
    parsers = {name: commands.add_parser(name, description=text) for name, text in _COMMANDS.items()}
    for name, parser in parsers.items():
        parser.set_defaults(execute=_execute)
        parser.add_argument(
            "source", metavar="SOURCE", help="a run folder, another tool's capture, or a folder of captures"
        )
        _add_reading_options(parser.add_argument_group("what to read"))
        if name not in ("report", "export"):
            add_format_option(parser, has_markdown=name == "summary")
        if name not in ("summary", "report", "export"):
            meaning = "any key of the JSON's rows, optionally with :asc or :desc; _ns can be left off"
            parser.add_argument("--sort", metavar="COLUMN", help=meaning)
            meaning = f"rows to show (default: {_PATH_ROWS if name == 'whatif' else _TEXT_ROWS} as text, else all)"
            parser.add_argument("--limit", type=int, metavar="N", help=meaning)
        if name in ("summary", "ops", "modules", "kernels", "report"):
            meaning = "the device's top speed: a key of `stepscope peaks`, `local`, or as in bf16=989T,bandwidth=3.35T"
            parser.add_argument("--peak", help=meaning)
        if name in ("summary", "ops", "modules", "kernels", "report", "sql"):
            meaning = "run this Python file, which gives the FLOPs of your own operators with @stepscope.formula"
            parser.add_argument("--formulas", metavar="FILE", help=meaning)
    parsers["kernels"].add_argument(
        "--by-launch", action="store_true", help="a row for each launch, with its layer and line"
    )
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
        help="owner (the default), category and block split the peak; operator, module and annotation give what "
        "their calls allocated; time gives the timeline",
    )
    parsers["memory"].add_argument(
        "--device", metavar="cpu|N", help="the device to show (default: the GPU with the highest peak, else cpu)"
    )
    selected = (
        "phase=input, op=aten::mm, module=PATH or CLASS, line=FILE:N, or kernel= with all, compute, communication, "
        "copy, a family such as matmul, or part of a name; names can hold *"
    )
    parsers["whatif"].add_argument("--remove", action="append", metavar="WHAT", help=f"leave this work out: {selected}")
    parsers["whatif"].add_argument(
        "--speedup", action="append", metavar="WHAT:N", help="make this work N times faster; both flags can be repeated"
    )
    parsers["sql"].add_argument("text", metavar="QUERY", help="one SELECT, in DuckDB's dialect")
    parsers["report"].add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="the file to write (default: report.html)"
    )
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
    export.add_argument(
        "--format", choices=("perfetto", "speedscope", "parquet"), help="what to write (default: by FILE's name)"
    )
    export.add_argument("--table", help="the table for a Parquet file (default: events)")


def _add_reading_options(group: Any) -> None:
    group.add_argument("--rank", type=int, metavar="N", help="only this rank; most tables otherwise add up all ranks")
    group.add_argument(
        "--stall", type=int, metavar="STEP", help="only this slow step, if `run --flight-recorder` saved it"
    )
    group.add_argument(
        "--trigger",
        type=int,
        metavar="N",
        help="only what the Nth `stepscope trigger` profiled, and the 10 s before it",
    )
    meaning = "a trace made while CUDA graphs were captured, or a folder of those, to name the operators inside them"
    group.add_argument("--graph-capture", metavar="FILE", help=meaning)
    meaning = "read the ranks on a Ray cluster: HOST:PORT, ray://HOST:PORT, auto, or local for a temporary one"
    group.add_argument("--ray", metavar="ADDRESS", help=meaning)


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
    text = (
        "Say whether the step time changed beyond noise, and why. For a narrow interval, record three runs of each "
        "side, and let the sides take turns."
    )
    parser = commands.add_parser("diff", description=text)
    parser.set_defaults(execute=_diff)
    parser.add_argument("sides", nargs="*", metavar="BEFORE AFTER", help="each a source, or a folder of run folders")
    for side in ("before", "after"):
        parser.add_argument(
            f"--{side}", nargs="+", action="extend", metavar="SOURCE", help=f"the runs {side} the change"
        )
    parser.add_argument(
        "--fail-above",
        metavar="PERCENT",
        help="exit with 1 if the step is surely slower by more than this, such as 5%%, or 2 if that is unknown",
    )
    parser.add_argument("--report", "-o", metavar="FILE", help="also write a before-and-after page, as HTML")
    parser.add_argument("--share", action="store_true", help="leave folders and source text out of that page")
    parser.add_argument("--rank", type=int, metavar="N", help="only this rank, where otherwise all are averaged")
    add_format_option(parser, has_markdown=True)
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"rows of each table (default: {_DIFF_ROWS} as text, else all)"
    )


def _diff(options: argparse.Namespace) -> int:
    prepare_to_read()
    from stepscope.api.reading import diff
    from stepscope.output.text.diff import as_one_table, diff_text, why_not_judged

    before, after = _sides(options)
    limit = _DIFF_ROWS if options.printed_as in ("text", "markdown") and options.limit is None else options.limit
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
