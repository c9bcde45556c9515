"""Mends one event that torch wrote as invalid JSON, or with values of an unexpected type."""

import json
import re
from typing import Any

import msgspec

from stepscope.importers.kineto.events import Args, Event, decode_event

# torch copies a label into the file as it is. The field that follows tells where the label ends.
_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*,\s*"(?:pid|tid|ts|cat|ph|dur|args)"\s*:)', re.DOTALL)
_NOT_FINITE = re.compile(r'(?<=":)\s*-?(?:inf|nan)\b')
_ARGS = re.compile(r',\s*"args"\s*:.*', re.DOTALL)
# Numbers stay text, which keeps every digit of a timestamp.
_parse = json.JSONDecoder(strict=False, parse_float=str, parse_constant=lambda _: None).decode


def repair(broken: bytes) -> Event | None:
    text = _NOT_FINITE.sub("null", broken.decode(errors="replace"))
    quoted = _NAME.sub(lambda name: name[1] + json.dumps(name[2])[1:-1] + name[3], text, count=1)
    for attempt in (text, quoted, _ARGS.sub("}", quoted)):
        try:
            event = _parse(attempt)
            return decode_event(msgspec.json.encode(_usable_fields(event)))
        except (ValueError, AttributeError):
            continue
    return None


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
