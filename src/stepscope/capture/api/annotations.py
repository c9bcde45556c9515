"""What a program says about itself: ranges, tasks, marks and counters."""

import functools
import inspect
from _thread import get_ident
from collections.abc import Callable, Generator, Sequence
from typing import Any, ParamSpec, Self, SupportsFloat, TypeVar, cast

from stepscope.capture import current
from stepscope.capture.process.log import now
from stepscope.capture.process.nvtx_ranges import nvtx
from stepscope.capture.process.patches import drop_own_frame
from stepscope.capture.torch_internals.compiler import hide_from_compiler
from stepscope.capture.torch_internals.program import is_compiling, is_dynamo_compiling
from stepscope.capture.watching.annotation_log import OpenSpan
from stepscope.contract.layout import AnnotationKind

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")


class annotate:
    """A named range of the program: a context manager, a decorator, or `start()` and `stop()`.

    Scalars and strings among `values` are kept, and the shapes of tensors. A `tag` is put on both sides of the name.
    In a window, `ops` lists the range with the operators inside it. The table `annotations` has the first 500,000 of
    the whole run. Inside compiled code it does nothing, and breaks no graph.

    If the `nvtx` package is installed and a tool such as Nsight listens, ranges, tasks and marks go to NVTX too.
    """

    __slots__ = ("_begun", "_values", "domain", "name")
    _kind = AnnotationKind.RANGE

    def __init__(self, name: str, *values: object, tag: str = "", domain: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"an annotation's name is a string, not {name!r}")
        self.name = f"{tag} {name} {tag}" if tag else name
        self.domain = domain
        self._values = values
        self._begun: list[tuple[int, OpenSpan | None, Any]] = []

    def __enter__(self) -> Self:
        # Dynamo must be asked first, or it would compile again whenever a recording starts.
        if not is_dynamo_compiling() and (current.watch is not None or nvtx is not None):
            self._begin(nests=self._kind is AnnotationKind.RANGE)
        return self

    def __exit__(self, kind: object = None, error: object = None, traceback: object = None) -> None:
        if not is_dynamo_compiling() and self._begun:
            self._end()

    def start(self) -> Self:
        if not is_dynamo_compiling():
            self._begin(nests=False)
        return self

    def stop(self) -> None:
        """Does nothing unless it has been started."""
        self.__exit__()

    def __call__(self, function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
        name, values, domain = self.name, self._values, self.domain
        if inspect.iscoroutinefunction(function):

            @functools.wraps(function)
            async def awaited(*args: Any, **kwargs: Any) -> Any:
                with task(name, *values, domain=domain):  # others run while it waits, so it cannot nest
                    return await function(*args, **kwargs)

            return cast(Callable[Arguments, Returned], awaited)
        new_annotation = functools.partial(type(self), name, *values, domain=domain)
        if inspect.isgeneratorfunction(function):
            return cast(Callable[Arguments, Returned], _while_resumed(new_annotation, function))
        return inside(lambda args, kwargs: new_annotation(), function)

    def _begin(self, nests: bool) -> None:
        if is_compiling():
            return
        # NVTX can pop only the calling thread's innermost range. Others get an id to be ended by.
        emitted = nvtx and (nvtx.push_range if nests else nvtx.start_range)(_utf8(self.name))
        watch, domain = current.watch, _text(self.domain)
        span = watch.annotations.begin(self._kind, self.name, domain, self._values) if watch else None
        self._begun.append((get_ident(), span, emitted))

    def _end(self) -> None:
        # One object may be entered again from inside itself, or on several threads.
        thread, span, emitted = begun = self._begun[-1]
        if thread != get_ident():
            _, span, emitted = begun = next((each for each in self._begun[::-1] if each[0] == get_ident()), begun)
        self._begun.remove(begun)
        if span:
            span.end()
        if emitted:
            nvtx.end_range(emitted)
        elif nvtx:
            nvtx.pop_range()


class task(annotate):
    """Like `annotate`, but it may overlap others and end on another thread. Operators are not charged to it."""

    __slots__ = ()
    _kind = AnnotationKind.TASK


def mark(name: str, *values: object, domain: str | None = None) -> None:
    """Note an instant."""
    if is_compiling():
        return
    if current.watch:
        moment = now()
        current.watch.annotations.add(AnnotationKind.MARK, str(name), _text(domain), moment, moment, values)
    if nvtx:
        nvtx.mark(_utf8(str(name)))


def counter(name: str, value: SupportsFloat, *, domain: str | None = None) -> None:
    """Note a number's value from now on. A tensor is read only while recording, which waits for its device."""
    if not is_compiling() and current.watch and current.watch.annotations.paused_since is None:
        current.watch.annotations.read_counter(str(name), _text(domain), value)


Opener = Callable[[Sequence[Any], dict[str, Any]], Any]


def inside(opener: Opener, function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Wrap `function` so that each call runs inside the context manager that `opener` makes of its arguments."""

    @functools.wraps(function)
    def annotated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            with opener(args, kwargs):
                return function(*args, **kwargs)
        except BaseException as error:
            drop_own_frame(error)
            raise

    vars(annotated)["__prepare_scriptable__"] = lambda: function  # what TorchScript compiles in its place
    hide_from_compiler(annotated, callees_too=False)
    hide_from_compiler(opener, callees_too=True)
    return annotated


def _while_resumed(new_annotation: Callable[[], annotate], function: Callable[..., Generator[Any, Any, Any]]) -> Any:
    """Annotate a generator only while it runs. Calling it runs none of it, and between items the consumer runs."""

    @functools.wraps(function)
    def annotated(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        resume: Callable[[], Any] = generator.__next__

        def next_item() -> Any:
            with new_annotation():
                return resume()

        while True:
            try:
                item = [next_item()]
            except StopIteration as end:
                return end.value
            try:
                resume = functools.partial(generator.send, (yield item.pop()))  # a name would keep the item alive
            except GeneratorExit:
                generator.close()
                raise
            except BaseException as error:
                resume = functools.partial(generator.throw, error)

    return annotated


def _text(domain: object) -> str | None:
    return None if domain is None else str(domain)


def _utf8(label: str) -> str:
    return label.encode(errors="replace").decode()


for _entry in (annotate.__init__, annotate.__enter__, annotate.__exit__, annotate.start, annotate.stop, mark, counter):
    hide_from_compiler(_entry, callees_too=True)
