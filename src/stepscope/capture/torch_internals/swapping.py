"""Lets `swap_tensors` work on tensors whose shapes a window has recorded.

torch's profiler refers to those weakly, and torch refuses to swap a tensor that has any weak reference. The profiler
uses its own only to tell tensors apart, so they are left out of the count for the instant of the swap.
"""

import ctypes
import functools
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch as _torch

from stepscope.capture.process.other_threads import run_undisturbed
from stepscope.capture.torch_internals.features import SHAPES, TENSORS
from stepscope.capture.torch_internals.tensors import unobserved

torch: Any = _torch  # much of what follows has no type stubs

_swap: Any = getattr(torch._C, "_swap_tensor_impl", None)  # the original, before any patch
_WEAK_COUNT_AT = 12  # the offset in a TensorImpl; the count is 1 without weak references
_FLAG = 1 << 31  # a bit that shares the count's word


def _weak_count(tensor: Any) -> ctypes.c_uint32:
    with unobserved():
        return ctypes.c_uint32.from_address(tensor._cdata + _WEAK_COUNT_AT)


@functools.cache
def is_possible() -> bool:
    """Say whether this torch keeps the count of weak references where we expect it."""
    if SHAPES.missing() or TENSORS.missing():
        return False
    with unobserved():
        tensor = torch.empty(0, device="cpu")
    count = _weak_count(tensor)
    before, references = count.value % _FLAG, [torch._C._WeakTensorRef(tensor) for _ in range(3)]
    return (before, count.value % _FLAG) == (1, 1 + len(references))


def swap(first: object, second: object) -> bool:
    """Swap two tensors if possible, and say so. No window may close meanwhile, since that could free a tensor."""
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor) and is_possible()):
        return False
    with unobserved():
        if first.retains_grad or second.retains_grad:  # that takes a weak reference too, so torch must refuse
            return False
    counts, words = [_weak_count(first), _weak_count(second)], list[int]()
    without_ours = map((1).__or__, map(_FLAG.__and__, words))
    run_undisturbed(
        functools.partial(words.extend, map(attrgetter("value"), counts)),
        functools.partial(list, map(setattr, counts, repeat("value"), without_ours)),
        functools.partial(_swap, first, second),
        functools.partial(list, map(setattr, counts, repeat("value"), words)),
    )
    return True
