"""Puts a range around every call of a function that the program cannot, or would rather not, edit."""

import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from types import MethodType, ModuleType
from typing import Any, Self

from stepscope.capture.api.annotations import annotate, inside
from stepscope.capture.api.session import warn
from stepscope.capture.process.patches import drop_own_frame
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import Module, ScriptFunction, is_dynamo_compiling, script_method_of
from stepscope.capture.torch_internals.wrapped_methods import REPLICATE, Optimizer, script_as
from stepscope.capture.windows.given_costs import has_formula

# From the wrapping and a call's arguments, this makes the context manager that the call runs in.
Around = Callable[["Wrapping", Sequence[Any], dict[str, Any]], AbstractContextManager[Any]]

_MARK = "__stepscope_wrapping__"
_ABSENT = object()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def wrap(owner: object, name: str = "forward", *, label: str | None = None) -> "Wrapping":
    """Annotate each call of `owner.name` with its arguments. `owner` is a Python module, a class or an instance.

    The result has `undo()`, and is a context manager too. Wrapping again changes nothing. The range is named `label`,
    or else after its owner, as in `Encoder.forward`. Code that took its own reference to the function earlier still
    calls the original, as do copies and pickles of a wrapped instance. Python looks up a special method such as
    `__getitem__` on the class, so wrapping one on an instance raises `TypeError`.
    """
    return wrap_with(_annotated, owner, name, label)


def wrap_with(around: Around, owner: Any, name: str, label: str | None = None, keeps_self: bool = False) -> "Wrapping":
    """Wrap `owner.name` in `around`. With `keeps_self`, that sees the first argument of a class's method too."""
    target = _target(owner, name)
    if isinstance(target, Module):
        return wrap_with(around, target, "forward", label or f"{name_of(owner)}.{name}")
    if isinstance(target, type) or not callable(target):
        raise TypeError(f"{name_of(owner)}.{name} is not a function, so it cannot be wrapped")
    existing = getattr(target, _MARK, None)
    if isinstance(existing, Wrapping) and existing.is_active:
        return existing
    return Wrapping(around, owner, name, label, keeps_self)


def _is_call_of_script_function(owner: object, name: str) -> bool:
    return isinstance(owner, ScriptFunction) and name in ("forward", "__call__")


def _target(owner: Any, name: str) -> Any:
    if _is_call_of_script_function(owner, name):
        return type(owner).__call__
    return script_method_of(owner, name) or getattr(owner, name)


def name_of(owner: Any) -> str:
    """Name the owner. This is read at each call, since users name scripted objects after the fact."""
    name = getattr(owner, "__name__", None)
    if isinstance(owner, ScriptFunction) and name in (None, "ScriptFunction"):
        return str(owner.name)
    return str(name or getattr(owner, "original_name", None) or type(owner).__name__)


