"""What a question about a profile returns."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from stepscope.contract.errors import StepscopeError
from stepscope.output.document import Document, with_warnings
from stepscope.output.exports.results import arrow_table, pandas_frame

if TYPE_CHECKING:
    import pyarrow as pa

Typed = TypeVar("Typed", bound=Mapping[str, Any])


class Result(dict[str, Any]):
    """The command's JSON object. Its keys are attributes too, and printing it gives the command's text."""

    def __init__(
        self, data: Typed, as_text: Callable[[Typed], Document], as_table: Callable[[Typed], Mapping[str, Any]] = dict
    ) -> None:
        super().__init__(data)
        self._as_text: Callable[[Any], Document] = as_text
        self._as_table: Callable[[Any], Mapping[str, Any]] = as_table

    def __getattr__(self, key: str) -> Any:
        try:
            return self[key]
        except KeyError:
            raise AttributeError(key) from None

    def __str__(self) -> str:
        from stepscope.output.terminal import plain_text  # late, since JSON needs no layout

        return plain_text(self._document())

    def to_arrow(self) -> "pa.Table":
        """Convert the rows. Those of a summary are its findings, and a diff's tables are joined into one."""
        table = self._as_table(self)
        if "rows" not in table:
            raise StepscopeError("this result has no rows to convert")
        return arrow_table(table["columns"], table["rows"])

    def to_pandas(self) -> Any:
        """The same as a DataFrame, in which integers stay exact. This needs pandas."""
        return pandas_frame(self.to_arrow())

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        from stepscope.output.html.static import static_html

        return static_html(self._document())

    def _document(self) -> Document:
        return with_warnings(self._as_text(self), self["warnings"])
