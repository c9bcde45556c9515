"""Takes sentences from a result's text, so that the page has the same wording."""

from collections.abc import Callable

from stepscope.analyses.table import Data
from stepscope.output.document import Document, Paragraph


def printed_by(text_of: Callable[[Data], Document], data: Data) -> list[str]:
    return [block.text for block in text_of(data) if isinstance(block, Paragraph) and block.text]
