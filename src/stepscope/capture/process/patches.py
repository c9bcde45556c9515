"""Applies the table of patches through one wrapper, and undoes them."""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

from stepscope.capture.process.patch_table import PATCHES, PatchScope
from stepscope.capture.process.signals import held, holding, shielded, take_held
from stepscope.contract.errors import ProfilerBusy


class Instead(NamedTuple):
    """A listener returns this to replace the result of the patched call."""

    result: object


# An end is called with a call's result, or with what it raised. It may return `Instead`.
End = Callable[[Any, BaseException | None], object]
# A listener is called with a call's arguments before that runs. If it returns `Instead`, the call is not made.
Listener = Callable[[tuple[Any, ...], dict[str, Any]], End | Instead | None]

is_dynamo_compiling: Callable[[], bool] = bool  # always false until the hooks put torch's own here


class CustomPatch(NamedTuple):
    """Takes the place of a listener where a patch is more than one wrapped attribute."""

    by: Callable[["Patches", Any, str], None]  # called with the attribute's owner and name


class _Patch:
    def __init__(self, listener: Listener, on_failure: Callable[[Exception], None], displaced: object) -> None:
        self.listener: Listener | None = listener
        self.on_failure, self.displaced = on_failure, displaced


@holding
def call_listener(patch: _Patch, listener: Callable[[Any, Any], Any] | None, first: object, second: object) -> Any:
    """Call a listener, and switch it off if it fails. Only `ProfilerBusy` may reach the program."""
    try:
        return listener and listener(first, second)
    except ProfilerBusy:
        raise
    except RecursionError:  # the program is about to meet its own
        pass
    except Exception as error:
        patch.listener = None
        patch.on_failure(error)


def _wrapped(original: Callable[..., Any], patch: _Patch) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        end = None
        try:
            end = call_listener(patch, patch.listener, args, kwargs)
            if type(end) is Instead:
                result, end = end.result, None
            elif held and (interruption := take_held()):
                raise interruption
            else:
                result = original(*args, **kwargs)
            if end:
                instead, end = call_listener(patch, end, result, None), None
                result = instead.result if type(instead) is Instead else result
            if held and (interruption := take_held()):
                raise interruption
            return result
        except BaseException as error:
            # A bare `raise` does not put this frame back. At the recursion limit there is no room for a call.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            if end:
                call_listener(patch, end, None, error)
            if held and (interruption := take_held()):
                raise interruption  # noqa: B904
            raise

    return wrapper


def drop_own_frame(error: BaseException) -> None:
    """Remove a wrapper's frame from a traceback. Follow it with a bare `raise`, which does not put the frame back."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


_ABSENT = object()
_PATCH = "__stepscope_patch__"


class Patches:
    """A set of patches that are undone together."""

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._undoing: list[Callable[[], object]] = []
        self._finder: _ImportHook | None = None

    def apply(self, scope: PatchScope, listeners: Mapping[str, Listener | CustomPatch]) -> None:
        """Apply a scope's entries, except those that have no listener or that this version of their library lacks."""
        for target, name in PATCHES[scope].items():
            if listener := listeners.get(name):
                module, _, path = target.partition(":")
                self.after_import(module, functools.partial(self._apply_one, module, path, listener))

    def wrap(self, owner: Any, name: str, listener: Listener) -> None:
        patch = _Patch(listener, self._on_failure, vars(owner).get(name, _ABSENT))
        wrapper = _wrapped(getattr(owner, name), patch)
        setattr(wrapper, _PATCH, (weakref.ref(wrapper), patch))  # others' wrappers copy attributes
        setattr(owner, name, wrapper)
        self.on_undo(functools.partial(_unwrap, owner, name, patch))

    def wrapper(self, original: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
        """Return a wrapper that a `CustomPatch` puts in place itself."""
        patch = _Patch(listener, self._on_failure, _ABSENT)
        self.on_undo(lambda: setattr(patch, "listener", None))
        return _wrapped(original, patch)

    def after_import(self, module: str, action: Callable[[], None]) -> None:
        if module in sys.modules:
            self._attempt(action)
            return
        if self._finder is None:
            self._finder = finder = _ImportHook()
            sys.meta_path.insert(0, finder)
            self.on_undo(finder.remove)
        self._finder.waiting.setdefault(module, []).append(functools.partial(self._attempt, action))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoing.append(action)

    def undo(self) -> None:
        self._finder = None
        while self._undoing:
            self._undoing.pop()()

    def _apply_one(self, module: str, path: str, listener: Listener | CustomPatch) -> None:
        *owners, name = path.split(".")
        owner: Any = sys.modules[module]
        for part in owners:
            owner = getattr(owner, part, None)
        if owner is not None and isinstance(listener, CustomPatch):
            listener.by(self, owner, name)
        elif hasattr(owner, name) and not isinstance(listener, CustomPatch):
            self.wrap(owner, name, listener)

    @holding
    def _attempt(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self._on_failure(error)


def patch_of(function: object) -> _Patch | None:
    wrapper, patch = getattr(function, "__dict__", {}).get(_PATCH, (None, None))
    return patch if wrapper and wrapper() is function else None


def _unwrap(owner: Any, name: str, patch: _Patch) -> None:
    """Remove a wrapper. One that others have wrapped since must stay, and from now on only passes calls on."""
    patch.listener = None
    while (outermost := patch_of(vars(owner).get(name))) and outermost.listener is None:
        if outermost.displaced is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, outermost.displaced)


class _ImportHook:
    """Acts once the program has imported a module, without importing it any sooner."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.waiting or self not in sys.meta_path:
            return None
        spec = None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec is None and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
        if spec and spec.loader and not isinstance(spec.loader, type):
            self._follow(name, spec.loader)
        return spec

    def remove(self) -> None:
        self.waiting.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def _follow(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)  # another finder of ours may have removed it
            try:
                execute(module)
            except BaseException as error:
                drop_own_frame(error)
                raise
            self._imported(name)

        loader.exec_module = exec_module

    @shielded
    def _imported(self, name: str) -> None:
        for action in self.waiting.pop(name, ()):
            action()
