"""Notes, while Inductor generates code, which modules each kernel is made from. That needs a cold cache."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import config, debug, ir
from torch._inductor.virtualized import V


def write_to(file: str) -> None:
    kernels: dict[str, list[tuple[str, dict[str, int]]]] = {"forward": [], "backward": []}
    original = debug.set_kernel_post_grad_provenance_tracing

    def note(schedule: Any, name: str, is_extern: bool = False) -> Any:
        if is_extern:
            nodes = [schedule.origin_node or max(schedule.origins)]
            name = ".".join([name, *(str(it) for it in nodes[0].args if isinstance(it, torch._ops.OpOverload))])
        else:
            scheduled = (it for each in schedule if hasattr(each, "get_nodes") for it in each.get_nodes())
            nodes = list({origin for each in scheduled if each.node for origin in each.node.origins})
        weights: Counter[str] = Counter()
        for node in nodes:
            if is_extern or _computes(node):
                weights[_module(node)] += _elements(node)
        for copy, reader in () if is_extern else _copies(schedule):
            weights[_module(reader)] += int(V.graph.sizevars.shape_env.size_hint(copy.get_numel()))
        kernels["backward" if V.graph.is_backward else "forward"].append((name, weights))
        with open(file, "w") as out:
            json.dump(kernels, out)
        return original(schedule, name, is_extern)

    config.trace.provenance_tracking_level = 1
    debug.set_kernel_post_grad_provenance_tracing = note
    for name in ("cpp", "triton"):
        module = __import__(f"torch._inductor.codegen.{name}", fromlist=["*"])
        if hasattr(module, "set_kernel_post_grad_provenance_tracing"):
            module.set_kernel_post_grad_provenance_tracing = note


def _copies(schedule: Any) -> Iterator[tuple[Any, Any]]:
    """A copy into the layout that a library call wants has no node of its own, and belongs to that call."""
    for each in (it for group in schedule if hasattr(group, "get_nodes") for it in group.get_nodes()):
        if each.node and not any(map(_computes, each.node.origins)):
            users = (
                user.node.node for output in each.get_outputs() for user in output.users if hasattr(user.node, "node")
            )
            if reader := next((it for it in users if isinstance(it, ir.ExternKernel) and it.origins), None):
                yield each.node, reader.origin_node or max(reader.origins)


def _computes(node: Any) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view


def _elements(node: Any) -> int:
    is_reduction = any(word in str(node.target) for word in ("sum", "mean", "amax", "pool"))
    values = [node.meta.get("val"), *(each.meta.get("val") for each in node.all_input_nodes if is_reduction)]
    sizes = [each.numel() for each in torch.utils._pytree.tree_leaves(values) if isinstance(each, torch.Tensor)]
    return max((each if isinstance(each, int) else each.node.hint or 1 for each in sizes), default=1)


def _module(node: Any) -> str:
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    path = next(reversed(stack.values()), ("",))[0]
    words = path.translate(str.maketrans("[]'(),", "      ")).replace(".", " ").split()
    return ".".join([each for each in words if each not in ("getattr", "_modules")][2:])
