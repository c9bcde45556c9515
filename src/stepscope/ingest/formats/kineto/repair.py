"""Mends one event that torch wrote as invalid JSON, or with values of an unexpected type."""

import json
import re
from typing import Any

import msgspec

from stepscope.ingest.formats.kineto.events import Args, TraceEvent, decode_event

# torch copies a label into the file as it is. The field that follows tells where the label ends.
_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*,\s*"(?:pid|tid|ts|cat|ph|dur|args)"\s*:)', re.DOTALL)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_VALID_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_NOT_FINITE = re.compile(r'(?<=":)\s*-?(?:inf|nan)\b')
_ARGS = re.compile(r',\s*"args"\s*:.*', re.DOTALL)
_POSSIBLE_END = re.compile(r'\}(?=\s*(?:\]|,\s*\{\s*"(ph")?))')
_LONGEST_EVENT = 1 << 20
# Numbers stay text, which keeps every digit of a timestamp.
_parse = json.JSONDecoder(strict=False, parse_float=str, parse_constant=lambda _: None).decode


def end_of_broken_event(text: str, start: int, fault: int) -> int | None:
    """Find the first closing brace that balances the event's brackets or precedes another event, if there is one."""
    name = _NAME.search(text, start, fault + _LONGEST_EVENT)
    in_name = name is not None and name.start() <= fault <= name.end()
    position, depth = (name.end(), 1) if name and in_name else (start, 0)
    for end in _POSSIBLE_END.finditer(text, position):
        passed, position = text[position : end.end()], end.end()
        depth += passed.count("{") - passed.count("}")
        if position > fault and (depth <= 0 or end[1]):
            return position
    return None


def repair(broken: bytes) -> TraceEvent | None:
    """Decode an event as it is, then with its strings escaped, then without its arguments. Return None if all fail."""
    text = _NOT_FINITE.sub("null", broken.decode(errors="replace"))
    quoted = _NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text, count=1)
    for attempt in (text, _STRING.sub(_with_backslashes_escaped, quoted), _ARGS.sub("}", quoted)):
        try:
            event = _parse(attempt)
            return decode_event(msgspec.json.encode(_usable_fields(event))) if isinstance(event, dict) else None
        except ValueError:
            continue
    return None


def _with_backslashes_escaped(string: re.Match[str]) -> str:
    """Escape all of a string's backslashes if one of them escapes nothing, as in a Windows path."""
    return json.dumps(string[0][1:-1]) if "\\" in _VALID_ESCAPE.sub("", string[0]) else string[0]


def _usable_fields(event: dict[str, Any]) -> dict[str, Any]:
    args = event.pop("args", None)
    fields = {key: value for key, value in event.items() if value is not None}
    if isinstance(args, dict):
        fields["args"] = {key: value for key, value in args.items() if _is_usable_argument(key, value)}
    return fields


def _is_usable_argument(key: str, value: Any) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode({key: value}), type=Args, strict=False)
    except ValueError:
        return False
    return True
