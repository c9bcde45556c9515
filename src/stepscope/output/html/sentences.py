"""Takes sentences from the terminal's output, so that the page has the same wording."""

from collections.abc import Callable

from stepscope.analyses.table import Data
from stepscope.output.terminal import Line, Transcript


def printed_by(print_it: Callable[[Transcript, Data], None], data: Data) -> list[str]:
    transcript = Transcript()
    print_it(transcript, data)
    return [block.text for block in transcript.blocks if isinstance(block, Line) and block.text]
