"""MXNet's `scope`, which labels allocations. A scope is a range, so the trace shows what was allocated inside it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from stepscope.capture.api.annotations import annotate
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import is_compiling

UNKNOWN = "<unk>:"

labels: set[str] = set()
_open: ContextVar[tuple[annotate, ...]] = ContextVar("mxnet_scopes", default=())


def scope(name: str = UNKNOWN, append_mode: bool = True) -> contextlib.AbstractContextManager[None]:
    """Label what is allocated inside. With `append_mode`, the label follows that of the scope around it."""
    return contextlib.nullcontext() if is_compiling() else _labelled(str(name), append_mode)


@contextlib.contextmanager
def _labelled(name: str, append_mode: bool) -> Iterator[None]:
    around = _open.get()
    prefix = around[-1].name if around and append_mode and around[-1].name != UNKNOWN else ""
    label = f"{prefix}{name.removesuffix(':')}:"
    labels.add(label)
    with annotate(label) as own:
        token = _open.set((*around, own))
        try:
            yield
        finally:
            _open.reset(token)


def continue_in_new_profile() -> None:
    """Reopen the open scopes, since a recording does not know of ranges that began before it."""
    for each in reversed(_open.get()):
        each.stop()
    for each in _open.get():
        each.start()


hide_from_compiler(scope, callees_too=True)
