"""Lists the public surface, one promise a line: PYTHONPATH=tests python tests/released/surface.py"""

import argparse
import importlib
import inspect
import tempfile
from pathlib import Path

import torch

import stepscope
from bad_input import samples
from stepscope.capture.api.wrapping import Wrapping
from stepscope.cli.main import _parser
from stepscope.diagnose.rules import RULES
from stepscope.doctor.examination import examine
from stepscope.launch import folder
from stepscope.launch.triggering import _outcome
from stepscope.store import cache
from stepscope.store.schema import TABLES
from support import ROOT, stepscope_json

HERE = Path(__file__).resolve().parent
TABLE_COMMANDS = ("steps", "ops", "modules", "kernels", "lines", "device", "memory", "ranks", "whatif")
DROP_INS = ("torch_profiler", "xformers", "mxnet.profiler", "pyprof", "ray")
OF_DROP_INS = ("transformers.StepscopeCallback", "lightning.StepscopeProfiler")
MADE_BY_STEPSCOPE = (
    "Profile",
    "Result",
    "Window",
    "Collector",
    "EventList",
    "FunctionEvent",
    "FunctionEventAvg",
    "MXNetError",
)
# Their attributes are settings, which only stepscope reads.
OPAQUE = ("Operators", "DeviceOnly", "Stacks", "Memory", "Nsight", "ExecutionGraph", "cycle")
# The keys of these are the user's data.
KEYED_BY_DATA = ("variants",)


def parameters(name, function):
    for position, each in enumerate(
        each for each in inspect.signature(function).parameters.values() if each.name != "self"
    ):
        is_tuned = type(each.default) in (int, float) and each.default > 1  # so its value may change
        written = str(each.replace(annotation=each.empty, default=... if is_tuned else each.default))
        written = written.replace("Ellipsis", "...")
        is_positional = each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        yield f"{name}({written})" + f" at {position}" * is_positional


def members(name, owner):
    own = [each for each in owner.__mro__ if each.__module__.startswith("stepscope")]
    for member in {key for each in own for key in (*vars(each), *vars(each).get("__annotations__", ()))}:
        if member in ("__enter__", "__call__") or not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isfunction(method := getattr(owner, member, None)) and not member.startswith("_"):
                yield from parameters(f"{name}.{member}", method)


def python_names():
    for name in stepscope.__all__:
        value, whole = getattr(stepscope, name), f"stepscope.{name}"
        yield whole
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{whole} is a {base.__name__}" for base in value.__mro__[1:-3])
            continue
        if name not in MADE_BY_STEPSCOPE:
            yield from parameters(whole, value)
        if inspect.isclass(value) and name not in OPAQUE:
            yield from members(whole, value)
    yield from (f"stepscope.wrap().{name}" for name in ("undo", "__enter__") if hasattr(Wrapping, name))
    for module in DROP_INS:
        for name in _compat(module).__all__:
            yield (whole := f"stepscope.compat.{module}.{name}")
            value = getattr(_compat(module), name)
            if callable(value) and value.__module__.startswith("stepscope") and name not in MADE_BY_STEPSCOPE:
                yield from parameters(whole, value)
    for path in OF_DROP_INS:
        module, name = path.split(".")
        yield from parameters(f"stepscope.compat.{path}", getattr(_compat(module), name))


def _compat(module):
    return importlib.import_module(f"stepscope.compat.{module}")


def flags():
    (commands,) = [each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in (each for each in parser._actions if not isinstance(each, argparse._HelpAction)):
            for flag in action.option_strings or [action.metavar]:
                yield f"stepscope {command} {flag}"
                yield from (f"stepscope {command} {flag} {choice}" for choice in action.choices or ())


def keys(path, value):
    if isinstance(value, dict):
        for key, inner in value.items():
            named = f"{path}.{'NAME' if path.endswith(KEYED_BY_DATA) else key}"
            yield named
            yield from keys(named, inner)
    elif isinstance(value, list | tuple):
        # All warnings have one shape, and whether a timed result has any depends on the machine's load.
        for inner in value:
            yield from keys("json any .warnings[]" if path.endswith(" .warnings") else f"{path}[]", inner)


def json_keys():
    """As far as these sources bring them out."""
    ranks, generating = (stepscope.load(HERE / "format-1" / name) for name in ("two_ranks", "in_python"))
    on_a_gpu = stepscope.load(ROOT / "tests" / "fixtures" / "demo-on-h200")
    yield from keys("json summary ", generating.summary(peak="fp32=1T,bandwidth=1T"))
    for profile in (ranks, on_a_gpu):
        for command in ("summary", *TABLE_COMMANDS):
            yield from keys(f"json {command} ", getattr(profile, command)())
    yield from keys("json ops ", on_a_gpu.ops(by_shape=True))
    yield from keys("json kernels ", on_a_gpu.kernels(by_launch=True, limit=1))
    yield from keys("json whatif ", ranks.whatif(remove="phase=input", speedup="op=aten::mm:2"))
    for by in ("category", "block", "operator", "module", "annotation", "time"):
        yield from keys("json memory ", ranks.memory(by=by))
    yield from keys("json sql ", ranks.sql("SELECT 1 WHERE false"))
    yield from keys("json diff ", stepscope.diff(ranks, on_a_gpu, fail_above="5%"))
    weights = torch.ones(4, requires_grad=True)
    yield from keys(
        "json benchmark ", stepscope.benchmark(torch.sin, weights, reference=torch.sin, backward=True, repeats=5)
    )
    yield from keys("json peaks ", stepscope_json("peaks"))
    yield from keys("json doctor ", examine(["false"], {}))
    yield from keys("json diff ", stepscope.diff(on_a_gpu, on_a_gpu))
    yield from keys("json diff ", stepscope.diff(ranks, ranks))
    yield from keys("json trigger ", _outcome(HERE, 1, [{"state": "saved", "start": 1}]))
    with tempfile.TemporaryDirectory() as scratch:
        for kind in ("run", "snapshot", "ranks"):
            made = stepscope.load(samples.sample(kind, Path(scratch)))
            yield from keys("json summary ", made.summary(peak="fp32=1T,bandwidth=1T"))
            yield from keys("json memory ", made.memory())
            yield from keys("json ranks ", made.ranks())


def others():
    yield from (f"finding {rule.__module__.rpartition('.')[2]}" for rule in RULES)
    yield from (f"variable {name}" for name in (cache.FOLDER_VARIABLE, folder.PARENT_VARIABLE))


def columns():
    return (f"table {name}.{column.name} {column.type}" for name, table in TABLES.items() for column in table.columns)


def surface():
    return sorted({*python_names(), *flags(), *json_keys(), *columns(), *others()})


if __name__ == "__main__":
    print("\n".join(surface()))
