"""Lists what the user docs show. At a release: PYTHONPATH=tests python tests/released/surface.py"""

import argparse
import importlib
import inspect
import re
from pathlib import Path
from typing import get_args, get_origin

import stepscope
from reference.json_keys import RESULTS
from results import is_record, keys_of
from stepscope.cli.main import _parser
from stepscope.contract.warnings import DECLARED
from stepscope.diagnose.rules import RULES
from stepscope.store.schema import TABLES
from support import PAGES, ROOT

LIST = Path(__file__).with_name("surface.txt")
DROP_INS = ("torch_profiler", "xformers", "mxnet.profiler", "pyprof", "ray")
CALLBACKS = {"transformers": "StepscopeCallback", "lightning": "StepscopeProfiler"}
# Users are handed these, and never construct them.
HANDED_OUT = ("Profile", "Result", "Window", "Collector", "EventList", "FunctionEvent", "FunctionEventAvg")
# The docs show the members of these. Those of the drop-ins' classes are tested against the tools that they imitate.
WITH_MEMBERS = (stepscope.Profile, stepscope.Result, stepscope.profile, stepscope.task, stepscope.annotate)


def offered():
    """Everything that a program could use, as pairs of an owner and a name."""
    yield from python_names("stepscope", stepscope, stepscope.__all__)
    for name in (*DROP_INS, *CALLBACKS):
        module = importlib.import_module(f"stepscope.compat.{name}")
        yield from python_names(module.__name__, module, [CALLBACKS[name]] if name in CALLBACKS else module.__all__)
    (commands,) = [each for each in _parser()._actions if isinstance(each, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        for action in parser._actions:
            yield from ((f"command {command}", flag) for flag in action.option_strings)
            yield from ((f"command {command} {action.option_strings[-1]}", each) for each in action.choices or ())
    for command, kind in RESULTS.items():
        yield from json_keys(f"json {command}", kind)
    for name, table in TABLES.items():
        yield from ((f"table {name}", f"{column.name}={column.type}") for column in table.columns)
    yield from (("findings", kind) for kind in RULES)
    yield from (("warnings", code) for code in DECLARED)
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    yield from (("variables", name) for name in re.findall(r'"(STEPSCOPE_\w+)"', source))


def python_names(owner, module, names):
    for name in names:
        yield owner, name
        value = getattr(module, name)
        if not (callable(value) and value.__module__.startswith("stepscope")):
            continue
        if inspect.isclass(value) and issubclass(value, Exception):
            yield from ((f"{owner}.{name} is a", base.__name__) for base in value.__bases__)
            continue
        if name not in HANDED_OUT:
            yield from parameters(f"{owner}.{name}()", value)
        for member in dir(value) if value in WITH_MEMBERS else ():
            if not member.startswith("_") and not hasattr(dict, member):
                yield f"{owner}.{name}", member
                if inspect.isfunction(method := getattr(value, member)):
                    yield from parameters(f"{owner}.{name}.{member}()", method)


def parameters(owner, function):
    """`name@N` can be passed at position N, and `name?` can be left out."""
    for at, each in enumerate(each for each in inspect.signature(function).parameters.values() if each.name != "self"):
        position = f"@{at}" if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) else ""
        yield owner, each.name + position + ("" if each.default is each.empty else "?")


def json_keys(path, kind):
    if is_record(kind):
        for name, key in keys_of(kind).items():
            yield path, name
            yield from json_keys("json any.warnings" if name == "warnings" else f"{path}.{name}", key.type)
    for inner in () if is_record(kind) else get_args(kind):
        yield from json_keys(path + {list: "[]", dict: ".*"}.get(get_origin(kind), ""), inner)


def documented():
    manual = [page for page in PAGES if page.name not in ("architecture.md", "CONTRIBUTING.md", "CHANGELOG.md")]
    text = "".join(file.read_text() for file in (*manual, *(ROOT / "examples").glob("*.py")))
    words = set(re.findall(r"[\w*]+", text)) | set(re.findall(r"\w+", text.replace("-", "_")))
    shown = {(owner, name) for owner, name in offered() if "@" in name or _is_among(name, words)}
    return {(owner, name) for owner, name in shown if not owner.endswith("()") or owner[:-2].split(".")[-1] in words}


def _is_among(name, words):
    word = re.match(r"[\w*]+", name.replace("-", "_"))[0]
    return word in words or f"__{word}" in words  # A flag is also a keyword argument.


def promised():
    lines = (line.split(": ") for line in LIST.read_text().splitlines())
    return {(owner, name) for owner, names in lines for name in names.split()}


if __name__ == "__main__":
    by_owner = {}
    for owner, name in sorted(documented()):
        by_owner.setdefault(owner, []).append(name)
    LIST.write_text("".join(f"{owner}: {' '.join(names)}\n" for owner, names in by_owner.items()))
