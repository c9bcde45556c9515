"""Edits to the user's source. Each names nodes of the original tree, so any number of them can be applied together."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import libcst as cst
from libcst import matchers as m

from stepscope.contract.trials import Scalar
from stepscope.tune.editing.source import Binding, Block, Located, SourceFile

_IMPORT = m.SimpleStatementLine([m.Import() | m.ImportFrom(), m.ZeroOrMore()])
_TIGHT_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


@dataclass(frozen=True)
class Edit:
    file: SourceFile
    node: cst.CSTNode
    imports: tuple[str, ...] = ()
    others: tuple["Edit", ...] = ()  # Those that go with it.


@dataclass(frozen=True, kw_only=True)
class Rewrite(Edit):
    rewrite: Callable[[Any], cst.CSTNode]


@dataclass(frozen=True, kw_only=True)
class Insert(Edit):
    code: str
    is_before: bool = False


@dataclass(frozen=True, kw_only=True)
class Wrap(Edit):
    """Puts the statements from `node` to `last` into a `with` block."""

    last: cst.CSTNode
    context: str


@dataclass(frozen=True, kw_only=True)
class Splice(Edit):
    """Replaces a statement by any number of others."""

    replace: Callable[[Any], Sequence[cst.BaseStatement]]


def literal(value: Scalar) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)


def set_arguments(at: Located | None, values: Mapping[str, str | None], parameters: Sequence[str] = ()) -> Edit | None:
    """Give a call these arguments, which are code. None removes one. `parameters` name those given by position."""
    if at is None:
        return None
    direct, of_flags = dict(values), []
    for name, code in values.items():
        present = argument_of(at.call, name, parameters)
        if present and (found := at.file.flag_in(present.value)):
            file, flag = found
            is_constant = code is not None and m.matches(cst.parse_expression(code), m.Integer() | m.Name())
            if not (flag.default and code and is_constant and isinstance(present.value, cst.Attribute)):
                return None
            of_flags.append(replace_node(file, flag.default, code))
            del direct[name]

    def rewrite(call: cst.Call) -> cst.Call:
        for name, code in direct.items():
            call = _with_argument(call, name, code, parameters)
        return call

    return Rewrite(at.file, at.call, rewrite=rewrite, others=tuple(of_flags))


def argument_of(call: cst.Call, name: str, parameters: Sequence[str] = ()) -> cst.Arg | None:
    positional = takewhile(lambda each: not (each.keyword or each.star), call.args)
    by_position = (each for each, parameter in zip(positional, parameters, strict=False) if parameter == name)
    return next(chain(by_position, (each for each in call.args if each.keyword and each.keyword.value == name)), None)


def call_method(binding: Binding | None, call: str) -> Edit | None:
    """Call a method of a module as soon as it has its name."""
    imports = ("torch",) if "torch." in call else ()
    return binding and Insert(binding.file, binding.statement, imports, code=f"{binding.name}.{call}")


def after_imports(file: SourceFile | None, code: str, *imports: str) -> Edit | None:
    """Add statements to the start of a program, after the group of imports that has torch's."""
    last = _last_import(file.module) if file else None
    return Insert(file, last, imports, code=code) if file and last else None


def remove_call(at: Located | None) -> Edit | None:
    """Remove a call that is a statement, with the `if` around it where that serves nothing else."""
    if at is None or not isinstance(expression := at.file.parent(at.call), cst.Expr):
        return None
    file, line = at.file, at.file.parent(expression)
    guards = [each.test for each in file.ancestors(at.call) if isinstance(each, cst.If)]
    if any(file.flag_in(each) for each in (*guards[:1], *at.call.args)):  # The flag is the way to turn it off.
        return None
    assert isinstance(line, cst.SimpleStatementLine | cst.SimpleStatementSuite)
    block = line if isinstance(line, cst.SimpleStatementSuite) else file.parent(line)
    owner = file.parent(block) if block else None
    is_alone = len(line.body) == 1 and isinstance(block, Block | cst.SimpleStatementSuite) and len(block.body) == 1
    if is_alone and isinstance(owner, cst.If) and not owner.orelse and isinstance(file.parent(owner), Block):
        has_effects = file.find(m.Call() | m.NamedExpr(), owner.test)
        if not has_effects:
            return Splice(file, owner, replace=lambda _: [])
    if len(line.body) == 1 and isinstance(line, cst.SimpleStatementLine):
        return Splice(file, line, replace=lambda _: [])
    return Rewrite(file, expression, rewrite=lambda old: cst.Pass(old.semicolon))


