"""What `wrap` must know of the parts of torch that look inside methods: TorchScript, DataParallel and schedulers."""

from collections.abc import Callable
from typing import Any

import torch as _torch

torch: Any = _torch  # much of what follows has no type stubs

Optimizer = torch.optim.Optimizer
REPLICATE = "_replicate_for_data_parallel"  # It gives each replica a copy of the module's `__dict__`.

_originals: dict[int, Any] = {}  # by the id of the wrapper
_torchs_closure = getattr(torch._jit_internal, "get_closure", None)


def script_as(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[[], None]:
    """Have TorchScript look a wrapper's names up in the original, whose source it reads. Return the undoing."""

    def undo() -> None:
        del _originals[id(wrapper)]
        if not _originals:
            torch._jit_internal.get_closure = _torchs_closure

    _originals[id(wrapper)] = original
    torch._jit_internal.get_closure = _closure
    return undo


def _closure(function: Any) -> Any:
    assert _torchs_closure
    return _torchs_closure(_originals.get(id(getattr(function, "__func__", function)), function))
