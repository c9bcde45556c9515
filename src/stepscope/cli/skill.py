"""The command `skill`."""

import argparse
from typing import Any

from stepscope.cli.streams import print_answer


def add_skill(commands: Any) -> None:
    text = (
        "Print instructions for a coding agent. They are a SKILL.md file, to be saved in a folder named `stepscope` "
        "wherever your agent looks for skills."
    )
    commands.add_parser("skill", description=text).set_defaults(execute=_skill)


def _skill(_: argparse.Namespace) -> int:
    from importlib.resources import files

    print_answer({"data": files("stepscope").joinpath("SKILL.md").read_text("utf-8"), "text": [], "notes": []})
    return 0
