"""What the runtime puts into a process is in the table, and all of it can be taken out again."""

import ast
import json
import re
from pathlib import Path

import pytest

import programs
import stepscope
from harness import TRAINING
from stepscope.capture.process.patch_table import PATCHES, PatchScope

# It reads every module and class of the process, and so does not depend on the table.
CENSUS = """
import _signal, atexit, gc, json, torch._dynamo
def patched():
    found, seen = set(), set()
    for name, module in list(sys.modules.items()):
        if name.startswith(("stepscope", "__main__")) or not hasattr(module, "__dict__"):
            continue
        for owner in [module, *(each for each in list(vars(module).values()) if issubclass(type(each), type))]:
            if id(owner) in seen:
                continue
            seen.add(id(owner))
            for attribute, value in list(vars(owner).items()):
                code = (value.fget if type(value) is property else value)
                if type(code) is type(patched) and "/stepscope/" in code.__code__.co_filename:
                    found.add(attribute if owner is module else f"{owner.__name__}.{attribute}")
    return sorted(found)
def state():
    finders = [type(each).__name__ for each in sys.meta_path if "stepscope" in type(each).__module__]
    return {
        "patched": patched(), "finders": len(finders), "callbacks": len(gc.callbacks),
        "threads": len(os.listdir("/proc/self/task")),
        # The sampler opens a file for a moment now and then. Only one that stays open counts.
        "descriptors": min(time.sleep(0.01) or len(os.listdir("/proc/self/fd")) for _ in range(5)),
        "handler": type(real_getsignal(_signal.SIGUSR1)).__name__, "interval": sys.getswitchinterval(),
        "tracer": bool(real_gettrace()), "profiler": torch.autograd._profiler_enabled(),
    }
_signal.signal(_signal.SIGUSR1, print)
real_getsignal, real_gettrace = (getattr(each, "__wrapped__", each) for each in (_signal.getsignal, sys.gettrace))
"""
ABSENT = re.compile(r"transformers|accelerate|lightning|torch.accelerator|_enable_pyobj_dispatch")
# Whether these exist, or are imported by a program that compiles nothing, depends on the torch.
OF_THE_COMPILER = ("log_graph_break", "log_cudagraph_skip", "CompiledFxGraph.", "CUDAGraphTreeManager.", "AotAutograd.")


def in_table(*scopes):
    names = {target.partition(":")[2] for scope in scopes for target in PATCHES[scope] if not ABSENT.search(target)}
    return {name for name in names if not name.startswith(OF_THE_COMPILER)}


def as_in_table(found):
    aliases = ("_stepscope_module_call", "Module._wrapped_call_impl", "_orig_module_call", "unpatched_nn_module_call")
    renamed = dict.fromkeys(aliases, "Module.__call__") | {"SGD.step": "Optimizer.step"}
    names = {renamed.get(name, name) for name in found}
    return {name for name in names if not name.startswith(("Graph.", "OpOverload.", *OF_THE_COMPILER))}


def printed(process):
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


def test_a_run_has_the_tables_patches_and_can_undo_them(tmp_path):
    body = """
from stepscope.capture import runtime
for number in range(12):
    step()
    if number in (5, 11):
        print(json.dumps(state()))
runtime.Runtime.active.close()
time.sleep(0.2)
print(json.dumps(state()))
step()
"""
    run = programs.record(tmp_path, TRAINING + CENSUS + body, fresh=True)
    in_window, watching, closed = printed(run.process)
    always = in_table(PatchScope.PROCESS, PatchScope.TORCH, PatchScope.RUN)
    assert as_in_table(watching["patched"]) == always
    assert as_in_table(in_window["patched"]) == always | in_table(PatchScope.WINDOW)
    assert (watching["handler"], watching["finders"], in_window["tracer"]) == ("_Gate", 1, True)
    (bare,) = printed(programs.plain(programs.write(tmp_path, f"{TRAINING}{CENSUS}step(); print(json.dumps(state()))")))
    assert closed == bare
    assert (watching["threads"], watching["callbacks"]) == (bare["threads"] + 1, bare["callbacks"] + 2)
    assert watching["descriptors"] == bare["descriptors"]
    assert run.kinds == "t" * 12


def test_a_profile_leaves_the_process_as_it_was(tmp_path):
    body = """
import stepscope
from stepscope.compat import mxnet, torch_profiler
step()
print(json.dumps(state()))
with stepscope.profile():
    step()
    print(json.dumps(state()))
with torch_profiler.profile():
    step()
mxnet.profiler.set_config(filename=__file__ + ".json")
mxnet.profiler.set_state("run")
mxnet.profiler.dump()
time.sleep(0.2)
print(json.dumps(state()))
"""
    before, during, after = printed(programs.plain(programs.write(tmp_path, TRAINING + CENSUS + body)))
    assert as_in_table(during["patched"]) == in_table(
        PatchScope.PROCESS, PatchScope.TORCH, PatchScope.PROFILE, PatchScope.WINDOW
    )
    assert after | {"threads": 0} == before | {"threads": 0} and before["patched"] == []  # reading starts threads


@pytest.mark.parametrize(
    ("call", "owners"),
    [
        ("register_at_fork", ["capture/runtime.py"]),
        ("start_new_thread", []),  # `signals.start_thread` looks it up by name
        ("register", ["capture/runtime.py"]),
        *[(call, []) for call in ("WeakSet", "WeakValueDictionary", "WeakKeyDictionary")],
    ],
)
def test_handlers_and_threads_have_one_owner_and_no_finalizer_is_python(call, owners):
    package = Path(stepscope.__file__).parent
    files = [*package.glob("capture/**/*.py"), *package.glob("compat/**/*.py")]
    callers = [
        str(file.relative_to(package))
        for file in files
        if any(isinstance(node, ast.Attribute) and node.attr == call for node in ast.walk(ast.parse(file.read_text())))
    ]
    assert callers == owners
