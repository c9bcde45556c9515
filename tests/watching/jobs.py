"""Real jobs that are looked at while they run, and that are killed with all their processes afterwards."""

import contextlib
import os
import signal
import subprocess
import textwrap
import time

from programs import Recorded, write
from support import STEPSCOPE

# Forking after torch's import saves seconds for each rank.
RANKS = """
import itertools, signal, threading
import torch.distributed as dist
def start_ranks(count, first=0, here=None):
    rank = first
    for other in range(first + 1, first + (here or count)):
        if not os.fork():
            rank = other
            break
    store = f"file://{os.path.dirname(__file__)}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
    return rank
def train(at_step, data=None, steps=10**9, model=None):
    model = model or mlp()
    for step, batch in zip(range(steps), data or itertools.repeat([torch.ones(8, 4)])):
        at_step(step)
        model(batch[0]).sum().backward()
        if dist.is_initialized():
            dist.all_reduce(model[0].weight.grad)  # sums
"""


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return found


class Job(Recorded):
    @property
    def told(self):
        return self.log.read_text()

    def hears(self, words):
        until(lambda: words in self.told or self.process.poll() is not None)
        assert words in self.told, self.told

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def running(folder, body, *flags, arguments=(), hang_after=2, prefix=(), **options):
    script = folder / "program.py"
    if not script.exists():
        write(folder, RANKS + textwrap.dedent(body))
    flags = "-o", folder / "run", "--no-report", "--window-steps", 0, "--hang-after", hang_after, *flags
    log = folder / f"output{''.join(arguments)}"
    with log.open("w") as output:
        command = [*prefix, *STEPSCOPE, "run", *map(str, flags), script, *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True, **options
        )
    job = Job(script, folder / "run", process)
    job.log = log
    try:
        yield job
    finally:
        job.kill()
