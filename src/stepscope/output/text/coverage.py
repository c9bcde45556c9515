"""Puts into words what the formulas do not cover."""

from collections.abc import Iterator

from stepscope.analyses.common.uncovered import Reason, Uncovered
from stepscope.contract.units import percent

_ENOUGH_COVERED = 0.8
_WORTH_SAYING = 0.05
_MOST_REASONS = _MOST_NAMES = 3
_NAME_CELLS = 48
_PLACES: dict[Reason, str] = {
    "no_formula": "in operators that have no formula",
    "no_shapes": "in operators whose shapes were not recorded",
    "no_arguments": "in operators whose arguments were recorded only in part",
    "device_sizes": "in operators whose sizes are known only on the device",
    "compiled": "in code that torch.compile generated",
    "graph_replay": "in kernels that graphs replay with no operator",
    "no_operator": "in kernels with no operator around them",
    "no_launch": "in kernels whose launch was not recorded",
}


def uncovered_sentences(uncovered: list[Uncovered]) -> Iterator[str]:
    """Give the largest reasons, unless the formulas cover enough."""
    if 1 - sum(each["share"] for each in uncovered) >= _ENOUGH_COVERED:
        return
    first, *others = uncovered[:_MOST_REASONS]
    for part in (first, *(each for each in others if each["share"] >= _WORTH_SAYING)):
        names = (f"{_shortened(each['name'])} ({percent(each['share'])})" for each in part["largest"][:_MOST_NAMES])
        yield f"{percent(part['share'])} is {_PLACES[part['reason']]}: {', '.join(names)}."
        if part["remedy"]:
            yield part["remedy"]


def _shortened(name: str) -> str:
    """Variants of a kernel differ at the end of their names, so the middle goes."""
    kept = _NAME_CELLS // 2 - 2
    return name if len(name) <= _NAME_CELLS else f"{name[:kept]}...{name[-kept:]}"
