"""Rewrites one event at which the scanner stopped: it is unusual, has values of the wrong type, or is invalid JSON."""

import contextlib
import json
import re
from decimal import ROUND_HALF_EVEN, Context, Decimal
from typing import Annotated, Any

import msgspec
from msgspec import Raw

from stepscope.ingest.formats.chrome_trace import LARGEST_MICROSECONDS
from stepscope.ingest.formats.kineto.events import ARGUMENT_FIELDS, EVENT_FIELDS
from stepscope.ingest.formats.kineto.scanner import Kind

_TYPES = {
    Kind.STRING: str,
    Kind.STRING_OR_INTEGER: int | str | None,
    Kind.ADDRESS: int,
    Kind.INTEGER: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)],
}
_DECODERS = {kind: msgspec.json.Decoder(type, strict=False).decode for kind, type in _TYPES.items()}
_NANOSECOND, _EXACT = Decimal("0.001"), Context(30, ROUND_HALF_EVEN)  # The program may have set its own context.
_decode_object = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_decimal = msgspec.json.Decoder(Decimal).decode
_OF_EVENTS, _OF_ARGUMENTS = ({field.key: field.kind for field in each} for each in (EVENT_FIELDS, ARGUMENT_FIELDS))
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


def usual_form(event: bytes) -> bytes:
    """Write an event as the scanner takes it. Raise ValueError for invalid JSON, or a value of the wrong type."""
    return _encode(_usual_fields(event, _OF_EVENTS)).decode(errors="replace").encode()


def repair(broken: bytes) -> bytes | None:
    """Try an event as it is, then with its strings escaped, then without its arguments. Return None if all fail."""
    text = _NOT_FINITE.sub("null", broken.decode(errors="replace"))
    quoted = _NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text, count=1)
    for attempt in (text, _STRING.sub(_with_backslashes_escaped, quoted), _ARGS.sub("}", quoted)):
        try:
            event = _parse(attempt)
            return usual_form(_encode(_usable_fields(event))) if isinstance(event, dict) else None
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
        _usual_fields(_encode({key: value}), _OF_ARGUMENTS)
    except ValueError:
        return False
    return True


def _usual_fields(text: bytes | Raw, kinds: dict[str, Kind]) -> dict[str, Any]:
    values = {key: _usual_value(kinds[key], value) for key, value in _decode_object(text).items() if key in kinds}
    return {key: value for key, value in values.items() if value is not None}


def _usual_value(kind: Kind, value: Raw) -> Any:
    if decode := _DECODERS.get(kind):
        return decode(value)
    if kind is Kind.TIME:
        return _usual_time(value)
    if kind is Kind.OBJECT:
        return _usual_fields(value, _OF_ARGUMENTS)
    return value if kind is Kind.ANY else None


def _usual_time(value: Raw) -> Decimal | None:
    """An event whose time is left out is counted as having none."""
    with contextlib.suppress(ValueError, ArithmeticError):
        time = _decode_decimal(value)
        if time.copy_abs() < LARGEST_MICROSECONDS:
            return time.quantize(_NANOSECOND, context=_EXACT)
    return None
