"""Reads what Dynamo says of a compilation: its times, the guard that failed, a graph break, and the traced graph."""

import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch as _torch

from stepscope.capture.process.user_code import file_name, is_ours, is_pythons, is_users
from stepscope.capture.process.user_functions import qualified_name
from stepscope.contract.compiled import (
    INPUT,
    RESUMES,
    Compilation,
    Fallback,
    GraphBreak,
    Place,
    SourceGraph,
    SourceNode,
)

torch: Any = _torch  # much of what follows has no type stubs

ModulePath = tuple[str, ...]  # a variable, and the attributes that lead from it to a module

_TORCH_FOLDER = torch.__path__[0] + "/"
_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (\S+)\n(?!\s*File ")(.*)', re.MULTILINE)
_GUARDS_FRAME = re.compile(r"# (\S+):(\d+) in ")
_ABOUT_A_TENSOR = re.compile(r"((?:tensor|expected type of) ')(.*)(' (?:[\w ]+ mismatch|to be ).*)")
# The names in a guard stay. Any other string or number may be the program's data.
_PART_OF_A_GUARD = re.compile(
    r"(?P<name>\b(?:[LG]|_modules|_parameters|_buffers|kwargs)\['\w+'\]|\['lr'\]|<class '[\w.<>]+'>|\[-?\d\d?\])"
    r"""|(?P<text>(?P<quote>['"])(?:\\.|(?!(?P=quote)).)*(?:(?P=quote)|$))|(?<![\w.])-?\d[\w.+-]*"""
)
_BEGINS_A_QUOTATION = re.compile(r"""(?<!\w)['"]|[\[{\n]|\w+Variable\(|: """)
_CALLEE = re.compile(
    r"qualname: ([\w.]+)|(?:builtin operator|trace method|the function|the builtin) `([\w.<>]+)`|operator: ([\w.]+)"
)
_PATH_PARTS = re.compile(r"^.*?([LG]\['[^']*'\])|slice\(.*?\)|(\w+)")
_NO_NAMES = frozenset(("", "_modules", "_orig_mod", "getattr", "__dict__"))
_RUNS_A_SUBGRAPH = re.compile(r"checkpoint|^wrap|autograd_function_apply")
# These only say why Dynamo cannot resume after the break that came before them.
_CONSEQUENCES = re.compile(r"graph break in (loop|try)|Graph break under|Skipping frame", re.IGNORECASE)


class Obstacle(NamedTuple):
    """Something that Dynamo could not trace. Its message can quote the program's data, so it is never logged whole."""

    message: str
    stack: list[Place]  # innermost last


class TracedGraph(NamedTuple):
    graph: SourceGraph
    modules: list[ModulePath]
    inputs: list[str]  # the shapes of the first nodes, which are its inputs


def recent_metrics() -> list[Any]:
    """Return torch's own records, of which it keeps only the last 64."""
    return list(getattr(_utilities(), "_compilation_metrics", ()))


def break_reasons() -> Sequence[Any]:
    reasons: Sequence[Any] = getattr(_utilities(), "graph_break_reasons", ())
    return reasons


def cache_counts() -> tuple[int, int]:
    counts = getattr(_utilities(), "counters", {}).get("inductor", {})
    return counts.get("fxgraph_cache_hit", 0), counts.get("fxgraph_cache_miss", 0)


def current_region() -> str | None:
    region = torch._guards.CompileContext.current_compile_id()
    return None if region is None else str(region)


def wrapped_module(code: CodeType, variables: Mapping[str, object]) -> str | None:
    """Dynamo calls a module of one of torch's own classes through a function that would mean nothing to the user."""
    is_the_wrapper = code.co_filename == f"{_TORCH_FOLDER}_dynamo/external_utils.py"
    return type(variables.get("fn")).__name__ if is_the_wrapper else None


def is_backward(manager: Any, function: object) -> bool:
    return bool(manager.id_to_mode[function].name == "BACKWARD")


def partition_of(manager: Any, function: object) -> str:
    return str(getattr(manager.ids_to_funcs[function].model, "__name__", ""))


def failed_invariant() -> str | None:
    """From inside the recording of a CUDA graph, say why the graph that was recorded before would not do."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_qualname != "CUDAGraphTreeManager._run":
        frame = frame.f_back
    status = frame and frame.f_locals.get("status")
    return str(status) if status else None


def compilation_of(metrics: Any, code: CodeType | None) -> Compilation | None:
    """`code` is the function that is being compiled, which the metrics do not name once it is past its limit."""
    if not (metrics.compile_id and metrics.start_time_us and metrics.duration_us):
        return None
    region, name = metrics.compile_id.split("_")[0], metrics.co_name or (code and code.co_name)
    file, line = metrics.co_filename or (code and code.co_filename), metrics.co_firstlineno
    with_autograd, inductor, kernels = (
        1000 * (getattr(metrics, f"{stage}_cumulative_compile_time_us") or 0)
        for stage in ("aot_autograd", "inductor", "inductor_code_gen")
    )
    duration, resumed = 1000 * metrics.duration_us, RESUMES.match(name or "")
    is_forward = not metrics.is_runtime and metrics.is_forward is not False
    kernels = duration if metrics.is_runtime else min(kernels, duration)
    inductor = min(max(inductor, kernels), duration)
    with_autograd = min(max(with_autograd, inductor), duration) if is_forward else duration
    is_past_limit = bool(metrics.fail_type) and not metrics.co_name and is_forward
    return Compilation(
        1000 * metrics.start_time_us,
        duration,
        int(region.rpartition("/")[2]),
        file and file_name(file),
        line or (code.co_firstlineno if code else None),
        name and file and qualified_name(file, line or (code.co_firstlineno if code else None), name),
        failed_guard(metrics.recompile_reason),
        region,
        "forward" if is_forward else "first_run" if metrics.is_runtime else "backward",
        "limit" if is_past_limit else "eager" if is_forward and not metrics.has_guarded_code else "compiled",
        int(resumed[2]) if resumed else None,
        duration - with_autograd,
        with_autograd - inductor,
        inductor - kernels,
        kernels,
        guards=metrics.guard_count,
    )


def is_raised_to_the_program(error: BaseException | None, wants_one_graph: bool) -> bool:
    """Dynamo falls back to eager mode only if it is allowed to, and as a rule only from what it does not support."""
    if error is None:
        return False
    errors = torch._dynamo.exc
    falls_back = isinstance(error, errors.Unsupported | errors.UserError) or torch._dynamo.config.suppress_errors
    return wants_one_graph or not falls_back


def has_code(result: object) -> bool:
    return getattr(result, "guarded_code", None) is not None


def failed_guard(reason: str | None) -> str | None:
    """Cut a guard's text short, since torch goes on to quote the program's source, and leave its values out."""
    if not reason:
        return None
    guard = " ".join(reason.partition("\n")[0].partition("  # ")[0].split(": ", 1)[-1].split())
    before, expression, after = found.groups() if (found := _ABOUT_A_TENSOR.fullmatch(guard)) else ("", guard, "")
    expression = _PART_OF_A_GUARD.sub(lambda it: it["name"] or ("<text>" if it["text"] else "<number>"), expression)
    return f"{before}{expression}{after}"[:160]


def place_of_guard(reason: str | None, files: Iterable[str]) -> Place | None:
    """Find the line that read the guarded value. Where torch shortens its file's name, `files` may complete it."""
    if stack := _outside_torch(_frames(reason)):
        return next((each for each in reversed(stack) if is_users(each[0])), stack[-1])
    for short, line in _GUARDS_FRAME.findall(reason or ""):
        if file := next((each for each in files if f"/{each}".endswith(f"/{short.lstrip('/')}")), None):
            return file, int(line), None
    return None


def obstacle_of(message: object, stack: Iterable[Any] | None = None) -> Obstacle:
    frames = torch._guards.TracingContext.extract_stack() if stack is None else stack
    return Obstacle(str(message), [(each.filename, each.lineno, each.name) for each in frames])


def is_a_consequence(obstacle: Obstacle) -> bool:
    return bool(_CONSEQUENCES.match(obstacle.message))


def cannot_resume(reason: Any) -> bool:
    return bool(reason.reason == "step_unsupported")


def graph_break_of(
    obstacle: Obstacle, code: CodeType | None, fallback: Fallback | None, caller: Place | None
) -> GraphBreak | None:
    """Describe a break at its innermost line outside torch and Python. `caller` is the user's line that runs."""
    if not (stack := _outside_torch(obstacle.stack)):
        return None
    file, line, function = stack[-1]
    caller = None if is_users(file) else next((each for each in reversed(stack) if is_users(each[0])), caller)
    callee = _CALLEE.search(obstacle.message)
    name = callee and next(filter(None, callee.groups())).rstrip(".")
    is_an_optimizers = any(each[0].startswith(f"{_TORCH_FOLDER}optim/") for each in obstacle.stack)
    return GraphBreak(
        file_name(file),
        line,
        function and qualified_name(file, line, function),
        " ".join(_BEGINS_A_QUOTATION.split(obstacle.message.strip(), 1)[0].split())[:160],
        "Optimizer.step" if is_an_optimizers else name,
        fallback,
        *(
            (
                file_name(code.co_filename),
                code.co_firstlineno,
                qualified_name(code.co_filename, code.co_firstlineno, code.co_name),
            )
            if code
            else (None,) * 3
        ),
        *((file_name(caller[0]), caller[1]) if caller else (None,) * 2),
    )


def line_key(text: str) -> int:
    """Identify a line by its text. Its number would not do, since cached code keeps those of an earlier version."""
    return zlib.crc32(text.strip().encode(errors="replace"))


def traced_graph(module: Any) -> TracedGraph:
    return _Describer().describe(module)


class _Describer:
    def __init__(self) -> None:
        self._nodes: list[SourceNode] = []
        self._places: dict[Place, int] = {}
        self._modules: dict[ModulePath, int] = {}
        self._calls: set[tuple[int, str]] = set()
        self._of_stack: dict[str | None, tuple[int, int]] = {}

    def describe(self, module: Any) -> TracedGraph:
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        self._nodes += [SourceNode(INPUT, [], 0, -1, -1)] * len(inputs)
        self._add(module, list(range(len(inputs))))
        calls = Counter(number for number, _ in self._calls)
        graph = SourceGraph(self._nodes, list(self._places), [calls[each] for each in range(len(self._modules))])
        shapes = (str(list(getattr(node.meta.get("example_value"), "shape", ()))) for node in inputs)
        return TracedGraph(graph, list(self._modules), list(shapes))

    def _add(self, module: Any, given: Sequence[Any]) -> Any:
        """Add a graph's nodes, with those of its checkpointed parts in their place, and return its results."""
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        known = dict(zip(reversed(inputs), reversed(given), strict=False))
        for node in module.graph.nodes:
            name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
            arguments = torch.fx.node.map_arg(node.args, known.get)
            if node.op == "output":
                return arguments[0]
            if name == "getitem" and isinstance(arguments[0], list | tuple) and isinstance(arguments[1], int):
                known[node] = arguments[0][arguments[1]]
            elif node.op == "call_function" and _RUNS_A_SUBGRAPH.search(name) and (inner := _subgraph(module, node)):
                known[node] = self._add(inner, arguments)
            elif node.op.startswith("call") and not isinstance(node.meta.get("example_value"), torch.SymInt):
                used = (each for each in node.all_input_nodes if not _is_a_number(each))
                self._nodes.append(self._describe(node, name, [*_positions(map(known.get, used))]))
                known[node] = len(self._nodes) - 1
        return None

    def _describe(self, node: Any, name: str, inputs: list[int]) -> SourceNode:
        if (stack := node.meta.get("stack_trace")) not in self._of_stack:
            frames = _FRAME.findall(stack or "")
            users = [
                (file_name(file), int(line), qualified_name(file, int(line), of))
                for file, line, of, _ in frames
                if is_users(file)
            ]
            place = self._places.setdefault(users[-1], len(self._places)) if users else -1
            self._of_stack[stack] = line_key(frames[-1][3]) if frames else 0, place
        module = -1
        for call, (path, _) in (node.meta.get("nn_module_stack") or {}).items():
            module = self._modules.setdefault(_module_path(str(path)), len(self._modules))
            self._calls.add((module, call))
        return SourceNode(name.partition(".")[0], inputs, *self._of_stack[stack], module)


def _subgraph(module: Any, node: Any) -> Any:
    first = node.args[0] if node.args else None
    inner = getattr(module, first.target, None) if getattr(first, "op", None) == "get_attr" else None  # type: ignore[union-attr]
    return inner if isinstance(inner, torch.fx.GraphModule) else None


def _is_a_number(node: Any) -> bool:
    return isinstance(node.meta.get("example_value"), torch.SymInt | torch.SymFloat | torch.SymBool)


def _positions(values: Iterable[Any]) -> Iterator[int]:
    for each in values:
        if isinstance(each, list | tuple):
            yield from _positions(each)
        elif isinstance(each, int):
            yield each


def _module_path(source: str) -> ModulePath:
    """Split an expression such as `getattr(L['self'].layers, '0').conv` into its variable and its attributes."""
    parts = (variable or name for variable, name in _PATH_PARTS.findall(source))
    return tuple(each for each in parts if each not in _NO_NAMES)


def _frames(stack: str | None) -> list[Place]:
    return [(file, int(line), function) for file, line, function, _ in _FRAME.findall(stack or "")]


def _outside_torch(stack: list[Place]) -> list[Place]:
    return [
        each
        for each in stack
        if not (each[0].startswith((_TORCH_FOLDER, "<")) or is_ours(each[0]) or is_pythons(each[0]))
        or is_users(each[0])
    ]


def _utilities() -> Any:
    return sys.modules.get("torch._dynamo.utils")
