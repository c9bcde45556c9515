"""Every command and option, from the parser that `--help` prints."""

import argparse
import re

from reference import markdown
from stepscope.cli.main import EPILOG, TASKS, _parser

_SHARED = "what to read"


def page():
    parsers = _parser().commands
    shared = next(each for each in parsers["summary"]._action_groups if each.title == _SHARED)._group_actions
    parts = ["`python -m stepscope` is the same program. Options cannot be abbreviated.", *map(_text, EPILOG[1:])]
    for task, names in TASKS.items():
        parts += [f"## {task}", *(part for name in names for part in _command(name, parsers[name]))]
    return markdown.page(
        "Commands", *parts, "## What to read", "Every command with a SOURCE takes these.", _table(shared)
    )


def _command(name, parser):
    groups = [each for each in parser._action_groups if each.title != _SHARED]
    actions = [each for group in groups for each in group._group_actions if each.dest != "help"]
    given = " ".join(each.metavar for each in actions if not each.option_strings)
    usage = parser.usage or f"stepscope {name} {'[OPTIONS] ' * bool(actions)}{given}"
    yield f"### {name}"
    yield "```text\n" + "\n".join(map(str.strip, usage.splitlines())) + "\n```"
    yield _text(parser.description)
    yield _table(actions) if actions else ""
    if len(groups) < len(parser._action_groups):
        yield "It also takes the options that say [what to read](#what-to-read)."


def _table(actions):
    assert all(each.help for each in actions), [each.dest for each in actions if not each.help]
    return markdown.table(("Argument", "Meaning"), [(_spelling(each), _text(each.help % {})) for each in actions])


def _spelling(action: argparse.Action):
    value = "" if action.nargs == 0 else action.metavar or action.dest.upper()
    spelled = ", ".join(
        f"`{' '.join(filter(None, (flag, '' if action.choices else value)))}`" for flag in action.option_strings or [""]
    )
    return spelled + (f" with one of {', '.join(f'`{each}`' for each in action.choices)}" if action.choices else "")


def _text(text):
    """Help is written for a terminal, where these are no markup."""
    return re.sub(r"(?<!\S)(\*|_ns|~\S*[^.\s])", r"`\1`", text)
