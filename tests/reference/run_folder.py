"""The page of the run folder's format, from its layout and the types that its files are decoded with.

A key without a meaning fails here, and so does a row whose meaning names too few or too many fields. A class among the
metadata of `Annotated` describes a value that is decoded more loosely, such as the enumeration behind an integer.
"""

import enum
import inspect
import re
import types
import typing
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, Union, get_args, get_origin

import msgspec
import numpy as np

from reference import markdown
from reference.docstrings import after_summary, whole
from stepscope.contract import layout
from stepscope.contract.run_folder import Ending, ManifestKeys
from stepscope.ingest.folded_log import FoldedLog
from stepscope.ingest.formats.run import records, ring
from stepscope.ingest.formats.run.tensor_memory import Census
from stepscope.launch import liveness
from stepscope.launch.hangs.evidence import Evidence
from stepscope.launch.log_tails import TailLine
from stepscope.launch.machine.readings import Reading
from stepscope.peaks.measuring import MeasuredPeak
from stepscope.store.schema import STEP_KINDS, TABLES

_WORDS = {
    int: ("integer", "integers"),
    float: ("number", "numbers"),
    str: ("text", "texts"),
    bool: ("boolean", "booleans"),
    type(None): ("null", "nulls"),
    Any: ("any", "values"),
}


class Field(NamedTuple):
    hint: object
    is_required: bool = True
    default: object = None


def page():
    describe = _Describer()
    manifest = fields_of(ManifestKeys) | fields_of(records.Manifest)
    log = fields_of(records.LogLine) | {"progress": fields_of(TailLine)["progress"]}
    text = markdown.page(
        "The run folder",
        f"This page specifies version {layout.FORMAT_VERSION} of the folder that a recording writes. "
        "A *launcher* is a `stepscope run` process, a *row* is a JSON list of fixed fields, "
        "and positions count from 0.",
        after_summary(layout),
        "## The files",
        _paths("In the run folder", layout.CONTENTS),
        _paths(f"In `{layout.PROCESSES}/HOST-PID/`", layout.PROCESS_CONTENTS),
        "## A run that is still going",
        after_summary(liveness),
        describe.file("run.json", ManifestKeys, manifest),
        describe.file("ending.json", Ending),
        describe.file("peaks.json", MeasuredPeak),
        describe.file("watch.jsonl", records.LogLine, log),
        "## watch-N.jsonl",
        f"Once `{layout.LOG}` is full, it gets only the lists {_listed(sorted(layout.LASTING_LISTS))}. "
        "The others go on in segments of the same form, which are numbered from 1.",
        describe.file("folded.json", FoldedLog, note=f"A kind of step is its position in {_listed(STEP_KINDS)}."),
        describe.file("window-N.python.json", records.PythonTrace),
        describe.file("window-N.inspection.json", records.InspectionFile),
        describe.list_file("window-N.costs.json", records.GivenCosts),
        describe.file("window-N.memory.json and out-of-memory.json", Census),
        describe.file("ring-N.bin", ring.RingHeader),
        _ring_entries(),
        describe.file("hangs/N/HOST-PID.json", Evidence),
        describe.file("machines/HOST-PID.jsonl", Reading),
    )
    anchors = [_anchor(heading) for heading in re.findall(r"(?m)^#+ (.*)", text)]
    assert len(anchors) == len(set(anchors)), "two headings have one anchor"
    return re.sub(r"the table `(\w+)`", _link_to_table, text)


def fields_of(kind):
    """The keys of a Struct or a TypedDict, or the fields of a NamedTuple."""
    hints = typing.get_type_hints(kind, include_extras=True)
    if issubclass(kind, msgspec.Struct):
        return {
            each.name: Field(hints[each.name], each.required, each.default) for each in msgspec.structs.fields(kind)
        }
    required = kind.__required_keys__ if typing.is_typeddict(kind) else hints.keys() - kind._field_defaults.keys()
    return {name: Field(hint, name in required) for name, hint in hints.items()}


