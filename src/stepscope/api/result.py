"""What a question about a profile returns."""

from typing import TYPE_CHECKING, Any

from rich.console import Console

from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.diagnose.row import FINDING_KEYS
from stepscope.output.exports.data import arrow_table, pandas_frame
from stepscope.output.html.static import static_html
from stepscope.output.terminal import Transcript, plain_console, print_line, print_warnings
from stepscope.output.text.diff import as_one_table, print_diff
from stepscope.output.text.memory import print_overview
from stepscope.output.text.ranks import print_collectives, print_verdict
from stepscope.output.text.summary import print_summary
from stepscope.output.text.tables import print_rows
from stepscope.output.text.trigger import print_trigger
from stepscope.output.text.whatif import print_whatif

if TYPE_CHECKING:
    import pyarrow as pa


class Result(dict[str, Any]):
    """The command's JSON object. Its keys are attributes too, and printing it gives the command's text."""

    def __init__(self, command: str, data: Data, printed: Data | None = None) -> None:
        super().__init__(data)
        self._command, self._printed = command, printed

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    def __str__(self) -> str:
        console = plain_console()
        with console.capture() as text:
            show(self, console, console)
        return text.get().rstrip()

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        transcript = Transcript()
        show(self, transcript, transcript)
        return static_html(transcript)

    def to_arrow(self) -> "pa.Table":
        """Its rows. Those of a summary are its findings, and a diff's tables are joined into one."""
        if self._command == "summary":
            return arrow_table(FINDING_KEYS, self["findings"])
        table = as_one_table(self) if self._command == "diff" else self
        if "rows" not in table:
            raise StepscopeError(f"the result of {self._command} has no rows to convert")
        return arrow_table(table["columns"], table["rows"])

    def to_pandas(self) -> Any:
        return pandas_frame(self.to_arrow())


def show(result: Result, console: Console, notices: Console) -> None:
    print_result(console, result)
    print_warnings(notices, result["warnings"])


def print_result(console: Console, result: Result) -> None:
    if result._command == "summary":
        print_summary(console, result)
    elif result._command == "whatif":
        print_whatif(console, result)
    elif result._command == "diff":
        print_diff(console, result._printed or result)
    elif result._command == "trigger":
        print_trigger(console, result)
    elif result._command in ("export", "report"):
        print_line(console, f"Wrote {result['output']}")
    else:
        if result._command == "memory":
            print_overview(console, result)
        if result._command == "ranks":
            print_verdict(console, result)
        print_rows(console, result._command, result)
        if result._command == "ranks":
            print_collectives(console, result)
