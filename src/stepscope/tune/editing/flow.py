"""Reads from the source what becomes of a value. Where it cannot follow one, it assumes that all of it is used.

This works on Python's own tree, which unlike LibCST's tells a read of a name from a write.
"""

import ast
import re
from collections.abc import Iterator

from stepscope.contract.trials import Site

_SCOPES = (ast.Module, ast.FunctionDef, ast.AsyncFunctionDef)
_OTHER_FIELDS = {"past_key_values", "hidden_states", "attentions"}
_LAST_POSITION = re.compile(r"\([^,]+, -1:?(, .+)?\)")
_JOINS = {"cat", "concat", "concatenate", "vstack", "hstack"}
_GATHERS = {"append", "extend", "update"}
_WITHOUT_RESULTS = {"set_description", "set_postfix", "synchronize", "empty_cache", "collect", "eval"}
_LEAVES_THE_LOOP = (ast.Break, ast.Return, ast.Yield, ast.YieldFrom)


class Flow:
    def __init__(self, content: bytes) -> None:
        self._tree = ast.parse(content)
        self._parents = {child: node for node in ast.walk(self._tree) for child in ast.iter_child_nodes(node)}

    def reads_only_the_last_logits(self, site: Site) -> bool:
        """Say so of the output of the Hugging Face model that is called at `site`."""
        calls = (each for each in ast.walk(self._tree) if isinstance(each, ast.Call))
        call = next(
            (each for each in calls if (each.end_lineno, each.end_col_offset) == (site.end_line, site.end_byte)), None
        )
        return call is not None and all(map(self._output_is_narrowed, self._uses(call)))

    def loop_around(self, line: int) -> ast.For | None:
        loops = (each for each in ast.walk(self._tree) if isinstance(each, ast.For))
        around = [each for each in loops if each.lineno <= line <= (each.end_lineno or 0)]
        return max(around, key=lambda each: each.lineno, default=None)

    def results_of(self, loop: ast.For) -> tuple[str, ...]:
        """Name the variables in which a loop gathers its results. There are none if any also leave it another way."""
        is_fresh: dict[str, bool] = {}  # Each pass gives it a value before it reads it.
        changed: dict[str, None] = {}
        for node in _in_order(loop.target, *loop.body):
            if isinstance(node, ast.Name):
                is_fresh.setdefault(
                    node.id, isinstance(node.ctx, ast.Store) and not isinstance(self._parents[node], ast.AugAssign)
                )
            if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
                changed[_holder(node)] = None
            elif isinstance(node, _LEAVES_THE_LOOP):
                return ()
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                function = node.value.func
                if isinstance(function, ast.Attribute) and function.attr in _GATHERS:
                    changed[_holder(function.value)] = None
                elif _last_name(function) not in _WITHOUT_RESULTS:
                    return ()
        return tuple(name for name in changed if not is_fresh.get(name.partition(".")[0]))

    def counts_passes(self, loop: ast.For) -> bool:
        """Say whether the program may depend on how many passes a loop makes, as by a list with an item for each."""
        sources = {each.id for each in ast.walk(loop.iter) if isinstance(each, ast.Name)}
        sources |= {each.attr for each in ast.walk(loop.iter) if isinstance(each, ast.Attribute)}
        appended = set()
        for call in (each for each in ast.walk(self._tree) if isinstance(each, ast.Call)):
            if _last_name(call.func) == "len" and call.args and not self._is_for_a_progress_bar(call):
                if (name := _last_name(call.args[0])) in sources or "loader" in name.lower():
                    return True
            elif (
                isinstance(call.func, ast.Attribute)
                and call.func.attr == "append"
                and self.loop_around(call.lineno) is loop
            ):
                appended.add(call.func.value)
        for each in appended:
            later = [use for use in self._reads(ast.unparse(each), each) if use not in appended]
            if not (later and all(map(self._is_joined, later))):
                return True
        return False

    def _is_for_a_progress_bar(self, node: ast.AST) -> bool:
        return isinstance(parent := self._parents[node], ast.keyword) and parent.arg == "total"

    def _is_joined(self, node: ast.AST) -> bool:
        return isinstance(call := self._parents[node], ast.Call) and _last_name(call.func) in _JOINS

    def _output_is_narrowed(self, output: ast.AST) -> bool:
        user = self._parents[output]
        if isinstance(user, ast.Attribute):
            field = user.attr
        elif isinstance(user, ast.Subscript) and isinstance(user.slice, ast.Constant):
            field = "logits" if user.slice.value == 0 else str(user.slice.value)
        else:
            return False
        return field in _OTHER_FIELDS or (field == "logits" and all(map(self._is_narrowed, self._uses(user))))

    def _is_narrowed(self, logits: ast.AST) -> bool:
        user = self._parents[logits]
        if not (isinstance(user, ast.Subscript) and user.value is logits):
            return False
        index = ast.unparse(user.slice)
        if isinstance(user.slice, ast.Constant):  # This takes one sequence, and the next index a position.
            outer = self._parents[user]
            return isinstance(outer, ast.Subscript) and bool(
                re.fullmatch(r"-1:?|\(-1:?, .+\)", ast.unparse(outer.slice))
            )
        return index != "(..., -1)" and index != "(..., -1:)" and bool(_LAST_POSITION.fullmatch(index))

    def _uses(self, value: ast.AST) -> list[ast.AST]:
        """Return the expressions that stand for a value: itself, or the reads of the one name that it is given."""
        statement = self._parents[value]
        if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
            return [value]
        if not isinstance(target := statement.targets[0], ast.Name):
            return [value]
        reads = self._reads(target.id, statement)
        block = next(
            each
            for _, each in ast.iter_fields(self._parents[statement])
            if isinstance(each, list) and statement in each
        )
        passed: list[ast.AST] = []
        for later in block[block.index(statement) + 1 :]:
            passed += ast.walk(later)
            if any(isinstance(each, ast.Break | ast.Continue) for each in passed):
                break
            if isinstance(later, ast.Assign) and ast.unparse(later.targets[0]) == target.id:
                return [each for each in reads if each in passed]
        return reads

    def _reads(self, code: str, near: ast.AST) -> list[ast.AST]:
        """Find where a variable is read or updated, in the function that holds `near` or else in the whole file."""
        scope = near
        while not isinstance(scope, _SCOPES):
            scope = self._parents[scope]
        if any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(scope)):
            scope = self._tree
        return [
            each
            for each in ast.walk(scope)
            if isinstance(each, ast.Name | ast.Attribute | ast.Subscript) and ast.unparse(each) == code
            if isinstance(each.ctx, ast.Load) or isinstance(self._parents[each], ast.AugAssign)
        ]


def _in_order(*nodes: ast.AST) -> Iterator[ast.AST]:
    """Walk the nodes in the order in which they are evaluated, as far as reads and writes of names go."""
    for node in nodes:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr):
            children.sort(key=lambda each: each is not node.value)
        else:
            children.sort(key=lambda each: not isinstance(each, ast.comprehension))
        yield from _in_order(*children)
        yield node


def _holder(node: ast.AST) -> str:
    """Return the variable that changes when this expression does, as `scores` is for `scores[name]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node)


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
