"""The keys of each result, from its declared type."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from reference import markdown
from results import is_record, keys_of
from stepscope.analyses.compile.overview import CompileResult
from stepscope.analyses.device import DeviceResult
from stepscope.analyses.diff.comparison import DiffResult
from stepscope.analyses.hangs import HangResult
from stepscope.analyses.kernels import KernelsResult
from stepscope.analyses.lines import LinesResult
from stepscope.analyses.live.frame import TopResult
from stepscope.analyses.memory.history import MemoryRow
from stepscope.analyses.memory.usage import MemoryResult
from stepscope.analyses.module_groups import ModuleGroupRow
from stepscope.analyses.modules import ModuleRow, ModulesResult
from stepscope.analyses.operators import OpsResult
from stepscope.analyses.ranks.comparison import RanksResult
from stepscope.analyses.sql import SqlResult
from stepscope.analyses.steps import StepsResult
from stepscope.analyses.tuning import Tuning
from stepscope.benchmarking.result import BenchmarkData
from stepscope.contract.results import TableResult
from stepscope.diagnose.summary import Summary
from stepscope.diagnose.whatif.prediction import WhatifResult
from stepscope.doctor.result import DoctorResult
from stepscope.launch.triggering import TriggerResult
from stepscope.peaks.listing import PeaksResult

RESULTS = {
    "summary": Summary,
    "tune": Tuning,
    "steps": StepsResult,
    "ops": OpsResult,
    "modules": ModulesResult[ModuleRow | ModuleGroupRow],
    "kernels": KernelsResult,
    "lines": LinesResult,
    "device": DeviceResult,
    "memory": MemoryResult[MemoryRow],
    "compile": CompileResult,
    "ranks": RanksResult,
    "hang": HangResult,
    "whatif": WhatifResult,
    "diff": DiffResult,
    "sql": SqlResult,
    "top": TopResult,
    "trigger": TriggerResult,
    "doctor": DoctorResult,
    "peaks": PeaksResult,
    "benchmark": BenchmarkData,
}
_WORDS = {int: "integer", float: "number", str: "text", bool: "boolean", type(None): "null", Any: "any", object: "any"}
_OF_EVERY_TABLE = {name: key for name, key in keys_of(TableResult).items() if name != "rows"}


def records_in(kind):
    """The TypedDicts that a type is, or that its lists and unions hold."""
    return [kind] if is_record(kind) else [each for inner in get_args(kind) for each in records_in(inner)]


def page():
    sections, described = [], set()

    def describe(heading, kind):
        keys = {name: key for name, key in keys_of(kind).items() if key != _OF_EVERY_TABLE.get(name)}
        sections.append(f"{heading}\n\n{(get_origin(kind) or kind).__doc__}\n\n{_keys_table(keys)}")
        describe_inner(keys)

    def describe_inner(keys):
        for inner in (each for key in keys.values() for each in records_in(key.type)):
            if inner not in described:
                described.add(inner)
                describe(f"### {inner.__name__}", inner)

    describe_inner(_OF_EVERY_TABLE)
    for command, kind in RESULTS.items():
        describe(f"## {command}", kind)
    introduction = (
        "These are the keys of `--format json`, and of the results in Python. A key that ends in `_ns` is a time in "
        "nanoseconds, and an unknown value is null. Every result has `warnings`, and one with `rows` has the other "
        "keys of this table too."
    )
    return markdown.page("JSON", introduction, _keys_table(_OF_EVERY_TABLE), *sections)


def _keys_table(keys):
    rows = [
        (f"`{name}`", _in_words(key.type) + ("" if key.is_required else ", if present"), key.meaning)
        for name, key in keys.items()
    ]
    return markdown.table(("Key", "Type", "Meaning"), rows)


def _in_words(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if is_record(kind):
        return f"[{kind.__name__}](#{kind.__name__.lower()})"
    if origin is Annotated:
        return _in_words(arguments[0])
    if origin in (Union, types.UnionType):
        return " or ".join(map(_in_words, arguments))
    if origin is Literal:
        return " or ".join(f"`{each}`" for each in arguments)
    if origin in (list, tuple):
        return f"list of {_in_words(arguments[0])}"
    return f"{_in_words(arguments[1])} by name" if origin is dict else _WORDS[kind]
