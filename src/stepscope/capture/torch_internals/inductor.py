"""Reads a graph that Inductor compiled, from the two texts that it keeps: the lowered graph and the wrapper's source.

Only these survive in torch's cache. Their comments, which quote the program, and their strings are left out.
"""

import ast
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch as _torch

from stepscope.capture.torch_internals.dynamo import line_key
from stepscope.contract.compiled import INPUT, KernelCall, LoweredNode, Size, Wrapper

torch: Any = _torch  # much of what follows has no type stubs

_TENSOR = re.compile(r"(\w+)\[(.*?)\]")
_SIZE = re.compile(r"Sym\((.*)\)")
_LINE_COMMENT = re.compile(r"#.*?File: .*?, code: (.*)")
_CPP_KERNEL = re.compile(r"^(\w+) = async_compile\.cpp_pybinding\(.*?\bkernel\((.*?)\)", re.MULTILINE | re.DOTALL)
_TRITON_KERNEL = re.compile(r"^(\w+) = async_compile\.triton\(.*?^def triton_\w*\((.*?)\)", re.MULTILINE | re.DOTALL)
_WRAPPERS_FUNCTION = re.compile(r"^( *)def (call|partition_\d+)\((?:self, )?args\):\n((?:\1 .*\n|\n)*)", re.MULTILINE)
_CALLS_A_PARTITION = re.compile(r"self\.partitions\[(\d+)\]")
_LIBRARY_CALL = re.compile(r"(?:extern_kernels|aten|torch\.ops\.(\w+))\.(?:bias_)?(\w+)")
# Checkpointing calls a random operator through one that saves or restores the generator's state.
_WITH_RNG_STATE = re.compile(r"torch\.ops\.higher_order\.\w+_rng_state\((?:\w+, )?(torch\.ops\.[\w.]+), ")
_DTYPE = re.compile(r"torch\.(\w+)")
_WRITES = re.compile(r"(in_)?out_ptr|Y$")
_PRECISIONS = {"f": "float", "bf": "bfloat", "i": "int", "u": "uint", "c": "complex"}


def is_backward(graph: Any) -> bool:
    return bool(graph.fx_kwargs.get("is_backward"))


def cpp_kernels(graph: Any) -> list[tuple[ModuleType, str]]:
    """List the wrapper's C++ kernels, each as a module and a name. Unlike Triton's, they do not show in a trace."""
    loaded = sys.modules["torch._inductor.codecache"].PyCodeCache.modules
    modules = [each for each in list(loaded) if getattr(each, "key", None) == graph.cache_key]
    return [(module, name) for module in modules for name in list(vars(module)) if name.startswith("cpp_fused")]


def timed(name: str) -> Any:
    """Return a range that torch's profiler shows as an operator."""
    return torch._C._profiler._RecordFunctionFast(name)


def lowered_graph(graph: Any) -> tuple[list[LoweredNode], list[int | None]]:
    """Return the nodes, and the positions of the results."""
    nodes: list[LoweredNode] = []
    known: dict[str, int] = {}
    key = 0

    def add(name: str, operator: str, call: ast.expr | None, note: ast.expr | None) -> None:
        inputs = [known[each] for each in dict.fromkeys(_names(call)) if each in known]
        arguments = [_argument(each, known) for each in call.args] if isinstance(call, ast.Call) else []
        nodes.append(LoweredNode(name, operator, inputs, arguments, *_type_and_shape(note), key if call else 0))
        known[name] = len(nodes) - 1

    # Parsing line by line keeps the memory small, however large the graph is.
    for line in map(str.strip, graph.inductor_post_grad_graph_str.splitlines()):
        if comment := _LINE_COMMENT.match(line):
            key = line_key(comment[1])
        elif line.startswith("# No stacktrace"):
            key = 0
        match _statement(f"{line} pass" if line.startswith("def ") else line):
            case ast.FunctionDef(args=parameters):
                for each in parameters.args[1:]:
                    add(each.arg, INPUT, None, each.annotation)
            case ast.AnnAssign(target=ast.Name(id=name), annotation=note, value=ast.expr() as value):
                add(name, _operator(value), value, note)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                add(name, _operator(value), value, None)
            case ast.Return(value=ast.Tuple(elts=results) | ast.List(elts=results)):
                return nodes, [known.get(getattr(each, "id", "")) for each in results]
    return nodes, []


def wrapper(graph: Any) -> Wrapper:
    source = graph.source_code
    kernels = {
        name: [each.partition(":")[0].split()[-1] for each in parameters.split(",") if each.strip()]
        for pattern in (_CPP_KERNEL, _TRITON_KERNEL)
        for name, parameters in pattern.findall(source)
    }
    reader = _WrapperReader(kernels, {name: body for _, name, body in _WRAPPERS_FUNCTION.findall(source)})
    results = reader.read("call")
    return Wrapper(reader.calls, reader.buffers, reader.parts, results)


