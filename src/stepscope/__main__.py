"""The program, for `python -m stepscope` and the `stepscope` script."""

from stepscope.cli.main import main
from stepscope.cli.own_process import as_whole_process


def program() -> int:
    return as_whole_process(main)


if __name__ == "__main__":
    raise SystemExit(program())
