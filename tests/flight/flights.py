"""Programs under the flight recorder."""

from textwrap import dedent

from programs import record

STALL_SECONDS = 0.35
# Well above what a busy machine does to a step.
FLAGS = ("--flight-recorder", "--stall-ms", 200)

LOOP = f"""
STALL = {STALL_SECONDS}
def train(steps, each_step, model=None, loader=None):
    model = model or mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (batch,) in enumerate(loader or batches(steps)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()  # passes
        each_step(step)
        optimizer.step()
    return model
"""


def fly(folder, body, *flags, **options):
    run = record(folder, LOOP + dedent(body), *FLAGS, *flags, **options)
    assert "flight recorder is off" not in run.process.stderr, run.process.stderr
    return run


def stalls_of(run):
    return {stall["step"]: stall for stall in run.profile.summary().stalls}


def rings_of(run):
    return sorted(run.folder.glob("processes/*/ring-*.bin"))


def calls(profile):
    return {row["name"]: row["calls"] for row in profile.ops().rows}
