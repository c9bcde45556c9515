"""The program's command-line flags. An edit changes a flag's default, since a constant in its place would kill it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import libcst as cst
from libcst import matchers as m

_DEFINITION = m.Call(m.Attribute(attr=m.Name("add_argument")), [m.Arg(m.SimpleString()), m.ZeroOrMore()])
_CONSTANT = m.Integer() | m.Name("True") | m.Name("False") | m.Name("None")


class Flag(NamedTuple):
    default: cst.BaseExpression | None  # It is None if changing the default would have no effect.


def flags_in(module: cst.Module, command: Sequence[str]) -> Iterator[tuple[str, Flag]]:
    """Yield argparse's options by the name of their attribute."""
    for node in m.findall(module, _DEFINITION):
        call = cst.ensure_type(node, cst.Call)
        texts = [each.value for each in call.args if not each.keyword]
        names = [str(each.evaluated_value) for each in texts if isinstance(each, cst.SimpleString)]
        options = {each.keyword.value: each.value for each in call.args if each.keyword}
        destination = options.get("dest")
        if not (names and names[0].startswith("-")):
            continue
        longest = next((name for name in names if name.startswith("--")), names[0]).lstrip("-").replace("-", "_")
        is_given = any(word == name or word.startswith(f"{name}=") for word in command for name in names)
        default = options.get("default")
        is_changeable = default is not None and m.matches(default, _CONSTANT) and not (is_given or "action" in options)
        name = str(destination.evaluated_value) if isinstance(destination, cst.SimpleString) else longest
        yield name, Flag(default if is_changeable else None)
