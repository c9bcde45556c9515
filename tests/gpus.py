"""For the tests of tests/gpu, which run alike on a real GPU and on the stand-in of tests/standin."""

import ctypes
from textwrap import dedent

import pytest

import programs
from support import ON_THE_STANDIN

real_gpu = pytest.mark.skipif(ON_THE_STANDIN, reason="the stand-in GPU computes nothing, and runs no compiled kernels")
standin = pytest.mark.skipif(not ON_THE_STANDIN, reason="only the stand-in GPU shows or provokes this")

# Each step of `train` runs one `sin` kernel, in the module "1". In a new interpreter, an optimizer costs seconds.
LOOP = """
import ctypes, gc, json, threading
import stepscope
standin = ctypes.CDLL(None)
class Sine(nn.Module):
    def forward(self, x):
        return x.sin()  # sine
def make_step(device="cuda", optimizes=True):
    model = nn.Sequential(nn.Linear(4, 16), Sine(), nn.Linear(16, 4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01) if optimizes else None
    def step():
        (optimizer or model).zero_grad()
        model(torch.ones(8, 4, device=device)).sum().backward()
        optimizes and optimizer.step()
    return step
def train(steps, after_each=lambda number: None, device="cuda", optimizes=True):
    step = make_step(device, optimizes)
    for number in range(steps):
        step()
        after_each(number)
    return step
def sines_in_own_profile(step):
    with torch.profiler.profile() as profile:
        step()
    return sum("sin_kernel" in event.name for event in profile.events())
def is_attached():
    return bool(standin.standin_cupti_is_attached()) if hasattr(standin, "standin_freeze") else None
def say(*values):
    print(json.dumps(values), flush=True)
"""


def record(folder, body, *flags, **options):
    return programs.record(folder, LOOP + dedent(body), *flags, **options)


def sines_by_step(profile):
    query = "SELECT step, count(*) AS count FROM device_events WHERE name LIKE '%sin_kernel%' GROUP BY step"
    return {row["step"]: row["count"] for row in profile.sql(query).rows}


def cupti_is_attached():
    """Of this process. A real GPU does not tell, and then the answer is None."""
    return bool(ctypes.CDLL(None).standin_cupti_is_attached()) if ON_THE_STANDIN else None
