"""How traces look inside the metrics that a worker reports."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count

PYTORCH_PROFILER_KEY = "_train_torch_profiler"
SUFFIX = ".pt.trace.json.gz"


@dataclass(init=False, eq=False)
class CompressedTrace(bytes):
    """The content of a `.gz` file.

    Ray logs every report, and saves one that has a checkpoint as JSON, which plain bytes would crash. Of a dataclass
    it writes only the fields.
    """

    size: int

    def __init__(self, content: bytes) -> None:
        self.size = len(content)

    def __str__(self) -> str:
        return repr(self)


def unused_name(name: str, is_taken: Callable[[str], bool]) -> str:
    stem = name.removesuffix(SUFFIX)
    names = chain([name], (f"{stem}_{number}{SUFFIX}" for number in count(2)))
    return next(each for each in names if not is_taken(each))
