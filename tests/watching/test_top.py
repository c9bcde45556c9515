"""`stepscope top`, on made-up logs and in a real terminal beside a real job."""

import contextlib
import fcntl
import json
import os
import pty
import select
import signal
import struct
import subprocess
import termios

import pyte
import pytest

from made_long_logs import BATCH, MS, STALLED_LINE, USUAL_LINE, LongLog
from reading.terminal import command, refusal, widest
from stepscope.analyses.live.frame import LiveRun
from support import ROOT, STEPSCOPE
from watching.jobs import running, until


def test_a_frame_has_the_latest_steps_their_trend_and_a_stall(tmp_path):
    log, live = LongLog(tmp_path), LiveRun(tmp_path)
    assert live.frame()["state"] == "starting"
    log.add([20 * MS] * 300 + [900 * MS] + [20 * MS] * 300)
    assert live.frame()["recent"]["step_ns"] == 20 * MS
    log.add([30 * MS] * 400, resident=2 << 30)
    frame = live.frame()
    recent = frame["recent"]
    assert (frame["state"], frame["hang"], frame["machine"]) == ("running", None, {})
    assert (recent["step_ns"], recent["trend"], recent["samples_per_second"]) == (30 * MS, 0.5, BATCH / 0.03)
    assert list(recent["phases"].values()) == [3 * MS, 9 * MS, 15 * MS, 3 * MS, 0]
    assert [each["line"] for each in recent["lines"]] == [USUAL_LINE, STALLED_LINE]
    assert [(each["duration_ns"], each["line"]) for each in frame["stalls"]] == [(900 * MS, STALLED_LINE)]
    assert [(row["steps"], row["resident_bytes"], row["lag_ns"]) for row in frame["rows"]] == [(1001, 2 << 30, None)]


def test_a_refresh_reads_only_what_is_new_however_long_the_log(tmp_path, monkeypatch):
    log, live, read = LongLog(tmp_path, 200_000), LiveRun(tmp_path), []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *arguments: read.append(pread(*arguments)) or read[-1])

    def bytes_read(view):
        read.clear()
        assert view.frame()["rows"][0]["steps"] == log.steps
        return sum(map(len, read))

    for _ in range(3):
        log.add([20 * MS] * 3000)
        assert bytes_read(LiveRun(tmp_path)) < 1_100_000
        live.frame()
        for _ in range(15):  # across the end of a segment
            before = log.written
            log.add([20 * MS] * 50)
            assert bytes_read(live) == 2 * (log.written - before)
        assert bytes_read(live) == 0 and live.frame()["recent"]["step_ns"] == 20 * MS and not live.frame()["stalls"]


def test_of_256_ranks_the_one_that_lags_is_shown_in_80_columns(tmp_path):
    for rank in range(256):
        LongLog(tmp_path, rank=rank, world_size=256).add([20 * MS] * 25, lead_ns=7 * MS * (rank == 171))
    frame = json.loads(command("top", tmp_path, "--once", "--format", "json").out)
    assert {row["rank"]: row["lag_ns"] for row in frame["rows"] if row["lag_ns"]} == {171: 7 * MS}
    text = command("top", tmp_path, "--once").out
    lines = text.splitlines()
    first_row = lines[next(at for at, line in enumerate(lines) if line.startswith("Rank (")) + 1]
    assert first_row.split()[0] == "171" and "7.00 ms" in first_row
    assert widest(text) <= 80 and len(lines) < 24 and "\x1b" not in text


def test_what_is_no_live_run_is_refused_and_damage_is_passed_over(tmp_path):
    assert "no such folder" in refusal("top", tmp_path / "missing") and "not a run folder" in refusal("top", tmp_path)
    assert "use `summary`" in refusal("top", ROOT / "tests" / "released" / "format-1" / "two_ranks")
    log = LongLog(tmp_path)
    log.add([20 * MS] * 50)
    with (log.folder / "watch.jsonl").open("a") as file:
        file.write('{"calls": "\\u001b[2J"}\n{"progress": [[1')
    (tmp_path / "hangs" / "1").mkdir(parents=True)
    (tmp_path / "hangs" / "1" / "host-1.json").write_text('{"ranks": 5}')
    assert "has no rank 3" in refusal("top", tmp_path, "--rank", 3)
    frame = LiveRun(tmp_path).frame()
    assert frame["rows"][0]["steps"] == 50 and [each["code"] for each in frame["warnings"]] == ["hang_unreadable"]


class Terminal:
    """A pseudo-terminal of 80 by 24, and an emulator that shows what a person would see in it."""

    def __init__(self, *arguments, **variables):
        self.keyboard, self.device = pty.openpty()
        self.screen, self.written = pyte.Screen(80, 24), b""
        self._stream = pyte.ByteStream(self.screen)
        self.resize(80, 24)
        self.settings = termios.tcgetattr(self.device)
        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        self.process = subprocess.Popen(
            [*STEPSCOPE, *arguments], **streams, env=environment | {"TERM": "xterm"} | variables
        )

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self.device, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def shown(self):
        while select.select([self.keyboard], [], [], 0.05)[0]:
            self._stream.feed(more := os.read(self.keyboard, 1 << 16))
            self.written += more
        return "\n".join(self.screen.display)

    def shows(self, *texts):
        try:
            until(lambda: all(text in self.shown() for text in texts))
        except AssertionError:
            pytest.fail(self.shown())

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard), os.close(self.device)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("ending", ["q", signal.SIGTERM])
def test_in_a_terminal_it_follows_a_job_triggers_a_window_shows_a_hang_and_tidies_up(tmp_path, ending):
    body = """
    rank = start_ranks(2)
    def at_step(step):
        step == 9 and print("on", flush=True)
        time.sleep(0.03)  # naps
        if rank == 1 and os.path.exists("stop"):
            time.sleep(10**6)  # odd
    train(at_step)
    """
    with running(tmp_path, body, cwd=tmp_path) as job:
        job.hears("on")
        with contextlib.closing(Terminal("top", job.folder, NO_COLOR="1")) as terminal:
            terminal.shows("running, 2 ranks", "Rank 0: training step", f"program.py:{job.line('naps')}", "CPU use")
            os.write(terminal.keyboard, b"n")
            terminal.shows("Rank 1: training step", "The step sleeps or waits")
            os.write(terminal.keyboard, b"w")
            terminal.shows("Window saved")
            (tmp_path / "stop").touch()
            terminal.shows("The job hangs")
            assert f"program.py:{job.line('odd')}" in "".join(terminal.shown().split())
            terminal.resize(60, 10)
            terminal.shows("The job hangs", "q: quit")
            os.write(terminal.keyboard, b"q") if ending == "q" else terminal.process.send_signal(ending)
            until(lambda: terminal.shown() and terminal.process.poll() is not None)
            terminal.shown()
            assert terminal.process.returncode == (0 if ending == "q" else 128 + ending)
            assert termios.tcgetattr(terminal.device) == terminal.settings and not terminal.screen.cursor.hidden
            assert b"\x1b[?1049l" in terminal.written and not any(
                b"%dm" % code in terminal.written for code in (31, 33, 36)
            )
    assert len(list(job.folder.glob("triggers/1/*.json"))) == 2