class _Describer:
    """Describes a file, and then each kind of record in it, under the path of keys at which that was first met."""

    def __init__(self):
        self._paths, self._waiting = {}, []

    def file(self, heading, kind, fields=None, note=""):
        return self._with_inner(f"## {heading}", f"{whole(kind)} {note}", self._keys(fields or fields_of(kind), ""))

    def list_file(self, heading, hint):
        kind, (meaning,) = _split(hint)
        return self._with_inner(f"## {heading}", meaning, self._positions(_elements(get_args(kind)[0]), heading))

    def _with_inner(self, *parts):
        parts = list(parts)
        while self._waiting:
            parts += self._section(*self._waiting.pop(0))
        return "\n\n".join(part.strip() for part in parts if part)

    def _section(self, kind, path, is_object):
        heading = f"### `{path}`"
        if get_origin(kind) is tuple:
            return heading, self._positions(_elements(kind), path)
        if issubclass(kind, enum.Enum):
            return f"### {path}", whole(kind), _codes(kind)
        if table := re.search(r"columns of the table `(\w+)`", whole(kind)):
            return heading, whole(kind), _columns(kind, table[1])
        return heading, whole(kind), (self._keys if is_object else self._positions)(fields_of(kind), path)

    def _keys(self, fields, path):
        are_all_optional = not any(field.is_required for field in fields.values())
        rows = []
        for name, field in fields.items():
            words, meaning = self._cells(field.hint, f"{path}.{name}".lstrip("."))
            if field.default and field.default is not msgspec.NODEFAULT:
                words += f", `{field.default}` if missing"
            elif not (field.is_required or are_all_optional):
                words += ", if present"
            rows.append((f"`{name}`", words, meaning))
        return "Any key may be missing.\n\n" * are_all_optional + markdown.table(("Key", "Type", "Meaning"), rows)

    def _positions(self, fields, path):
        rows = [
            (f"{at}, `{name}`" if name != at else str(at), *self._cells(field.hint, f"{path}.{name}"))
            for at, (name, field) in enumerate(fields.items())
        ]
        return markdown.table(("Position", "Type", "Meaning"), rows) + "\n" + _may_end(fields)

    def _cells(self, hint, path):
        _, metadata = _split(hint)
        assert any(isinstance(each, str) for each in metadata), f"{path} has no meaning"
        inner = [each for part in _parts(hint) for each in _split(part)[1] if isinstance(each, str)]
        own = [each for each in metadata if isinstance(each, str)][-1]
        meaning = ". ".join(dict.fromkeys([own, *inner]))
        named = {len(names.split(",")) for names in re.findall(r"`\[(.*?)\]`", meaning)}
        for kind, _ in map(_split, _parts(hint)):
            if _is_row(kind) and not _explains_itself(kind):
                assert len(get_args(kind)) in named, f"the meaning of {path} does not name the fields of its rows"
        return self._words(hint, path), meaning

    def _words(self, hint, path, is_plural=False):
        kind, metadata = _split(hint)
        kind, is_described = next(((each, True) for each in metadata if isinstance(each, type)), (kind, False))
        origin, arguments, ending = get_origin(kind), get_args(kind), "s" * is_plural
        if origin in (Union, types.UnionType):
            return " or ".join(self._words(each, path, is_plural) for each in arguments)
        if origin is Literal:
            return _listed(arguments, "or")
        if _is_row(kind):
            if _explains_itself(kind):
                return self._link(f"row{ending}", kind, path)
            inner = dict.fromkeys(each for each, _ in map(_split, arguments) if _explains_itself(each))
            return " of ".join([f"row{ending}", *(self._link("rows", each, path) for each in inner)])
        if origin in (list, tuple):
            return f"list{ending} of {self._words(arguments[0], path, True)}"
        if origin is dict:
            return f"object{ending} of {self._words(arguments[1], path, True)}"
        if kind in _WORDS:
            return _WORDS[kind][is_plural]
        if issubclass(kind, enum.Enum):
            return self._link(f"code{ending}", kind, _title_of_codes(kind))
        is_object = is_described or not issubclass(kind, tuple)
        return self._link(("object" if is_object else "row") + ending, kind, path, is_object)

    def _link(self, words, kind, path, is_object=False):
        if kind not in self._paths:
            self._paths[kind] = path
            self._waiting.append((kind, path, is_object))
        return f"[{words}](#{_anchor(self._paths[kind])})"


def _split(hint):
    """A type, and the metadata of its `Annotated`."""
    if get_origin(hint) in (Required, NotRequired):
        return _split(get_args(hint)[0])
    return (get_args(hint)[0], hint.__metadata__) if get_origin(hint) is Annotated else (hint, ())


def _parts(hint):
    """A type and those inside it, down to the records and rows that get a table of their own."""
    kind, _ = _split(hint)
    inner = () if _explains_itself(kind) or get_origin(kind) is Literal else get_args(kind)
    return [hint, *(part for each in inner for part in _parts(each))]


def _is_row(kind):
    return get_origin(kind) is tuple and ... not in get_args(kind)


def _explains_itself(kind):
    return _is_row(kind) and all(any(isinstance(each, str) for each in _split(its)[1]) for its in get_args(kind))


def _elements(row):
    return dict(enumerate(map(Field, get_args(row))))


def _may_end(fields):
    required = [name for name, field in fields.items() if field.is_required]
    return f"A row may end after `{required[-1]}`." if len(required) < len(fields) else ""


def _columns(kind, table):
    fields = fields_of(kind)
    unknown = fields.keys() - {column.name for column in TABLES[table].columns}
    assert not unknown, f"{unknown} have no meaning in the table {table}"
    if not issubclass(kind, tuple):
        return f"The keys are {_listed(fields)}."
    return f"Their order is {_listed(fields)}. {_may_end(fields)}"


def _title_of_codes(kind):
    return re.sub(r"(?<=.)(?=[A-Z])", " ", kind.__name__).capitalize() + " codes"


def _codes(kind):
    """Each member's meaning is the comment on its line. Categories of memory are explained on another page."""
    if kind is layout.Category:
        return markdown.table(("Code", "Category"), [(str(each.value), f"`{each.name.lower()}`") for each in kind])
    comments = dict(re.findall(r"(?m)^ +(\w+) = \d+  # (.+)", inspect.getsource(kind)))
    return markdown.table(("Code", "Meaning"), [(str(each.value), comments[each.name]) for each in kind])


def _ring_entries():
    rows = [(f"`{name}`", np.dtype(kind).name, meaning) for name, kind, meaning in ring.ENTRY_FIELDS]
    table = markdown.table(("Field", "Type", "Meaning"), rows)
    return (
        f"### The entries\n\nEach has {layout.RING_ENTRY.size} bytes, and is little-endian.\n\n{table}\n"
        f"These are the codes of `kind`.\n\n{_codes(layout.RingKind)}"
    )


def _paths(title, contents):
    return markdown.table((title, "Holds"), [(f"`{path}`", meaning) for path, meaning in contents.items()])


def _link_to_table(found):
    assert found[1] in TABLES, f"there is no table {found[1]}"
    return f"the table [`{found[1]}`](tables.md#{found[1]})"


def _listed(names, conjunction="and"):
    *most, last = (f"`{name}`" for name in names)
    return f"{', '.join(most)} {conjunction} {last}"


def _anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
