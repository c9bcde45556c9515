"""`stepscope run`, without the seconds that a new process takes to import torch.

The launcher runs in the test's process, and the job is forked from an interpreter that has imported only torch.
"""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from reading.terminal import command
from stepscope.api import after_job
from stepscope.launch import job
from stepscope.launch.job import Journals
from stepscope.peaks.selection import measure_after_job

# Given with -c, so that its frames are not taken for the program's.
_SERVER = """
import atexit, gc, json, os, signal, sys, threading, types
gc.disable()
import torch._dynamo
# Each job would spend most of its time on searching and copying torch's objects. Since they hold none of its tensors,
# stepscope need not say that they were hidden.
gc.freeze()
gc.enable()
gc.get_freeze_count = lambda count=gc.get_freeze_count, ours=gc.get_freeze_count(): max(count() - ours, 0)

for line in sys.stdin:
    if not (child := os.fork()):
        break
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
else:
    os._exit(0)

script, folder, environment, streams = json.loads(line)
for number, path in enumerate(streams):
    os.dup2(os.open(path, os.O_RDWR), number)
signal.alarm(240)
os.chdir(folder)
os.environ.clear()
os.environ.update(environment)
sys.path[1:1] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
sys.argv[:], sys.path[0], status = [script], os.path.dirname(script), 0
sys.modules["__main__"] = main = types.ModuleType("__main__")
main.__file__ = script

if "STEPSCOPE_RUN_FOLDER" in environment:
    from stepscope.capture.runtime import start
    start()
try:
    with open(script, "rb") as file:
        exec(compile(file.read(), script, "exec"), vars(main))
except SystemExit as request:
    status = request.code or 0
except BaseException as error:
    status, sys.last_value = 1, error.with_traceback(error.__traceback__.tb_next)
    sys.excepthook(type(error), error, error.__traceback__)
if torch.version.cuda:  # much that can go wrong with a GPU does so in destructors
    sys.exit(status)
threading._shutdown()
atexit._run_exitfuncs()
sys.stdout.flush()
os._exit(status)
"""


@functools.cache
def _server():
    """It ends with this process, when its input does."""
    return subprocess.Popen([sys.executable, "-c", _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(script, environment=os.environ, cwd="."):
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        request = [str(script), os.path.abspath(cwd), dict(environment), [os.devnull, out.name, err.name]]
        try:
            print(json.dumps(request), file=_server().stdin, flush=True)
            status = int(_server().stdout.readline())
        except BaseException:  # as on a test's timeout; the next test must not get this job's status
            _server.cache_clear()
            raise
        return subprocess.CompletedProcess(script, status, *(Path(file.name).read_text() for file in (out, err)))


_HEADING = "\nstepscope\n"


class Launched:
    """A finished launcher. Its summary takes as long as a small job, so it is worked out only if `stderr` is read."""

    def __init__(self, finished, profile):
        self.returncode, self.stdout, self.without_summary = finished
        self.profile = profile

    @property
    def complaints(self):
        """All that went to stderr, with the recording's warnings in place of the summary that would show them."""
        return f"{self.without_summary}{self.profile.sql('SELECT message FROM warnings').rows}"

    @functools.cached_property
    def stderr(self):
        with contextlib.redirect_stderr(io.StringIO()) as summary:
            after_job.print_summary(self.profile, may_measure=False)
        return self.without_summary.replace(_HEADING, summary.getvalue(), 1)


def stepscope_run(*arguments, cwd="."):
    postponed = []

    def postpone(profile, may_measure):
        with contextlib.suppress(Exception):  # as the launcher does
            measure_after_job(profile.source, profile._loaded.database(profile._loaded.shown_rank()))
        postponed.append(profile)
        sys.stderr.write(_HEADING)
        return NotImplemented  # No report is written.

    def run_job(words, folder, _):
        ended = run(words[-1], job.environment(folder, journals := Journals()))
        journals.recover()
        sys.stdout.write(ended.stdout)
        sys.stderr.write(ended.stderr)
        return job.Outcome(ended.returncode, was_interrupted=False)

    with (
        contextlib.chdir(cwd),
        mock.patch.multiple(job, run=run_job, exit_like=int),
        mock.patch.object(
            after_job, "print_summary", postpone if "--no-report" in arguments else after_job.print_summary
        ),
    ):
        finished = command("run", *arguments)
    return Launched(finished, *postponed) if postponed else subprocess.CompletedProcess(arguments, *finished)