def replace_node(file: SourceFile, node: cst.CSTNode, code: str, *imports: str) -> Edit:
    return Rewrite(file, node, imports, rewrite=lambda _: cst.parse_expression(code))


def with_method(value: cst.BaseExpression, method: str) -> cst.Call:
    is_atom = isinstance(value, cst.Name | cst.Attribute | cst.Subscript | cst.Call) or value.lpar
    atom = value if is_atom else value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return cst.Call(cst.Attribute(atom, cst.Name(method)))


def applied(edits: Iterable[Edit]) -> dict[Path, bytes]:
    """Return the new content of each file that the edits change."""
    by_file: dict[SourceFile, list[Edit]] = defaultdict(list)
    for edit in (each for first in edits for each in (first, *first.others)):
        by_file[edit.file].append(edit)
    contents = {}
    for file, its_edits in by_file.items():
        module = _without_newly_unused_imports(file.module, file.module.visit(_Editor(its_edits)))
        for name in dict.fromkeys(chain.from_iterable(edit.imports for edit in its_edits)):
            module = _with_import(module, name)
        if module.bytes != file.content:
            contents[file.path] = module.bytes
    return contents


class _Editor(cst.CSTTransformer):
    def __init__(self, edits: Sequence[Edit]) -> None:
        self._edits: dict[cst.CSTNode, list[Edit]] = defaultdict(list)
        for edit in edits:
            self._edits[edit.node].append(edit)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        for edit in self._edits.get(original_node, ()):
            if isinstance(edit, Rewrite):
                updated_node = edit.rewrite(updated_node)
        if isinstance(original_node, Block) and any(each in self._edits for each in original_node.body):
            return updated_node.with_changes(body=self._statements(original_node.body, updated_node.body))
        return updated_node

    def _statements(self, originals: Sequence[Any], updated: Sequence[Any]) -> list[Any]:
        """Each statement has a slot for what it becomes, so that later edits still find it by its place."""
        slots = [[each] for each in updated]
        edits = [(place, edit) for place, each in enumerate(originals) for edit in self._edits.get(each, ())]
        for place, splice in {place: edit for place, edit in edits if isinstance(edit, Splice)}.items():
            slots[place] = list(splice.replace(updated[place]))
            if not slots[place]:
                _hand_on_leading_lines(updated[place], slots[place + 1 :])
        spans = {(place, originals.index(edit.last), edit.context) for place, edit in edits if isinstance(edit, Wrap)}
        for first, last, context in sorted(spans, key=lambda span: (span[1] - span[0], span)):
            if inner := list(chain.from_iterable(slots[first : last + 1])):
                slots[first : last + 1] = [[self._with_block(context, inner)], *([] for _ in range(last - first))]
        for place, code, is_before in dict.fromkeys(
            (at, e.code, e.is_before) for at, e in edits if isinstance(e, Insert)
        ):
            new: list[Any] = list(cst.parse_module(code).body)
            if m.matches(slots[place][-1] if slots[place] else originals[place], _IMPORT):
                blank_lines = 2 if isinstance(new[0], cst.ClassDef) else 1
                new[0] = new[0].with_changes(leading_lines=[cst.EmptyLine(indent=False)] * blank_lines)
            slots[place] = [*new, *slots[place]] if is_before else [*slots[place], *new]
        return list(chain.from_iterable(slots))

    @staticmethod
    def _with_block(context: str, inner: list[Any]) -> cst.With:
        body = cst.IndentedBlock([inner[0].with_changes(leading_lines=[]), *inner[1:]])
        return cst.With([cst.WithItem(cst.parse_expression(context))], body, leading_lines=inner[0].leading_lines)


def _hand_on_leading_lines(removed: Any, later: list[list[Any]]) -> None:
    """The blank lines and comments above a removed statement may be about what follows it."""
    if (following := next(filter(None, later), None)) and not following[0].leading_lines:
        following[0] = following[0].with_changes(leading_lines=removed.leading_lines)


