"""The variants of a benchmark, each a function with its inputs, and the tensors that are nested in those."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from stepscope.benchmarking.backward import BackwardPass, is_differentiable
from stepscope.contract.errors import StepscopeError

# A variant is given as a function, or as a tuple of a function and inputs that replace the shared ones.
Given = Callable[..., Any] | tuple[Any, ...]


class Variant:
    def __init__(self, name: str, given: Given, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        function, args = (given[0], given[1:]) if isinstance(given, tuple) and given else (given, args)
        if not callable(function):
            expected = "a function, a module, or a tuple of one and its inputs"
            raise StepscopeError(f"{name!r} must be {expected}, not {type(function).__name__}")
        self.name = name
        self.function: Callable[..., Any] = function
        self.args, self.kwargs = _without_history((args, dict(kwargs)))
        self.inputs = tensors(self.args, "args") | tensors(self.kwargs, "kwargs")
        owner = getattr(function, "__self__", function)
        self._module = owner if isinstance(owner, nn.Module) else nn.Module()
        self.backward = BackwardPass()
        self.is_differentiable = False
        self.runs_backward = False

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The module's parameters, whose names are the same with and without `torch.compile`."""
        return {name.replace("_orig_mod.", ""): each for name, each in self._module.named_parameters()}

    @property
    def buffers(self) -> list[Tensor]:
        return list(self._module.buffers())

    @property
    def batch_size(self) -> int | None:
        first = next(iter(self.inputs.values()), None)
        return first.size(0) if first is not None and first.dim() else None

    def call(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def try_out(self, backward: bool | None, remedy: str = "") -> list[Tensor]:
        """Make a first call, settle whether backward is to run, and return that call's outputs."""
        with self.blamed(remedy):
            outputs = list(tensors(self.call()).values())
        self.is_differentiable = any(map(is_differentiable, outputs))
        if backward and not self.is_differentiable:
            raise StepscopeError(
                f"backward cannot be timed for {self.name!r}: no output requires grad. That takes an input or a "
                "parameter that does, outside torch.no_grad()"
            )
        self.runs_backward = self.is_differentiable and backward is not False
        return outputs

    def prepare_backward(self, output: object) -> Callable[[], object]:
        return self.backward.prepare(list(tensors(output).values()))[1]

    def find_older_graph(self) -> None:
        if self.runs_backward:
            with self.blamed():
                self.backward.find_older_graph(lambda: list(tensors(self.call()).values()))

    @contextlib.contextmanager
    def blamed(self, remedy: str = "") -> Iterator[None]:
        """Turn any exception into a `StepscopeError` that names this variant."""
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".strip().splitlines()[0]
            if "backward through the graph a second time" in cause:
                cause, remedy = cause.partition(" (")[0], "if it runs backward itself, pass backward=False"
            raise StepscopeError(f"{self.name!r} raised {cause}" + (f" ({remedy})" if remedy else "")) from error


def variants_of(given: Given | Mapping[str, Given], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Variant]:
    if not isinstance(given, Mapping):
        return [Variant(_name_of(given), given, args, kwargs)]
    if not given or not all(isinstance(name, str) for name in given):
        raise StepscopeError("variants must be a mapping of at least one name, as a string, to its function")
    return [Variant(name, each, args, kwargs) for name, each in given.items()]


def leaves(value: object, path: str) -> Iterator[tuple[str, Any]]:
    """Yield all that is nested in tuples, lists, mappings and dataclasses, with paths such as `args[0]['mask']`."""
    children = _children(value)
    if children is None:
        yield path, value
    for key, child in children or ():
        yield from leaves(child, f"{path}[{key!r}]")


def tensors(value: object, path: str = "") -> dict[str, Tensor]:
    return {where: leaf for where, leaf in leaves(value, path) if isinstance(leaf, Tensor)}


def with_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """Apply `change` to every nested tensor. A container in which nothing changes stays the same object."""
    if isinstance(value, Tensor):
        return change(value)
    children = _children(value) or []
    changed = {key: with_tensors(child, change) for key, child in children}
    if all(changed[key] is child for key, child in children):
        return value
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(changed.values())
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return changed
    rebuilt = copy.copy(value)
    for key, child in changed.items():
        if isinstance(rebuilt, dict):
            rebuilt[key] = child
        else:
            # The dataclass may be frozen.
            object.__setattr__(rebuilt, key, child)
    return rebuilt


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def _name_of(given: object) -> str:
    function = given[0] if isinstance(given, tuple) and given else given
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _without_history(inputs: Any) -> Any:
    """Detach the inputs, so that backward ends at them."""
    # A tensor that is given twice stays one tensor, since attention takes a faster path then.
    cut = {id(each): each.detach().requires_grad_() for each in tensors(inputs).values() if each.grad_fn is not None}
    return with_tensors(inputs, lambda tensor: cut.get(id(tensor), tensor))
