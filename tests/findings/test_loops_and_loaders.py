"""Loops that feed on themselves, and loaders that are busy side by side."""

import json

import made_logs
import stepscope
from made_logs import MS, Part
from programs import record
from stepscope.contract import layout
from stepscope.contract.layout import Call


def test_a_rollout_that_stacks_its_results_is_not_taken_for_separate_items(tmp_path):
    body = """
    model = nn.Linear(4, 4)
    def rollout(x):
        return torch.stack([x := x + 0.1 * x.sin() for _ in range(100)])  # rollout
    def driven(x):
        return torch.stack([x := (x + row).tanh() for row in rows])  # driven
    def items(total):
        for row in rows: total = total + row.cos() * row * row  # items
        return total
    def in_place(own):
        for at in range(100): own[at] = own[at].exp().neg()  # in place
        return own
    for _ in range(25):
        rows = torch.rand(100, 4)
        model(rollout(rows[0]) + driven(rows[0]) + items(rows[0]) + in_place(rows.clone())).sum().backward()
    """
    run = record(tmp_path, body)
    feeding = run.sql("SELECT DISTINCT line FROM inspected_operators WHERE feeds_its_loop ORDER BY line")
    assert feeding == [(run.line("rollout"),), (run.line("driven"),)]
    found = {each["line"] for each in run.profile.summary().findings if each["kind"] == "tiny_ops"}
    assert found and found <= {run.line("items"), run.line("in place")}


def test_workers_know_which_loader_they_serve(tmp_path):
    body = """
    slow = lambda _: time.sleep(0.02)
    model = mlp()
    for _ in zip(*(DataLoader(range(20), num_workers=count, collate_fn=slow) for count in (1, 2))):
        model(torch.ones(4)).sum().backward()
    """
    query = "SELECT count(DISTINCT worker) FROM samples WHERE worker IS NOT NULL GROUP BY loader ORDER BY loader"
    assert record(tmp_path, body).sql(query) == [(1,), (2,)]


def test_of_two_busy_loaders_the_one_that_is_waited_for_is_named(tmp_path, monkeypatch):
    """One worker always loads, at line 5. The other loader's three load for 70% of the time, at line 9."""
    getting = ["site-packages/torch/utils/data/dataloader.py", 1, "_MultiProcessingDataLoaderIter._get_data", False]
    monkeypatch.setitem(made_logs._PLACES, "workers", (getting, None))
    monkeypatch.setattr(stepscope, "load", lambda folder: folder)
    made_logs.run_of(tmp_path, [made_logs.step(20, 1, Part(Call.FETCH, "workers", 30, 0))] * 30)
    monkeypatch.undo()
    (workers := tmp_path / layout.PROCESSES / "host-1" / layout.WORKERS).mkdir()
    fetch = ["site-packages/torch/utils/data/_utils/fetch.py", 1, "_MapDatasetFetcher.fetch", False]
    for pid, loader, line, tenths in ((11, 1, 5, 10), (12, 2, 9, 7), (13, 2, 9, 7), (14, 2, 9, 7)):
        times = range(made_logs._BEGAN, made_logs._BEGAN + 1500 * MS, 5 * MS)
        log = {
            "facts": [{"pid": pid}],
            "sites": [fetch, ["data.py", line, "__getitem__", True], ["queues.py", 1, "get", False]],
            "stacks": [[-1, 0], [0, 1], [-1, 2]],
            "samples": [[time, time + 5 * MS, 1 if at % 10 < tenths else 2] for at, time in enumerate(times)],
        }
        (workers / f"{pid}-{loader}.jsonl").write_text(json.dumps(log) + "\n")
    (finding,) = [each for each in stepscope.load(tmp_path).summary().findings if each["kind"] == "input_wait"]
    assert (finding["title"], finding["line"]) == ("Waiting for 1 DataLoader worker", 5)


def test_elementwise_operators_on_separate_tensors_are_no_chain(tmp_path):
    body = """
    class Model(nn.Module):
        def forward(self, a, b, c):
            return a.abs(), b.neg(), c.floor()
    model, inputs = Model(), torch.rand(3, 1 << 20).unbind()
    for _ in range(25):
        model(*inputs), torch.ones(2).sin().cos()
    """
    run = record(tmp_path, body)
    fusible = dict(run.sql("SELECT name[7:], is_fusible FROM inspected_operators WHERE name != 'aten::ones'"))
    assert fusible == {"abs": False, "neg": False, "floor": False, "sin": True, "cos": True}
    assert "unfused" not in {each["kind"] for each in run.profile.summary().findings}
