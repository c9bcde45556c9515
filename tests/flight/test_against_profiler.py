"""A ring has the operators that torch.profiler records for the same step, nested in the same way."""

import json
from collections import Counter

import pytest

import stepscope
from flight.flights import fly

CATEGORIES = {"cpu_op": "operator", "user_annotation": "annotation"}
PROGRAM = """
from torch.utils.checkpoint import checkpoint

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda context, tensor: tensor * 2)
    backward = staticmethod(lambda context, gradient: gradient * 2)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.image = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2))
        self.recurrent = nn.GRU(8, 8)
    def forward(self, batch):
        with torch.profiler.record_function("a label"):
            hidden = Doubled.apply(self.encoder(batch))
        try:
            torch.matmul(hidden, torch.ones(3, 3))
        except RuntimeError:
            pass
        return self.image(checkpoint(self.recurrent, hidden, use_reentrant=True)[0][:, None])

model = Net()
optimizer = torch.optim.AdamW(model.parameters())
loader = iter(DataLoader(torch.randn(200, 6, 8), 2))

def step(seconds=0):
    batch = next(loader)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    time.sleep(seconds)
    optimizer.step()

for number in range(25):
    step(3 * STALL * (number == 20))
with torch.profiler.profile() as profile:
    step()
profile.export_chrome_trace("torch.json")
"""


def paths_in_trace(file):
    events = [each for each in json.loads(file.read_text())["traceEvents"] if each.get("cat") in CATEGORIES]
    paths, around = Counter(), []
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        while around and around[-1]["ts"] + around[-1]["dur"] <= event["ts"]:
            around.pop()
        around.append(event)
        paths[tuple((each["name"], CATEGORIES[each["cat"]]) for each in around)] += 1
    return paths


def paths_in(profile):
    paths = {None: ()}
    for row in profile.sql("SELECT id, parent, name, kind FROM events ORDER BY id").rows:
        paths[row["id"]] = (*paths[row["parent"]], (row["name"], row["kind"]))
    return Counter(filter(None, paths.values()))


def links_in(profile):
    query = """
        SELECT node.name AS node, forward.name AS forward
        FROM events node JOIN events forward ON node.forward = forward.id
        WHERE node.name LIKE 'autograd::engine%' ORDER BY node.id
    """
    return profile.sql(query).rows


@pytest.mark.slow
def test_eager_steps_with_a_label_an_exception_and_recomputation(tmp_path):
    run = fly(tmp_path, PROGRAM, cwd=tmp_path)
    ring, theirs = stepscope.load(run.folder, stall=20), paths_in_trace(tmp_path / "torch.json")
    assert theirs.total() > 1000 and paths_in(ring) == theirs
    assert len(links_in(ring)) > 100 and links_in(ring) == links_in(stepscope.load(tmp_path / "torch.json"))


def only_aten(paths):
    kept = Counter()
    for path, count in paths.items():
        if path[-1][0].startswith("aten::"):
            kept[tuple(name for name, _ in path if name.startswith("aten::"))] += count
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_steps_and_a_recompilation(tmp_path, backend):
    body = f"""
    from torch._dynamo.utils import counters
    model = mlp()
    compiled = torch.compile(model, backend="{backend}", dynamic=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def step(rows, seconds=0):
        optimizer.zero_grad()
        compiled(torch.ones(rows, 4)).sum().backward()  # call
        time.sleep(seconds)
        optimizer.step()
    for number in range(45):
        step(9 if number == 35 else 8, STALL * (number == 20))
    with torch.profiler.profile() as profile:
        step(8)
    profile.export_chrome_trace("torch.json")
    print(counters["stats"]["unique_graphs"], len(counters["graph_break"]))
    """
    run = fly(tmp_path, body, "--stall-ms", 10, "--flight-saves", 30, cwd=tmp_path)
    assert run.process.stdout.split() == ["2", "0"]
    theirs = only_aten(paths_in_trace(tmp_path / "torch.json"))
    assert theirs and only_aten(paths_in(stepscope.load(run.folder, stall=20))) == theirs
    (stall,) = [each for each in run.profile.summary().stalls if each["step"] == 35]
    assert (stall["kind"], stall["line"]) == ("compile", run.line("call"))
