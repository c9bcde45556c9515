"""What a question about a profile returns."""

from typing import TYPE_CHECKING, Any

from stepscope.analyses.table import Data
from stepscope.contract.errors import StepscopeError
from stepscope.diagnose.findings import FINDING_KEYS
from stepscope.output.document import Document, Paragraph, warnings_text
from stepscope.output.exports.results import arrow_table, pandas_frame
from stepscope.output.html.static import static_html
from stepscope.output.terminal import plain_text
from stepscope.output.text.diff import as_one_table, diff_text
from stepscope.output.text.memory import overview_text
from stepscope.output.text.ranks import collectives_text, verdict_text
from stepscope.output.text.summary import summary_text
from stepscope.output.text.tables import rows_text
from stepscope.output.text.trigger import trigger_text
from stepscope.output.text.whatif import whatif_text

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
        return plain_text(text_with_warnings(self))

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        return static_html(text_with_warnings(self))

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


def text_with_warnings(result: Result) -> Document:
    yield from result_text(result)
    yield from warnings_text(result["warnings"])


def result_text(result: Result) -> Document:
    if result._command == "summary":
        yield from summary_text(result)
    elif result._command == "whatif":
        yield from whatif_text(result)
    elif result._command == "diff":
        yield from diff_text(result._printed or result)
    elif result._command == "trigger":
        yield from trigger_text(result)
    elif result._command in ("export", "report"):
        yield Paragraph(f"Wrote {result['output']}")
    else:
        if result._command == "memory":
            yield from overview_text(result)
        if result._command == "ranks":
            yield from verdict_text(result)
        yield from rows_text(result._command, result)
        if result._command == "ranks":
            yield from collectives_text(result)
