"""A call's sizes and types as text, in PyProf's notation."""

import json
from functools import lru_cache

from stepscope.costs.arguments import Tensor, decode, rebuild
from stepscope.costs.model import Family


@lru_cache(1 << 12)
def of_problem(family: str, sizes: str, dtype: str | None, is_linear: bool) -> str:
    """Such as `M=32,N=8,K=16,fp32,`."""
    named = json.loads(sizes)
    if family == Family.MATMUL and {"M", "N"} <= named.keys():
        # BLAS counts by columns, so its M is the width of the result.
        batch = named.pop("B", 1) if is_linear else 1
        named["M"], named["N"] = named["N"], named["M"] * batch
    return "".join(f"{letter}={size}," for letter, size in named.items()) + (f"{_short(dtype)}," if dtype else "")


@lru_cache(1 << 12)
def of_inputs(shapes: str, types: str | None) -> str | None:
    """Such as `[35,200]fp32;[200]fp32`."""
    try:
        arguments = rebuild(decode(shapes, types, None, None))[0]
    except (TypeError, ValueError, LookupError, AttributeError):  # a trace can hold anything in their place
        return None
    listed = (each for argument in arguments for each in (argument if isinstance(argument, list) else [argument]))
    tensors = [each for each in listed if isinstance(each, Tensor)]
    # A number reaches most operators as a tensor without dimensions.
    sized = [tensor for tensor in tensors if tensor.shape] or tensors
    return ";".join(f"[{','.join(map(str, tensor.shape))}]{_short(tensor.dtype or '')}" for tensor in sized) or None


def _short(dtype: str) -> str:
    return dtype.replace("bfloat", "bf").replace("float", "fp")
