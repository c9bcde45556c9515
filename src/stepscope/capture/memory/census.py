"""Says what each live tensor is for."""

import contextlib
import dis
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from stepscope.capture.memory.storages import StorageTracker
from stepscope.capture.process.user_code import Site, is_users, site_of
from stepscope.capture.process.weak import WeakObjects
from stepscope.capture.torch_internals import tensors
from stepscope.capture.torch_internals.live_objects import instances, tensors_in
from stepscope.capture.torch_internals.program import Module, Parameter, Tensor, children
from stepscope.capture.tracing.module_paths import walk
from stepscope.contract.layout import Category

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, INPUTS, _, UNKNOWN = Category

# A census brings saved tensors into Python, and the next one must not take them for the program's.
_surfaced = WeakObjects()


def take_census(
    storages: StorageTracker, is_last: bool, ended: Iterable[FrameType] = ()
) -> tuple[list[Any], list[Any]]:
    """Classify every live tensor, and return the modules and optimizers. The last census guesses at the unexplained."""
    live, modules, optimizers, datasets = instances(Tensor, Module, tensors.Optimizer, tensors.Dataset)
    modules = [module for module in _in_their_models_order(modules) if not tensors.is_dynamos(module)]
    note_training_state(storages, modules, optimizers)
    for tensor in tensors_in(*datasets):
        storages.note(tensor, INPUTS)
    seen: set[int] = set()
    for module in modules:
        for name, value in list(vars(module).items()):
            if not name.startswith("_") or issubclass(type(value), Tensor):
                for tensor in tensors_in(value, seen=seen):
                    storages.note(tensor, UNKNOWN, module, name)
    for tensor, name, site in _held_by_globals(ended):
        storages.note(tensor, UNKNOWN, None, name, site)
    _note_the_rest(storages, [tensor for tensor in live if id(tensor) not in _surfaced], is_last)
    _forget_mapped_files(storages)
    return modules, optimizers


def _in_their_models_order(modules: list[Any]) -> list[Any]:
    """Order the modules, since a tied weight goes to the first that holds it, and the collector's order varies."""
    owned = {id(child) for module in modules for _, child in children(module)}
    seen: set[int] = set()
    return [part for top in sorted(modules, key=lambda each: id(each) in owned) for _, part in walk(top, seen=seen)]


def note_training_state(storages: StorageTracker, modules: Iterable[Any], optimizers: Iterable[Any]) -> None:
    owners: dict[int, tuple[Any, str]] = {}
    for module in modules:
        for name, tensor in tensors.registered_in(module):
            _note_parameter(storages, tensor, *owners.setdefault(id(tensor), (module, name)))
    for optimizer in optimizers:
        for tensor in tensors.parameters_of(optimizer):
            if id(tensor) not in owners:
                _note_parameter(storages, tensor, None, None)
        for parameter, state in tensors.state_of(optimizer):
            module, name = owners.get(id(parameter), (None, ""))
            for key, value in list(state.items()):
                for tensor in tensors_in(value):
                    storages.note(tensor, OPTIMIZER, module, f"{name}.{key}" if name else str(key))


def _note_parameter(storages: StorageTracker, tensor: Any, module: Any, name: str | None) -> None:
    storages.note(tensor, PARAMETERS, module, name)
    if (gradient := tensors.gradient_of(tensor)) is not None:
        storages.note(gradient, GRADIENTS, module, name and f"{name}.grad")


def _note_the_rest(storages: StorageTracker, live: list[Any], is_last: bool) -> None:
    nodes = list(map(tensors.node_of, live))
    given: set[int] = set()  # ids of the tracked storages that the program holds and autograd did not make
    for tensor, node in zip(live, nodes, strict=True):
        is_unexplained = all(each.category is UNKNOWN for each in storages.of(tensor))
        is_learned = issubclass(type(tensor), Parameter) or (is_last and is_unexplained and tensor.requires_grad)
        # A view of an input or a parameter has a node too.
        category = ACTIVATIONS if node and is_unexplained else PARAMETERS if is_learned and not node else UNKNOWN
        storages.note(tensor, category)
        if (gradient := tensors.gradient_of(tensor)) is not None:
            storages.note(gradient, GRADIENTS)
        if node is None:
            given.update(map(id, storages.of(tensor)))
    programs_own = set(map(id, live))
    for node in tensors.graph_behind(nodes):
        for tensor in tensors.saved_by(node):
            if id(tensor) not in programs_own:
                _surfaced.add(tensor)
            known = storages.of(tensor)
            if not any(id(each) in given for each in known):
                storages.note(tensor, ACTIVATIONS, None, f"saved by {node.name()}")
            elif not any(each.module or tensor.requires_grad for each in known):
                storages.note(tensor, INPUTS)


def _forget_mapped_files(storages: StorageTracker) -> None:
    """Count no bytes for a dataset that is mapped from disk, which may be larger than all memory."""
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        mappings = [line.split(maxsplit=5) for line in maps]
        files = [each[0] for each in mappings if each[-1].startswith(b"/") and not each[-1].startswith(b"/dev/")]
        ranges = [range(*(int(bound, 16) for bound in file.split(b"-"))) for file in files]
        for each in storages.all:
            is_data = each.device == tensors.HOST and each.category >= INPUTS and each.bytes >= 1 << 20
            if is_data and any(each.address in mapped for mapped in ranges):
                each.bytes = 0


def _held_by_globals(ended: Iterable[FrameType]) -> Iterator[tuple[Any, str, Site | None]]:
    """Yield each tensor in the user's globals, with the variable's name and, in the script, the line that sets it.

    Locals are left out, since reading them would pin their tensors. `ended` are the frames of a traceback, which count
    like the running ones.
    """
    frames = [*reversed(list(ended)), *(frame for frame, _ in traceback.walk_stack(sys._getframe()))]
    # Of the frames that share their globals, the outermost is the script's own.
    scopes = {id(frame.f_globals): frame for frame in frames if is_users(frame.f_code.co_filename)}
    frames.clear()  # it holds this frame, and that cycle would keep all the callers' locals
    seen: set[int] = set()
    for frame in scopes.values():
        sites = _assignments(frame) if frame.f_code.co_name == "<module>" else {}
        for name, value in list(frame.f_globals.items()):
            if not name.startswith("__"):
                yield from ((tensor, name, sites.get(name)) for tensor in tensors_in(value, seen=seen))


def _assignments(frame: FrameType) -> dict[str, Site]:
    """Find the line that sets each name. A name that several lines set is left out, as nothing tells which ran last."""
    code = frame.f_code
    lines: dict[str, set[int]] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("STORE_NAME", "STORE_GLOBAL") and each.positions and each.positions.lineno:
            lines.setdefault(each.argval, set()).add(each.positions.lineno)
    return {name: site_of(code, min(found)) for name, found in lines.items() if len(found) == 1}