def _with_argument(call: cst.Call, name: str, code: str | None, parameters: Sequence[str]) -> cst.Call:
    arguments, present = list(call.args), argument_of(call, name, parameters)
    unpacked = next((each for each in reversed(arguments) if each.star == "**"), None)
    if present and (code is not None or not present.keyword):
        arguments[arguments.index(present)] = present.with_changes(value=cst.parse_expression(code or "None"))
    elif present:
        place = arguments.index(present)
        del arguments[place]
        if arguments and place == len(arguments):
            arguments[-1] = _ending_like(arguments[-1], present)
    elif code is not None and unpacked:
        # The mapping may hold the name under other flags, and a second value would then raise.
        elements = (
            unpacked.value.elements
            if isinstance(unpacked.value, cst.Dict)
            else [cst.StarredDictElement(unpacked.value)]
        )
        merged = cst.Dict([*elements, cst.DictElement(cst.SimpleString(f'"{name}"'), cst.parse_expression(code))])
        arguments[arguments.index(unpacked)] = unpacked.with_changes(value=merged)
    elif code is not None:
        new = cst.Arg(cst.parse_expression(code), cst.Name(name), _TIGHT_EQUALS)
        arguments = [*arguments[:-1], *_followed_by(call, new)] if arguments else [new]
    return call.with_changes(args=arguments)


def _followed_by(call: cst.Call, new: cst.Arg) -> list[cst.Arg]:
    """Return the call's last argument and a new one, set apart as the earlier ones are. A comment stays in its line."""
    last = call.args[-1]
    if isinstance(last.value, cst.GeneratorExp) and not last.value.lpar:
        last = last.with_deep_changes(last.value, lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    before = call.args[-2].comma if len(call.args) > 1 else None
    gap = before.whitespace_after if isinstance(before, cst.Comma) else cst.SimpleWhitespace(" ")
    new = _ending_like(new, last)
    if isinstance(gap, cst.ParenthesizedWhitespace):
        ending = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else last.whitespace_after_arg
        comment = ending.first_line if isinstance(ending, cst.ParenthesizedWhitespace) else cst.TrailingWhitespace()
        gap = gap.with_changes(first_line=comment, empty_lines=[])
        if comment.comment:
            new = new.with_deep_changes(ending, first_line=cst.TrailingWhitespace())
    return [
        last.with_changes(comma=cst.Comma(whitespace_after=gap), whitespace_after_arg=cst.SimpleWhitespace("")),
        new,
    ]


def _ending_like(argument: cst.Arg, last: cst.Arg) -> cst.Arg:
    return argument.with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)


def _last_import(module: cst.Module) -> cst.BaseStatement | None:
    imports = [place for place, each in enumerate(module.body) if m.matches(each, _IMPORT)]
    of_torch = [place for place in imports if m.findall(module.body[place], m.Name("torch"))]
    if not imports:
        return None
    return list(takewhile(lambda each: m.matches(each, _IMPORT), module.body[(of_torch or imports)[0] :]))[-1]


def _with_import(module: cst.Module, name: str) -> cst.Module:
    """Import the standard library's modules first, and torch last, since variables may have to be set before it."""
    body = list(module.body)
    lines: dict[int, Any] = {place: each for place, each in enumerate(body) if m.matches(each, _IMPORT)}
    imports = {place: module.code_for_node(each.body[0]) for place, each in lines.items()}
    if any(
        code == f"import {name}" or (code.startswith(f"import {name}.") and " as " not in code)
        for code in imports.values()
    ):
        return module
    new: Any = cst.parse_statement(f"import {name}")
    ordinary = [place for place, code in imports.items() if not code.startswith("from __future__")]
    if not ordinary:
        body.insert(max(imports, default=0 if module.get_docstring() is not None else -1) + 1, new)
    elif name in sys.stdlib_module_names:
        first = body[ordinary[0]]
        body[ordinary[0] : ordinary[0] + 1] = (
            new.with_changes(leading_lines=first.leading_lines),
            first.with_changes(leading_lines=[]),
        )
    else:
        body.insert(body.index(_last_import(module)) + 1, new)  # type: ignore[arg-type]
    return module.with_changes(body=body)


def _without_newly_unused_imports(before: cst.Module, after: cst.Module) -> cst.Module:
    """Remove an `import gc` whose last use an edit has removed."""
    slots = [[each] for each in after.body]
    for place, statement in enumerate(after.body):
        is_plain = m.matches(statement, m.SimpleStatementLine([m.Import([m.ImportAlias(m.Name("gc"), None)])]))
        if is_plain and len(m.findall(after, m.Name("gc"))) == 1 < len(m.findall(before, m.Name("gc"))):
            slots[place] = []
            _hand_on_leading_lines(statement, slots[place + 1 :])
    return after.with_changes(body=list(chain.from_iterable(slots)))
