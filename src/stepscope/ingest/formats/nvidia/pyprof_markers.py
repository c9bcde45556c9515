"""Reads PyProf's ranges, each the `str()` of a dict: a call's stack, its module, or its arguments."""

import ast
import re
import warnings
from typing import Any, NamedTuple

from stepscope.contract.criteria import INSTALLED_OR_GENERATED
from stepscope.contract.units import as_utf8
from stepscope.ingest.recording import Inputs, Site

_BEGINNINGS = ("{'traceMarker': ", "{'funcStack': ", "{'mod': ")
_CALLED = re.compile(r"\{'mod': '([^']*)', 'op': '([^']*)', ")
_FRAME = re.compile(r"(.*):(\d{1,9})", re.DOTALL)
_NOT_THE_USERS = re.compile(
    rf"{INSTALLED_OR_GENERATED}|/lib/python\d|/pyprof/nvtx/|^<(?!ipython|stdin|string)", re.IGNORECASE
)
_ARRAYS = ("tensor", "ndarray")
_TYPES = {"int": "Scalar", "float": "Scalar", "bool": "Scalar", "list": "ScalarList", "tuple": "ScalarList"}


class StackMarker(NamedTuple):
    frames: list[Site]  # outermost first


class ModuleMarker(NamedTuple):
    text: str


class CallMarker(NamedTuple):
    name: str
    inputs: Inputs | None  # None if they could not be read


def looks_like_one(text: str) -> bool:
    return text.startswith(_BEGINNINGS)


def parse(text: str) -> StackMarker | ModuleMarker | CallMarker | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # the parser warns of odd escapes
            marker = ast.literal_eval(text)
        if "traceMarker" in marker:
            return StackMarker([_site(frame) for frame in marker["traceMarker"]])
        if "strRepr" in marker:
            return ModuleMarker(f"{marker['mod']}({marker['strRepr']})")
        return CallMarker(f"{marker['mod']}.{marker['op']}", _inputs(marker["args"]))
    except (SyntaxError, ValueError, TypeError, KeyError, AttributeError, OverflowError, MemoryError, RecursionError):
        # PyProf writes a list as it prints, so one that holds `inf` or a slice is no literal.
        called = _CALLED.match(text)
        return CallMarker(f"{called[1]}.{called[2]}", None) if called else None


def _site(frame: str) -> Site:
    found = _FRAME.fullmatch(frame)
    file, line = (found[1], int(found[2])) if found else (frame, None)
    return Site(as_utf8(file), line, None, user=not _NOT_THE_USERS.search(file.replace("\\", "/")))


def _inputs(arguments: list[dict[str, Any]]) -> Inputs:
    shapes, types, values = [], [], []
    for argument in arguments:
        is_array = argument["type"] in _ARRAYS
        shapes.append([int(size) for size in argument["shape"]] if is_array else [])
        types.append(str(argument["dtype"]) if is_array else _TYPES.get(argument["type"], ""))
        value = argument.get("value")
        values.append({"keyword": argument["name"], "value": value} if argument.get("name") else value)
    return Inputs.encode(shapes, types, values)
