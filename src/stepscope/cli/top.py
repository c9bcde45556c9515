"""The command `top`: a live view of a run folder."""

import argparse
import contextlib
import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stepscope.cli.own_process import prepare_to_read
from stepscope.cli.streams import add_format_option, print_as

if TYPE_CHECKING:
    from stepscope.api.live import LiveView

_REFRESH_SECONDS = 1
_MOST_ROWS = 32


def add_top(commands: Any) -> None:
    text = (
        "Watch a running job's steps, ranks, machine and findings. It works from any host that sees the run folder. "
        "Press w to profile the next three steps, n or p for another rank, and q to quit."
    )
    parser = commands.add_parser("top", description=text)
    parser.set_defaults(execute=_top)
    parser.add_argument("run", type=Path, metavar="RUN", help="the job's run folder")
    parser.add_argument("--once", action="store_true", help="print one frame, as is done without a terminal")
    parser.add_argument("--rank", type=int, metavar="N", help="the rank whose steps are shown (default: the lowest)")
    add_format_option(parser)


def _top(options: argparse.Namespace) -> int:
    prepare_to_read()
    from stepscope.api.live import LiveView
    from stepscope.output.text.top import top_text

    has_screen = sys.stdout.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")
    with contextlib.closing(LiveView(options.run.expanduser())) as view:
        if options.once or options.printed_as != "text" or not has_screen:
            print_as(options.printed_as, view.only_frame(options.rank), top_text)
        else:
            _show(view, options.rank)
    return 0


def _show(view: "LiveView", rank: int | None) -> None:
    from stepscope.output.document import Paragraph
    from stepscope.output.terminal import full_screen
    from stepscope.output.text.top import top_text

    frame = view.frame(rank)
    with _single_keys() as keyboard, full_screen(sys.stdout) as draw:
        while True:
            keys = "q: quit   w: profile 3 steps" + ("   n, p: next or previous rank" if len(view.ranks) > 1 else "")
            footer = [*[Paragraph(view.message, "cyan")] * bool(view.message), Paragraph(keys, "dim")]
            draw((top_text(frame, rows) for rows in (_MOST_ROWS, 8, 5, 3, 2, 1)), footer)
            key = _next_key(keyboard)
            if key == b"q":
                return
            if key == b"w":
                view.ask_for_window()
            elif key in (b"n", b"p") and frame["rank"] is not None:
                rank = view.ranks[(view.ranks.index(frame["rank"]) + (1 if key == b"n" else -1)) % len(view.ranks)]
            frame = view.frame(rank)


@contextlib.contextmanager
def _single_keys() -> Iterator[bool]:
    """Have the terminal pass on each key at once, and say whether there is one. It is restored on any ending."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if not os.isatty(0):
        yield False
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield True
    finally:
        with contextlib.suppress(termios.error):  # the connection has dropped
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


def _next_key(has_keyboard: bool) -> bytes | None:
    if not has_keyboard:
        time.sleep(_REFRESH_SECONDS)
        return None
    if termios.tcgetattr(0)[tty.LFLAG] & termios.ICANON:  # The shell resets the terminal when this is suspended.
        tty.setcbreak(0)
    return (os.read(0, 1).lower() or b"q") if select.select([0], [], [], _REFRESH_SECONDS)[0] else None
