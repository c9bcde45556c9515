"""Compares a result with its declared type, and lists a type's keys for the reference page."""

import types
import typing
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, TypeVar, Union, get_args, get_origin


class Key(NamedTuple):
    type: object
    meaning: str | None
    is_required: bool


def is_record(kind):
    return typing.is_typeddict(get_origin(kind) or kind)


@cache
def keys_of(kind):
    """The keys of a TypedDict, with the arguments of generic ones filled in."""
    plain = get_origin(kind) or kind
    given = dict(zip(getattr(plain, "__parameters__", ()), get_args(kind), strict=False))
    inherited = {}
    for base in filter(is_record, getattr(plain, "__orig_bases__", ())):
        inherited |= keys_of(_filled(base, given))
    keys = {}
    for name, hint in typing.get_type_hints(plain, include_extras=True).items():
        hint, meaning, is_required = _filled(hint, given), None, name in plain.__required_keys__
        while get_origin(hint) in (Annotated, NotRequired):
            is_required &= get_origin(hint) is not NotRequired
            meaning = meaning or getattr(hint, "__metadata__", [None])[-1]
            hint = get_args(hint)[0]
        is_open = isinstance(hint, TypeVar) or (get_origin(hint) and getattr(hint, "__parameters__", ()))
        keys[name] = inherited[name] if is_open and name in inherited else Key(hint, meaning, is_required)
    return keys


def _filled(hint, given):
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    parameters = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    return hint[tuple(given.get(each, each) for each in parameters)] if parameters else hint


def mismatches(value, kind, path=""):
    """Every key that is missing or undeclared, and every value of another type than the declared one."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (Any, object):
        return []
    if origin is Annotated:
        return mismatches(value, arguments[0], path)
    if origin in (Union, types.UnionType):
        return min((mismatches(value, each, path) for each in arguments), key=lambda found: _distance(found, path))
    if is_record(kind) and isinstance(value, dict):
        keys = keys_of(kind)
        found = [f"{path}.{name} is not declared" for name in value if name not in keys]
        found += [f"{path}.{name} is missing" for name, key in keys.items() if key.is_required and name not in value]
        inner = (mismatches(value[name], key.type, f"{path}.{name}") for name, key in keys.items() if name in value)
        return found + _joined(inner)
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(value)
        return _joined(mismatches(each, its, f"{path}[]") for each, its in zip(value, kinds, strict=True))
    if origin is dict and isinstance(value, dict):
        return _joined(mismatches(each, arguments[1], f"{path}.*") for each in value.values())
    if origin is Literal:
        fits = value in arguments
    else:
        plain = {float: (int, float), None: type(None)}.get(kind, getattr(kind, "__supertype__", kind))
        fits = not origin and not is_record(kind) and isinstance(value, plain)
        fits &= kind is bool or not isinstance(value, bool)
    return [] if fits else [f"{path} is {type(value).__name__}, not {getattr(kind, '__name__', kind)}"]


def _distance(found, path):
    """A value is taken for the member of a union that it has the outer shape of."""
    return any(each.startswith(f"{path} is ") for each in found), len(found)


def _joined(lists):
    return list(dict.fromkeys(each for found in lists for each in found))
