"""Finds the modules that one call of a compiled graph ran for.

Dynamo names them from a variable, as in `self.attention.output`, and one graph can serve every layer of a model. The
parameters that a call is given tell which layer it was. A graph without any belongs to the module that called it.
"""

from collections.abc import Mapping
from typing import Any

from stepscope.capture.torch_internals.dynamo import ModulePath, TracedGraph
from stepscope.capture.torch_internals.live_objects import instances
from stepscope.capture.torch_internals.program import Module, children, own_tensors, without_compile_wrapper
from stepscope.capture.tracing.module_paths import CalledModules


class ModuleBinder:
    def __init__(self, called: CalledModules) -> None:
        self._called = called
        self._owners: dict[int, list[Any]] | None = None
        self._parents: dict[tuple[int, str], Any] = {}  # by child and its name
        self._children: set[int] = set()
        self._known: dict[object, tuple[int, ...]] = {}

    def bind(self, traced: TracedGraph, inputs: Mapping[int | None, int], enclosing: int | None) -> tuple[int, ...]:
        """Return a number of `CalledModules`, or -1, for each of the graph's modules. `inputs` has ids, by node."""
        owners = self._find_owners() if traced.modules else {}
        owned = {node: owners[each] for node, each in inputs.items() if each in owners}
        key = id(traced), tuple(inputs[node] for node in owned), enclosing
        if key not in self._known:
            found: dict[ModulePath, Any] = {}
            for node in traced.graph.nodes:
                for owner in (each for used in node.inputs if node.module >= 0 for each in owned.get(used, ())):
                    self._climb(traced.modules[node.module], owner, found)
            caller = None if enclosing is None else self._called.module(enclosing)
            modules = [_descend(path, found, caller) for path in traced.modules]
            for outermost in sorted(found, key=len):
                self._called.number(found[outermost])
            self._known[key] = tuple(-1 if each is None else self._called.number(each) for each in modules)
        return self._known[key]

    def _climb(self, path: ModulePath, module: Any, found: dict[ModulePath, Any]) -> None:
        """Take a module to be the one at `path` if its parent knows it by that name, and so on upwards."""
        if (id(module), path[-1]) not in self._parents and not self._is_named_by_a_variable(path, module):
            return
        while module is not None and path and path not in found:
            found[path] = module
            module, path = self._parents.get((id(module), path[-1])), path[:-1]

    def _is_named_by_a_variable(self, path: ModulePath, module: Any) -> bool:
        return len(path) == 1 or id(module) not in self._children

    def _find_owners(self) -> dict[int, list[Any]]:
        if self._owners is None:
            self._owners = {}
            for module in instances(Module)[0]:
                if without_compile_wrapper(module) is module:
                    for tensor in own_tensors(module):
                        self._owners.setdefault(id(tensor), []).append(module)
                    for name, child in children(module):
                        self._parents[id(without_compile_wrapper(child)), name] = module
            self._children = {child for child, _ in self._parents}
        return self._owners


def _descend(path: ModulePath, found: dict[ModulePath, Any], caller: Any) -> Any:
    depth = next((depth for depth in range(len(path), 0, -1) if path[:depth] in found), 0)
    module = found[path[:depth]] if depth else caller
    if not depth and path[:1] and path[0].startswith("G"):  # A global is not the caller.
        return None
    for name in path[max(depth, 1) :]:
        if module is not None:
            module = dict(children(without_compile_wrapper(module))).get(name)
    return module
