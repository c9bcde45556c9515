"""Kernels that torch.compile generated. Their arguments are recorded, but not what is computed from them."""

import re

from stepscope.costs.arguments import NotRecorded, Tensor, bytes_of
from stepscope.costs.model import Family, Formula, OpCost

_GENERATED = re.compile(r"triton_(?:poi|red|per|tem|for|spl|unk|mix)?_|(?:graph_\d+_)?cpp_fused")
_FUSED_NAMES = re.compile(r"(?:triton|cpp)_(?:[a-z]{3}_)?fused_(\w+?)_\d+")


def is_fused(name: str) -> bool:
    return bool(_GENERATED.match(name))


def fused_operators(name: str) -> str | None:
    """Return the operators that the compiler lists in a kernel's name, which it may have shortened."""
    found = _FUSED_NAMES.search(name)
    return found[1] if found else None


def _each_argument_once(*arguments: object) -> OpCost:
    """This counts too much where a kernel only looks rows up, and too little where it updates a tensor in place."""
    if not any(isinstance(each, Tensor) for each in arguments):
        raise NotRecorded
    return OpCost(None, bytes_of(*arguments), assumed=True)


FUSED = Formula(_each_argument_once, Family.FUSED)