class _WrapperReader:
    def __init__(self, kernels: dict[str, list[str]], functions: dict[str, str]) -> None:
        self.calls: list[KernelCall] = []
        self.buffers: dict[str, tuple[str | None, list[Size]]] = {}
        self.parts: dict[str, str] = {}
        self._kernels, self._functions = kernels, functions
        self._content: dict[str, str | None] = {}  # the buffer whose values a buffer's memory holds

    def read(self, function: str) -> list[str | None]:
        """Follow one function of the wrapper, and return the buffers that it returns."""
        for line in map(str.strip, self._functions.pop(function, "").splitlines()):
            if partition := _CALLS_A_PARTITION.search(line):
                self.read(f"partition_{partition[1]}")
                continue
            match None if line.startswith("del ") else _statement(line):
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._assign(name, value, is_reuse=line.endswith("# reuse"))
                case ast.Expr(
                    value=ast.Call(func=ast.Name(id="assert_size_stride"), args=[ast.Name(id=name), size, *_])
                ):
                    self.buffers.setdefault(name, (None, _sizes(size)))
                case ast.Expr(value=ast.Call() as call):
                    self._call(call, None)
                case ast.Return(value=ast.Tuple(elts=results)):
                    return [next(_buffers(each), None) for each in results]
        return []

    def _assign(self, name: str, value: ast.expr, is_reuse: bool) -> None:
        if isinstance(value, ast.Call) and ast.unparse(value.func).startswith("empty_strided"):
            self.buffers[name] = next(iter(_DTYPE.findall(ast.unparse(value))), None), _sizes(value.args[0])
            self._content[name] = None
        elif not (isinstance(value, ast.Call) and self._call(value, name)):
            if (old := next(_buffers(value), name)) == name:
                return
            if old in self.buffers and not isinstance(value, ast.Subscript):
                dtype, shape = self.buffers[old]
                is_view = isinstance(value, ast.Call) and len(value.args) > 1
                self.buffers[name] = dtype, _sizes(value.args[1]) if is_view else shape  # type: ignore[attr-defined]
            if is_reuse:
                self._content[name] = self._content.get(old, old)
            else:
                self.parts[name] = self.parts.get(old, old)

    def _call(self, call: ast.Call, result: str | None) -> bool:
        """Note the call if it is one of a kernel, and say whether it is."""
        callee = ast.unparse(call.func)
        if parameters := self._kernels.get(name := callee.removesuffix(".run")):
            given = [(role, each) for role, it in zip(parameters, call.args, strict=False) for each in _buffers(it)]
            writes = [each for role, each in given if _WRITES.match(role)]
            reads = [each for role, each in given if role.startswith(("in_", "arg_", "X", "W", "inp"))]
        elif library := _LIBRARY_CALL.match(callee):
            name = f"{library[1] or 'aten'}::{library[2]}"
            outs = [each.value for each in call.keywords if each.arg == "out"]
            others = [*call.args, *(each.value for each in call.keywords if each.arg != "out")]
            reads = [each for argument in others for each in _buffers(argument)]
            writes = [result] if result else [each for out in outs for each in _buffers(out)] or reads[:1]
        else:
            return False
        held = [content for each in reads if (content := self._content.get(each, each))]
        self.calls.append(KernelCall(name, bool(parameters), held, writes))
        self._content |= {each: each for each in writes} | {
            self.parts[each]: self.parts[each] for each in writes if each in self.parts
        }
        return True


def _statement(line: str) -> ast.stmt | None:
    try:
        return next(iter(ast.parse(_WITH_RNG_STATE.sub(r"\1(", line)).body), None)
    except (SyntaxError, ValueError):  # the head of a block, or a part of a longer statement
        return None


def _names(expression: ast.AST | None) -> Iterator[str]:
    if isinstance(expression, ast.Name):
        yield expression.id
    elif expression:
        for each in ast.iter_child_nodes(expression):
            yield from _names(each)


def _buffers(expression: ast.expr) -> Iterator[str]:
    """Yield the variables that an argument stands for or is a view of."""
    match expression:
        case ast.Name(id=name):
            yield name
        case ast.List(elts=items) | ast.Tuple(elts=items):
            for each in items:
                yield from _buffers(each)
        case ast.Subscript(value=whole) | ast.Call(args=[whole, *_]) | ast.Call(func=ast.Attribute(value=whole)):
            yield from _buffers(whole)


def _operator(value: ast.expr) -> str:
    if isinstance(value, ast.Call) and (called := _LIBRARY_CALL.match(ast.unparse(value.func))):
        return f"{called[1] or 'aten'}::{called[2]}"
    if isinstance(value, ast.Call):
        return ast.unparse(value.func).rpartition(".")[2]
    return "getitem" if isinstance(value, ast.Subscript) else "constant"


def _argument(expression: ast.expr, known: dict[str, int]) -> Any:
    match expression:
        case ast.Name(id=name) if name in known:
            return str(known[name])
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_argument(each, known) for each in items]
        case ast.Constant(value=int(number)):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number))):
            return -number
        case ast.Constant(value=None):
            return None
    return 0.5  # No formula depends on which fraction it is.


def _type_and_shape(note: ast.expr | None) -> tuple[str | None, list[Size] | None]:
    """Read an annotation such as "f32[8, s0][s0, 1]cpu" or "Sym(2*s0)"."""
    text = str(getattr(note, "value", ""))
    if size := _SIZE.fullmatch(text):
        return None, [size[1]]
    if not ((tensor := _TENSOR.match(text)) and isinstance(sizes := _statement(f"[{tensor[2]}]"), ast.Expr)):
        return None, None
    kind, bits = re.split(r"(?=\d)", tensor[1], maxsplit=1)
    dtype = "bool" if kind == "b" else _PRECISIONS.get(kind, kind) + re.sub(r"^8e", "8_e", bits)
    return dtype, _sizes(sizes.value)


def _sizes(expression: ast.expr) -> list[Size]:
    items = getattr(expression, "elts", [])
    return [each.value if type(getattr(each, "value", None)) is int else ast.unparse(each) for each in items]
