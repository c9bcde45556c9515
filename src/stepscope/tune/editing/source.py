"""The user's source files as syntax trees, and the way from a site in a running program to its place in them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import libcst as cst
from libcst import matchers as m
from libcst.metadata import MetadataWrapper, ParentNodeProvider, PositionProvider

from stepscope.contract.trials import ModelPart, Site
from stepscope.tune.editing.flags import Flag, flags_in
from stepscope.tune.editing.flow import Flow

Block = cst.IndentedBlock | cst.Module

_OPTION = m.Attribute(m.Name(m.MatchRegex("(?!self$).*")) | m.Attribute())
# These methods of a module return the module itself.
_CHAINED = m.OneOf(*map(m.Name, ("to", "cuda", "cpu", "eval", "train", "float", "double", "half", "requires_grad_")))


class SourceFile:
    def __init__(self, path: Path, content: bytes, sources: "Sources") -> None:
        self.path, self.content, self._sources = path, content, sources
        self.module = cst.parse_module(content)
        resolved = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._ranges, self._parents = resolved.resolve(PositionProvider), resolved.resolve(ParentNodeProvider)

    def find(self, pattern: m.BaseMatcherNode, within: cst.CSTNode | None = None) -> Sequence[cst.CSTNode]:
        return m.findall(within or self.module, pattern)

    def parent(self, node: cst.CSTNode) -> cst.CSTNode | None:
        return self._parents.get(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while outer := self.parent(node):
            yield (node := outer)

    def line(self, node: cst.CSTNode) -> int:
        return self._ranges[node].start.line

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def statement_of(self, node: cst.CSTNode) -> cst.BaseStatement:
        """Return the innermost statement around the node that has lines of its own."""
        around = (node, *self.ancestors(node))
        return next(
            each for each in around if isinstance(each, cst.BaseStatement) and isinstance(self.parent(each), Block)
        )

    def siblings(self, statement: cst.BaseStatement) -> Sequence[cst.BaseStatement]:
        block = self.parent(statement)
        assert isinstance(block, Block)
        return block.body

    def flag_in(self, expression: cst.CSTNode) -> tuple["SourceFile", Flag] | None:
        """Return the flag that an expression such as `args.workers` reads, with the file that defines it."""
        reads = (cst.ensure_type(each, cst.Attribute).attr.value for each in self.find(_OPTION, expression))
        return next(filter(None, map(self._sources.flags.get, reads)), None)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.content)

    def call_at(self, site: Site) -> cst.Call | None:
        return self._calls.get((site.end_line, site.end_byte))

    @cached_property
    def _calls(self) -> dict[tuple[int, int], cst.Call]:
        """Python counts a line's columns in bytes, and LibCST in characters."""
        lines, calls = self.module.code.replace("\r\n", "\n").replace("\r", "\n").split("\n"), {}
        for node, span in self._ranges.items():
            if isinstance(node, cst.Call):
                calls[span.end.line, len(lines[span.end.line - 1][: span.end.column].encode())] = node
        return calls


class Located(NamedTuple):
    """A call in the source."""

    file: SourceFile
    call: cst.Call


class Binding(NamedTuple):
    """An expression that names a module from the end of a statement on."""

    file: SourceFile
    statement: cst.BaseStatement
    name: str


class Sources:
    """The files that a patch can change: those of the user's, below the folder in which it will be applied."""

    def __init__(self, root: Path, command: Sequence[str] = ()) -> None:
        self.root, self._command = root.resolve(), command
        self.flags: dict[str, tuple[SourceFile, Flag]] = {}  # Of the files that have been looked at.
        self._files: dict[Path, SourceFile | None] = {}

    def file(self, name: str) -> SourceFile | None:
        path = Path(name).resolve()
        if path not in self._files:
            file = _parsed(path, self) if path.is_relative_to(self.root) and path.suffix == ".py" else None
            self._files[path] = file
            if file:
                self.flags |= {name: (file, flag) for name, flag in flags_in(file.module, self._command)}
        return self._files[path]

    def contents(self) -> dict[Path, bytes]:
        """Return what each file that has been looked at held then."""
        return {path: file.content for path, file in self._files.items() if file}

    def files(self, sites: Iterable[Site | None]) -> list[SourceFile]:
        found = (self.file(site.file) for site in sites if site)
        return list(dict.fromkeys(filter(None, found)))

    def call_at(self, site: Site | None) -> Located | None:
        file = self.file(site.file) if site else None
        call = file.call_at(site) if file and site else None
        return Located(file, call) if file and call else None

    def binding(self, made: Sequence[Site]) -> Binding | None:
        """Follow a module from its constructor, through `return` statements, to the name that it is given."""
        for site in made:
            if not (found := self.call_at(site)):
                return None
            file, value = found.file, _with_chained_calls(found)
            holder = file.parent(value)
            if not isinstance(holder, cst.Return):
                target = _target_of(file, value, holder)
                statement = file.statement_of(value)
                is_plain = isinstance(target, cst.Name | cst.Attribute) and isinstance(
                    statement, cst.SimpleStatementLine
                )
                return Binding(file, statement, file.code(target)) if target and is_plain else None
        return None

    def part_binding(self, model_made: Sequence[Site], part: ModelPart) -> Binding | None:
        """Name a part through its model if possible, since its own class may serve elsewhere too."""
        if not (model := self.binding(model_made)):
            return self.binding(part.made)
        steps = (f".{name}" if name.isidentifier() else f"[{name}]" for name in part.path.split(".") if name)
        is_spellable = all(name.isidentifier() or name.isdecimal() for name in part.path.split(".") if name)
        return model._replace(name=model.name + "".join(steps)) if is_spellable else None


def _parsed(path: Path, sources: Sources) -> SourceFile | None:
    """A file that would not be written back byte for byte is not edited."""
    try:
        file = SourceFile(path, path.read_bytes(), sources)
    except (OSError, SyntaxError, ValueError, RecursionError, cst.ParserSyntaxError):
        return None
    return file if file.module.bytes == file.content else None


def _with_chained_calls(found: Located) -> cst.CSTNode:
    value: cst.CSTNode = found.call
    while (method := found.file.parent(value)) and m.matches(method, m.Attribute(attr=_CHAINED)):
        if not isinstance(call := found.file.parent(method), cst.Call):
            break
        value = call
    return value


def _target_of(file: SourceFile, value: cst.CSTNode, holder: cst.CSTNode | None) -> cst.BaseExpression | None:
    if isinstance(holder, cst.Assign):
        return holder.targets[0].target
    if isinstance(holder, cst.AnnAssign):
        return holder.target
    if isinstance(holder, cst.Element) and isinstance(values := file.parent(holder), cst.Tuple):
        targets = _target_of(file, values, file.parent(values))
        if isinstance(targets, cst.Tuple) and len(targets.elements) == len(values.elements):
            return targets.elements[values.elements.index(holder)].value
    return None
