"""The inspection of a job on a GPU, whose values can be read only once the window closes."""

import json

import pytest

from gpus import real_gpu, record

PROGRAM = """
table, aside = nn.Embedding(50, 64).cuda(), nn.Linear(64, 64).cuda()
optimizer = torch.optim.SGD(table.parameters(), lr=0.01)
batches = [(torch.randint(1, 50, (2, 16)) * (torch.arange(16) < torch.tensor([[3], [5]]))).cuda() for _ in range(12)]
{setting}
held = []
for ids in batches:
    hidden = table(ids)
    aside(hidden).relu()  # dropped
    pattern = (torch.arange(64.0, device="cuda") / 7).cos()  # pattern
    (hidden * pattern).sum().backward()
    optimizer.step()
    held.append(torch.cuda.memory_allocated())
say(held[-1] - held[4], max(held) - held[4] < 1 << 20)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return record(tmp_path_factory.mktemp("inspection"), PROGRAM.format(setting=""))


def test_the_flow_is_followed_and_the_samples_are_freed(run):
    unread = run.sql("SELECT name, line FROM inspected_operators WHERE share_read = 0 ORDER BY 1")
    assert unread == [("aten::linear", run.line("dropped")), ("aten::relu", run.line("dropped"))]
    assert run.sql("SELECT steps, spare_bytes > 0 FROM inspections") == [(2, True)]
    assert (run.process.stdout, run.programs_stderr) == ("[0, true]\n", "")


@real_gpu
def test_values_on_the_device_are_read(run):
    assert run.sql('SELECT length, "real", longest FROM padding') == [(16, 8, 5)] * 2
    assert run.sql("SELECT is_unchanging FROM inspected_operators WHERE name = 'aten::cos'") == [(True,)]


def test_checkpointing_is_weighed_against_the_devices_own_memory(tmp_path):
    body = """
    from torch.utils.checkpoint import checkpoint
    block = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256), nn.Tanh()).cuda()
    for _ in range(12):
        checkpoint(block, torch.ones(512, 256, device="cuda"), use_reentrant=False).sum().backward()
    say(torch.cuda.get_device_properties(0).total_memory)
    """
    run = record(tmp_path, body)
    ((kept, spare),) = run.sql("SELECT checkpointed_bytes, spare_bytes FROM inspections")
    assert kept == pytest.approx(512 * (1024 + 256) * 4, rel=0.25) and 0 < spare < json.loads(run.process.stdout)[0]


def test_a_program_that_forbids_waits_meets_none(tmp_path):
    run = record(tmp_path, PROGRAM.format(setting="torch.cuda.set_sync_debug_mode('error')"))
    assert run.sql("SELECT steps, (SELECT count(*) FROM padding) FROM inspections") == [(2, 0)]
    assert run.process.stdout == "[0, true]\n"