class Wrapping:
    """`undo()` restores what was wrapped, and so does leaving a `with` block."""

    def __init__(self, around: Around, owner: Any, name: str, label: str | None, keeps_self: bool) -> None:
        self.owner, self.name, self.is_active = owner, name, True
        self._label = label
        self._around = around
        self._keeps_self = keeps_self
        self._undoing = ExitStack()
        with self._undoing:  # A refusal leaves nothing behind.
            is_script_function = _is_call_of_script_function(owner, name)
            self._undoing.callback(self._wrap_script_function() if is_script_function else self._wrap_attribute())
            self._undoing = self._undoing.pop_all()

    @property
    def label(self) -> str:
        if isinstance(self.owner, ScriptFunction):
            return self._label or name_of(self.owner)
        return self._label or f"{name_of(self.owner)}.{self.name}"

    def undo(self) -> None:
        if self.is_active:
            self.is_active = False
            self._undoing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def in_order(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Put keyword arguments in their places, after any defaults before them, since torch's ranges take no names."""
        later = [each for at, each in enumerate(self._parameters) if at >= len(args) or each.kind is each.KEYWORD_ONLY]
        unplaced = dict(kwargs)
        placed = [unplaced.pop(each.name, each.default) for each in later]
        while placed and not unplaced and later[len(placed) - 1].name not in kwargs:
            placed.pop()
        if unplaced and has_formula(self.label):
            warn(f"{self.label} has no signature that places {list(unplaced)}, so its formula may mistake them.")
        return [*args, *placed, *unplaced.values()]

    @functools.cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        try:
            parameters = list(inspect.signature(self._function).parameters.values())
        except (TypeError, ValueError):  # most compiled functions
            return []
        return [each for each in parameters[self._skipped :] if each.kind not in _VARIADIC]

    def _wrapped(self, function: Callable[..., Any], skipped: int = 0) -> Callable[..., Any]:
        self._function, self._skipped = function, skipped
        wrapper = self._wrapper_of(function, skipped)
        if isinstance(self.owner, type):
            self._undoing.callback(script_as(wrapper, function))
        return wrapper

    def _wrapper_of(self, function: Callable[..., Any], skipped: int) -> Callable[..., Any]:
        def opener(args: Sequence[Any], kwargs: dict[str, Any]) -> AbstractContextManager[Any]:
            # Whoever took a reference to the wrapper still calls it after an undo.
            return self._around(self, args[skipped:], kwargs) if self.is_active else nullcontext()

        wrapper = inside(opener, function)
        setattr(wrapper, _MARK, self)
        return wrapper

    def _wrap_script_function(self) -> Callable[[], None]:
        """Give a scripted function its own class, since it has no `forward` and Python finds `__call__` on classes."""
        function, own_class = self.owner, type(self.owner)
        call = self._wrapped(own_class.__call__, skipped=1)
        members = {"__slots__": (), "__call__": call, "forward": call, "__module__": own_class.__module__}
        function.__class__ = type(own_class.__name__, (own_class,), members)
        return lambda: setattr(function, "__class__", own_class)

    def _wrap_attribute(self) -> Callable[[], None]:
        owner, name = self.owner, self.name
        current = _target(owner, name)  # first, because a scripted module makes its methods on demand
        previous = getattr(owner, "__dict__", {}).get(name, _ABSENT)
        replacement: object
        if isinstance(owner, type):
            replacement = self._for_class(inspect.getattr_static(owner, name, current), current)
        elif isinstance(owner, ModuleType):
            replacement = self._wrapped(current)
        elif name.startswith("__") and name.endswith("__"):
            raise TypeError(f"Python looks {name} up on the class, so wrap {type(owner).__name__}, not an instance")
        else:
            replacement = _InstanceMethod(self._wrapped(current), current)
            if isinstance(current, MethodType):
                vars(replacement)["unbound"] = unbound = self._wrapper_of(current.__func__, skipped=1)
                if isinstance(owner, Module):
                    self._undoing.callback(_keep_out_of_copies(owner))
                elif isinstance(owner, Optimizer):  # A scheduler replaces `step` with a call of its `__func__`.
                    vars(replacement)["__func__"] = unbound
        try:
            _assign(owner, name, replacement)
        except (AttributeError, TypeError) as error:
            raise TypeError(f"{name_of(owner)}.{name} cannot be replaced ({error}); annotate its calls") from None

        def restore() -> None:
            if getattr(owner, "__dict__", {}).get(name) is replacement:  # unless others have wrapped it since
                _assign(owner, name, previous)

        return restore

    def _for_class(self, declared: Any, current: Any) -> object:
        if isinstance(declared, classmethod):
            return classmethod(self._wrapped(declared.__func__, skipped=1))
        if isinstance(declared, staticmethod) or not hasattr(declared, "__get__"):
            return staticmethod(self._wrapped(current))
        return self._wrapped(current, skipped=0 if self._keeps_self else 1)


class _InstanceMethod:
    """Wraps one instance's method. A copy of the instance would share a closure, and use the original's weights."""

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self._wrapper, self._original = wrapper, original
        setattr(self, _MARK, getattr(wrapper, _MARK, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._original(*args, **kwargs)
        try:
            return self._wrapper(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for a method, so that TorchScript compiles the original."""
        return MethodType if isinstance(self._original, MethodType) else type(self)

    def __getattr__(self, name: str) -> Any:
        if name == "_original":
            raise AttributeError(name)
        return getattr(self._original, name)  # a scripted method's graph, or the globals that TorchScript needs

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy or pickle what was wrapped, so that the result does not need stepscope."""
        if isinstance(self._original, MethodType):
            return getattr, (self._original.__self__, self._original.__name__)
        return functools.partial, (self._original,)


def _keep_out_of_copies(module: Any) -> Callable[[], None]:
    """Keep a module's wrapped methods, which are bound to it, from its copies and replicas. Return the undoing."""
    own = vars(module)
    kind: Any = type(module)

    def is_wrapped(value: object) -> bool:
        return type(value) is _InstanceMethod and getattr(value, "__self__", None) is module

    def get_state() -> Any:
        if type(state := kind.__getstate__(module)) is not dict:
            return state
        return {name: value for name, value in state.items() if not is_wrapped(value)}

    def replicate() -> Any:
        replica = getattr(kind, REPLICATE)(module)
        for name, value in list(vars(replica).items()):
            if is_wrapped(value) and name in guards:
                del vars(replica)[name]
            elif is_wrapped(value):
                vars(replica)[name] = _weakly_bound(value.unbound, replica)
        return replica

    def undo() -> None:
        if not any(is_wrapped(value) for name, value in own.items() if name not in guards):
            for name in guards:
                if is_wrapped(own.get(name)):
                    del own[name]

    guards = {"__getstate__": get_state, REPLICATE: replicate}
    for name, guard in guards.items():
        own.setdefault(name, _InstanceMethod(guard, getattr(module, name)))
    return undo


def _weakly_bound(function: Callable[..., Any], replica: object) -> Callable[..., Any]:
    """A bound method in a replica's own `__dict__` would keep its weights in memory until a collection."""
    reference = weakref.ref(replica)
    return lambda *args, **kwargs: function(reference(), *args, **kwargs)


def _assign(owner: Any, name: str, value: object) -> None:
    if isinstance(owner, Module):  # a scripted one refuses attributes
        vars(owner).pop(name, None)
        vars(owner).update({} if value is _ABSENT else {name: value})
    elif value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _annotated(wrapping: Wrapping, args: Sequence[Any], kwargs: dict[str, Any]) -> annotate:
    return annotate(wrapping.label, *(wrapping.in_order(args, kwargs) if kwargs else args))


hide_from_compiler(_InstanceMethod.__call__, callees_too=False)
