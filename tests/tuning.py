"""For the tests of `tune`: a program's survey and remedies, and single trials of them."""

import contextlib
import copy
import difflib
import json
import subprocess
import time
from textwrap import dedent
from unittest import mock

import stepscope
from stepscope.contract import layout
from stepscope.tune.candidates import contenders_for, entry_of
from stepscope.tune.editing.edits import applied
from stepscope.tune.editing.source import Sources
from stepscope.tune.measuring.bench import Bench
from stepscope.tune.measuring.process import Launcher, TimedRun
from stepscope.tune.measuring.schedule import schedule_for
from stepscope.tune.recording import record
from stepscope.tune.remedies.catalogue import REMEDIES
from stepscope.tune.remedies.change import Program
from stepscope.tune.sandbox.sandboxes import Sandboxes
from support import STEPSCOPE


class Surveyed:
    """A program that has been recorded. `pretend` replaces facts of its survey, such as what the device can do."""

    def __init__(self, folder, sandboxes, command, findings, pretend):
        (run := folder / "run" / layout.PROCESSES).mkdir(parents=True)
        self.launcher = Launcher(sandboxes, command)
        self.survey = record(self.launcher, run.parent, 0, time.monotonic() + 240)
        vars(self.survey).update(pretend)
        self.sources = Sources(folder, command)
        self.contenders = contenders_for(Program(self.survey, self.sources, findings), list(REMEDIES))
        self.bench = Bench(self.launcher, self.survey, schedule_for(self.survey), time.monotonic() + 900, print)
        self.bench.prepare_for([each.entry for each in self.contenders])

    @contextlib.contextmanager
    def with_source(self, change, remedies=REMEDIES):
        """The same survey with more source after its last line, which is as if that had not yet run."""
        file, other = self.sources.root / "train.py", copy.copy(self)
        file.write_text(change(before := file.read_text()))
        try:
            other.contenders = contenders_for(Program(self.survey, Sources(file.parent), []), list(remedies))
            yield other
        finally:
            file.write_text(before)

    def contender(self, label):
        (found,) = [each for each in self.contenders if each.change.label == label]
        return found

    def lines(self, label):
        """The lines that a change's edit removes and adds, without their indentation."""
        found = []
        for path, content in applied(self.contender(label).way.edits).items():
            lines = difflib.unified_diff(path.read_text().splitlines(), content.decode().splitlines(), n=0)
            found += [
                f"{line[0]} {line[1:].strip()}" for line in list(lines)[2:] if line[0] in "+-" and line[1:].strip()
            ]
        return found

    def entry(self, *labels, by_hand=False):
        contenders = [self.contender(label) for label in labels]
        with contextlib.ExitStack() as stack:
            for each in contenders if by_hand else ():
                stack.enter_context(mock.patch.object(each, "ways", each.ways[-1:]))
            return entry_of("by hand" if by_hand else "edited", contenders, may_end_early=False)

    def printed(self, entry):
        """Run a version for a trial's steps, and return the last line of JSON that it printed."""
        with contextlib.closing(TimedRun(self.launcher, entry.version, self.bench.schedule.plan, is_alone=True)) as run:
            run.warm_up(self.bench.deadline)
            run.advance(sum(self.bench.schedule.laps), self.bench.deadline)
            return json.loads([line for line in run._process.output().splitlines() if line.startswith("{")][-1])


@contextlib.contextmanager
def surveyed(folder, source, command, findings=(), **pretend):
    (folder / "train.py").write_text(dedent(source))
    with contextlib.chdir(folder), Sandboxes(folder) as sandboxes:
        yield Surveyed(folder, sandboxes, [*command, "train.py"], findings, pretend)


def tune(folder, *arguments, status=0, launcher=STEPSCOPE):
    """Return what the command printed, and the summary of its folder."""
    command = [*launcher, "tune", "-o", folder.parent / "tuned", "--force", *arguments]
    finished = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert finished.returncode == status, finished.stderr
    return finished, stored(folder)


def stored(folder):
    return stepscope.load(folder.parent / "tuned").summary()
