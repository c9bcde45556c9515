"""`stepscope diff`."""

import argparse
import sys
from typing import Any

from stepscope.cli.own_process import prepare_to_read
from stepscope.cli.progress import progress
from stepscope.contract.errors import StepscopeError

_TEXT_ROWS = 5


def add_command(commands: Any) -> None:
    text = "whether step time changed beyond noise, and what explains it"
    parser = commands.add_parser("diff", help=text, description=text)
    parser.set_defaults(execute=_execute)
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
    parser.add_argument("--format", dest="printed_as", choices=("text", "json", "csv"), default="text")
    parser.add_argument(
        "--limit", type=int, metavar="N", help=f"rows of each table (default: {_TEXT_ROWS} as text, else all)"
    )


def _execute(options: argparse.Namespace) -> int:
    prepare_to_read()
    from stepscope.api.comparing import diff
    from stepscope.cli.printing import print_as
    from stepscope.output.text.diff import as_one_table, diff_text, why_not_judged

    before, after = _sides(options)
    limit = _TEXT_ROWS if options.printed_as == "text" and options.limit is None else options.limit
    given = {name: getattr(options, name) for name in ("fail_above", "rank", "report", "share")}
    with progress("the runs") as on_progress:
        result = diff(before, after, limit=limit, on_progress=on_progress, **given)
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
