"""Finds in the program's source the lines that a fix changes, which are often not those that pay for the fault.

Such a line mostly runs once, before the steps, so no recording has it. It is known by its form, in the files that ran.
"""

import ast
import contextlib
import re
import warnings
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from stepscope.contract.results import Located
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.remedies import Float32, LoaderOption, OptimizerOption, SparseGradients, Switch, WorkerCount
from stepscope.store.memo import depends_on

_MOST_LINES = 3  # With more that match, none can be told for the right one.
_MOST_FILES = 64
_LARGEST_FILE = 1 << 19
_LONGEST_TEXT = 400  # Patterns take long on an embedded table or a line of encoded data.
_NAME = re.compile(r"(?:\w+\.)*(\w+)(?![\w=(.])")
_CALL = r"[\w.]*\b"  # what may come before a function's name


class _Expression(NamedTuple):
    """A call with its chain of methods, a keyword, a product or an assignment. A constant reads as `MAX_LENGTH=128`."""

    text: str
    place: Located


def _patterns(candidate: Candidate) -> list[str]:
    """List the forms of the lines to change. The first form that the source has is the one that counts."""
    clue = re.escape(candidate.clue)
    match candidate.remedy:
        case Switch.DYNAMIC_PADDING:
            length = rf"(?i:\w*(len|seq|max|pad|frame|token|context|block)\w*)={clue}\b"
            pads = rf"{_CALL}(\w*pad\w*|ljust)\(.*\b{clue}\b|\[[^]]+\] \* \(?(\w+=)?{clue}\b"
            fills = rf"{_CALL}\w*(zeros|full)\(.*{length}|\[[^]]+\] \* \(.* - len\("
            return [r"padding=.*max_length|pad_to_max_length=(?!False)", pads, fills]
        case Switch.CHECKPOINTING_OFF:
            switch = r"(use_)?(grad(ient)?|activation)_checkpoint(ing)?=(?!False)"
            methods = r"[\w.]*\.(gradient_checkpointing_enable|enable_gradient_checkpointing|set_grad_checkpointing)\("
            return [f"{switch}|{methods}", rf"{_CALL}(checkpoint(_sequential)?|prepare_model_for_kbit_training)\("]
        case Switch.LARGER_BATCHES:
            return [r"(per_device_eval_|eval_)?batch_size=(.* else )?(\w+=)?1$"]
        case Switch.USE_CACHE:
            return [r"use_cache=(?!True)|[\w.]*use_cache = False"]
        case Switch.CUDNN_BENCHMARK_OFF:
            return [r"[\w.]*cudnn\.benchmark = (?!False)|benchmark=True"]
        case Switch.CHANNELS_LAST if clue not in ("", "Sequential", "Conv2d"):
            return [rf"{_CALL}{clue}\("]
        case SparseGradients():
            return [rf"{_CALL}Embedding(Bag)?\((\w+=)*{clue}\b", rf"{_CALL}Embedding(Bag)?\((?!(\w+=)*\d)"]
        case Float32(instead_of="float64"):
            has_a_type = r"\[?\d|\w*(label|target|id|index)|.*(float|long|int|dtype|\.to\()"
            converts = rf"torch\.(from_numpy|tensor|as_tensor)\((?!{has_a_type})"
            casts = r".*\.double\(\)|.*\.(to|astype|set_default_dtype)\(\w+\.(float64|double)"
            return [f"{casts}|dtype=.*(float64|double)|{converts}"]
        case OptimizerOption(optimizer=name):
            return [rf"{_CALL}{re.escape(name)}\("]
        case LoaderOption() | WorkerCount() | Switch.PINNED_MEMORY:
            return [r"dataloader_num_workers=", rf"{_CALL}DataLoader\(.*(shuffle=True|train)", rf"{_CALL}DataLoader\("]
    return []


class ProgramSource:
    """The user's files that are still as they were when the program ran. They are read only if a finding needs them."""

    def __init__(self, budget: StepBudget) -> None:
        self._budget = budget

    def lines_to_change(self, candidate: Candidate) -> list[Located]:
        for pattern in map(re.compile, _patterns(candidate)):
            found = {
                (each.place["file"], each.place["line"]): each.place
                for each in self._expressions
                if pattern.match(each.text)
            }
            if found:
                return [found[key] for key in sorted(found)] if len(found) <= _MOST_LINES else []
        return []

    @cached_property
    def _expressions(self) -> list[_Expression]:
        query = (
            "SELECT DISTINCT file FROM stacks WHERE process = $1 AND user_stack = stack AND file LIKE '%.py' ORDER BY 1"
        )
        files = [Path(row["file"]) for row in self._budget.rows(query)] if self._budget.process["watched"] else []
        found: list[_Expression] = []
        # A file that only sets things up may be in no sample, so imports are followed.
        for count, file in enumerate(files):
            if count < _MOST_FILES and (tree := self._parsed(file)):
                files += [each for each in dict.fromkeys(_imported(tree, file.parent)) if each not in files]
                found += _expressions(tree, str(file), "<module>", _constants(tree))
        return found

    def _parsed(self, file: Path) -> ast.Module | None:
        depends_on(file)
        try:
            status = file.stat()
            if (
                not file.is_file()
                or status.st_size > _LARGEST_FILE
                or status.st_mtime_ns > self._budget.process["start_ns"]
            ):
                return None
            with warnings.catch_warnings(action="ignore"):  # of the program's own escapes
                return ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError, RecursionError):
            return None


def _imported(tree: ast.Module, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            for name in (package, *(f"{package}.{each.name}".lstrip(".") for each in node.names)):
                depends_on(file := folder / f"{name.replace('.', '/')}.py")
                if file.is_file():
                    yield file


def _constants(tree: ast.Module) -> dict[str, str]:
    """Find the names that stand for one whole number: variables, attributes, parameters and command-line options."""
    pairs: list[tuple[ast.AST | str, ast.AST | None]] = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                pairs += zip(targets, values, strict=False)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, value):
                pairs.append((target, value))
            case ast.arguments(args=parameters, defaults=defaults):
                pairs += zip((each.arg for each in reversed(parameters)), reversed(defaults), strict=False)
            case ast.Call(ast.Attribute(attr="add_argument"), [*_, ast.Constant(str(flag))], keywords):
                pairs += (
                    (flag.lstrip("-").replace("-", "_"), each.value) for each in keywords if each.arg == "default"
                )
    return {
        (name if isinstance(name, str) else ast.unparse(name)).rpartition(".")[2]: f"={value.value}"
        for name, value in pairs
        if isinstance(value, ast.Constant) and type(value.value) is int
    }


def _expressions(tree: ast.AST, file: str, function: str, constants: dict[str, str]) -> Iterator[_Expression]:
    waiting, receivers = [(tree, function)], set()
    while waiting:
        node, function = waiting.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            function = node.name if function == "<module>" else f"{function}.{node.name}"
        waiting += ((child, function) for child in ast.iter_child_nodes(node))
        if isinstance(node, ast.Attribute):
            receivers.add(node.value)
        if isinstance(node, ast.Call | ast.keyword | ast.BinOp | ast.Assign) and node not in receivers:
            with contextlib.suppress(RecursionError):
                text = _NAME.sub(lambda name: name[0] + constants.get(name[1], ""), ast.unparse(node)[:_LONGEST_TEXT])
                yield _Expression(text, {"file": file, "line": node.lineno, "function": function})
