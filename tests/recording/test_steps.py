"""Steps are found in real loops of every common shape, with no help."""

from statistics import median

import pytest

from programs import MS, record

TRAINING = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""

# The loop, the kind of each step, the samples in its last, and an operator with its calls in a window of three steps.
LOOPS = {
    "accumulation": (
        TRAINING
        + """
for index, (x,) in enumerate(batches(40)):
    model(x).sum().backward()
    if index % 4 == 3:
        optimizer.step(); optimizer.zero_grad()
""",
        "t" * 10,
        32,
        ("aten::relu", 12),
    ),
    "two optimizers": (
        """
generator, critic = mlp(), mlp()
optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
for (real,) in batches(10):
    with torch.no_grad():
        fake = generator(torch.randn(8, 4))
    (critic(fake) - critic(real)).mean().backward()
    optimizers[1].step(); optimizers[1].zero_grad()
    (-critic(generator(torch.randn(8, 4)))).mean().backward()
    optimizers[0].step(); optimizers[0].zero_grad()
""",
        "t" * 10,
        8,
        ("aten::relu", 15),
    ),
    "evaluation between epochs, and before them": (
        TRAINING
        + """
criterion = nn.MSELoss()
def evaluate():
    model.eval()
    with torch.no_grad():
        for (x,) in batches(7, 5):
            criterion(model(x), x)
    model.train()
evaluate()
for _ in range(2):
    for (x,) in batches(9):
        optimizer.zero_grad(); criterion(model(x), x).backward(); optimizer.step()
    evaluate()
""",
        "e" * 7 + ("t" * 9 + "e" * 7) * 2,
        5,
        ("MseLossBackward0", 3),
    ),
    "a teacher under no_grad, and a closure": (
        TRAINING
        + """
teacher = mlp().eval()
for _ in range(10):
    def closure():
        x = torch.randn(6, 4)
        with torch.no_grad():
            target = teacher(x)
        (model(x) - target).square().mean().backward()
    optimizer.step(closure)
""",
        "t" * 10,
        6,
        ("aten::relu", 6),
    ),
    "inference from a loader": (
        """
encoder, decoder = mlp().eval(), mlp().eval()
with torch.inference_mode():
    for (x,) in batches(12):
        decoder(encoder(x))
""",
        "i" * 12,
        8,
        ("aten::relu", 6),
    ),
    "inference with no loader and no no_grad": (
        """
encoder, decoder = mlp(), mlp()
for _ in range(12):
    x = encoder(torch.randn(3, 4))
    for _ in range(2):
        x = decoder(x)
""",
        "i" * 12,
        3,
        ("aten::relu", 9),
    ),
    "a hand-written update": (
        """
weight = torch.randn(4, 4, requires_grad=True)
for _ in range(12):
    (torch.randn(8, 4) @ weight).relu().sum().backward()
    with torch.no_grad():
        weight -= 0.01 * weight.grad
        weight.grad = None
""",
        "t" * 12,
        None,
        ("aten::relu", 3),
    ),
    "stepscope.step() over the optimizer": (
        TRAINING
        + """
import stepscope
for _ in range(10):
    for _ in range(3):
        model(torch.randn(8, 4)).sum().backward(); optimizer.step()
    stepscope.step()
""",
        "t" * 10,
        None,
        ("aten::relu", 9),
    ),
    "stepscope.step() in a loop of bare tensors": (
        """
import stepscope
for _ in range(11):
    torch.randn(8, 8).relu()
    stepscope.step()
""",
        "o" * 11,
        None,
        ("aten::relu", 3),
    ),
    "optimizers that step in backward hooks": (
        """
model = mlp()
optimizers = {parameter: torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()}
for parameter in optimizers:
    parameter.register_post_accumulate_grad_hook(lambda parameter: optimizers[parameter].step())
for _ in range(10):
    model(torch.randn(8, 4)).sum().backward()
""",
        "t" * 10,
        8,
        ("aten::relu", 3),
    ),
    "acting on one state and learning from many": (
        TRAINING
        + """
for _ in range(10):
    with torch.no_grad():
        model(torch.randn(1, 4))
    model(torch.randn(128, 4)).sum().backward(); optimizer.step()
""",
        "t" * 10,
        1,
        ("aten::relu", 6),
    ),
    "batches with time first": (
        TRAINING
        + """
for x in DataLoader(torch.randn(640, 10, 4), 64, collate_fn=nn.utils.rnn.pad_sequence):
    model(x).sum().backward(); optimizer.step()
""",
        "t" * 10,
        64,
        ("aten::relu", 3),
    ),
    "a smaller last batch": (
        "model = mlp()\nfor x in DataLoader(torch.randn(75, 4), 8): model(x).sum().backward()",
        "t" * 10,
        3,
        ("aten::relu", 3),
    ),
    "a loop on another thread": (
        TRAINING
        + """
import threading
def train():
    for (x,) in batches(10):
        model(x).sum().backward(); optimizer.step()
thread = threading.Thread(target=train)
thread.start(); thread.join()
""",
        "t" * 10,
        8,
        ("aten::relu", 3),
    ),
}


@pytest.mark.parametrize(("body", "kinds", "samples", "in_window"), LOOPS.values(), ids=LOOPS)
@pytest.mark.slow(keep=1)
def test_steps_are_found_and_the_window_covers_three(tmp_path, body, kinds, samples, in_window):
    recorded = record(tmp_path, body)
    assert recorded.kinds == kinds
    assert samples is None or recorded.steps[-1]["samples"] == samples
    operator, calls = in_window
    assert recorded.calls(operator) == calls
    assert recorded.profile.summary().recorded_steps == pytest.approx(3, abs=0.05)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A sleep lasts at least as long as asked, so each phase has a known floor that no other phase can reach."""
    body = """
        gc.unfreeze()  # so that collecting takes as long as in any job
        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 4 * 16
            def __getitem__(self, index):
                time.sleep(0.02)  # load
                return torch.ones(4)
        class SlowBackward(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()
            @staticmethod
            def backward(ctx, gradient):
                time.sleep(0.1)  # backward
                return gradient
        class Model(nn.Linear):
            def forward(self, x):
                time.sleep(0.1 if seen else 0.6)  # forward
                return SlowBackward.apply(super().forward(x))
        class Optimizer(torch.optim.SGD):
            def step(self):
                time.sleep(0.01)
                super().step()
        time.sleep(0.5)  # start-up
        model, seen = Model(4, 4), []
        optimizer = Optimizer(model.parameters(), lr=0.01)
        for x in DataLoader(Data(), batch_size=4):
            model(x).sum().backward()
            start = time.perf_counter_ns()
            gc.collect()  # collect
            seen.append(time.perf_counter_ns() - start)
            optimizer.step()
        print(*seen)
    """
    return record(tmp_path_factory.mktemp("planted"), body)


@pytest.mark.slow
def test_each_phase_gets_what_was_planted_in_it(planted):
    collecting = [int(each) for each in planted.process.stdout.split()]
    for step, collected in zip(planted.steps, collecting, strict=True):
        floors = {"input": 80 * MS, "forward": 100 * MS, "backward": 100 * MS, "optimizer": 10 * MS, "other": collected}
        assert all(step[f"{phase}_ns"] >= floor for phase, floor in floors.items()), step
        assert sum(step[f"{phase}_ns"] for phase in floors) == step["duration_ns"]
    assert median(step["gc_ns"] / own for step, own in zip(planted.steps, collecting, strict=True)) == pytest.approx(
        1, abs=0.05
    )
    assert all(step["resident_bytes"] > 50e6 for step in planted.steps)


def test_start_up_warm_up_and_the_window_stay_out_of_the_step_time(planted):
    summary, steps = planted.profile.summary(), planted.steps
    assert summary.steps == 16
    assert summary.startup_ns >= 500 * MS
    assert steps[0]["warmup"] and summary.warmup_ns >= 600 * MS
    assert [step["step"] for step in steps if step["recorded"] == 1] == [0, 2, 5, 6, 7, 8, 9]
    steady = [step["duration_ns"] for step in steps if not step["warmup"] and not step["recorded"]]
    assert summary.step_ns == pytest.approx(median(steady), abs=1)
    assert summary.samples_per_second == pytest.approx(4e9 * len(steady) / sum(steady))


def test_lines_are_weighted_by_elapsed_time_even_when_the_gil_is_held(planted):
    table = planted.profile.lines()
    by_line = {row["line"]: row for row in table.rows}
    steady = [step for step in planted.steps if step["steady"]]

    def spent(phase):
        return pytest.approx(sum(step[f"{phase}_ns"] for step in steady), rel=0.2)

    assert by_line[planted.line("collect")]["time_ns"] == spent("other")
    assert by_line[planted.line("load")]["time_ns"] == spent("input")
    assert by_line[planted.line("forward")]["time_ns"] == spent("forward")
    assert by_line[planted.line("backward")]["backward_ns"] == spent("backward")
    assert sum(row["time_ns"] for row in table.rows) + table.unattributed_ns == sum(s["duration_ns"] for s in steady)
    assert {row["file"] for row in table.rows} == {str(planted.script)}
    assert planted.line("start-up") not in by_line
    assert planted.line("start-up") in {row["line"] for row in planted.profile.lines(whole_run=True).rows}


@pytest.mark.slow
def test_a_program_with_no_loop_gets_lines_and_operators(tmp_path):
    body = """
        x = torch.randn(300, 300)
        y = x @ x  # product
        time.sleep(0.4)  # sleep
    """
    recorded = record(tmp_path, body, fresh=True)
    summary = recorded.profile.summary()
    assert (summary.steps, summary.step_ns) == (0, None)
    assert "no_steps" in recorded.warnings
    assert recorded.sql("SELECT line FROM events WHERE name = 'aten::mm'") == [(recorded.line("product"),)]
    by_line = {row["line"]: row["time_ns"] for row in recorded.profile.lines().rows}
    assert by_line[recorded.line("sleep")] > 300 * MS


@pytest.mark.parametrize("steps", [3, 5])
def test_a_loop_that_ends_before_the_window_keeps_its_first_step(tmp_path, steps):
    recorded = record(tmp_path, f"{TRAINING}for (x,) in batches({steps}): model(x).sum().backward(); optimizer.step()")
    assert recorded.kinds == "t" * steps
    assert recorded.calls("ReluBackward0") == 1
    assert "window_in_warmup" in recorded.warnings


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
@pytest.mark.slow
def test_a_slow_collate_shows_as_input_wait_and_inside_the_workers(tmp_path, start_method):
    body = f"""
        def collate(items):
            time.sleep(0.1)  # collate
            return torch.stack(items)
        if __name__ == "__main__":
            model = mlp()
            loader = DataLoader(
                torch.randn(80, 4), 4, num_workers=2, collate_fn=collate, multiprocessing_context="{start_method}"
            )
            for x in loader:
                model(x).sum().backward()
    """
    recorded = record(tmp_path, body)
    summary = recorded.profile.summary()
    assert len(summary.processes) == 1
    assert summary.steps == 20
    assert summary.phases["input_ns"] > 0.5 * summary.step_mean_ns
    assert summary.worker_lines[0]["line"] == recorded.line("collate")


@pytest.mark.slow
def test_work_between_modules_is_forward_and_a_compiled_update_is_not(tmp_path):
    body = """
        first, second = mlp(), mlp()
        @torch.compiler.disable
        def wait():
            time.sleep(0.1)
        @torch.compile(backend="eager")
        def update(parameter):
            wait()
            parameter.add_(parameter.grad, alpha=-0.01)
        class Optimizer(torch.optim.Optimizer):
            def step(self, closure):
                closure()
                with torch.no_grad():
                    update(first[0].weight)
        def closure():
            time.sleep(0.05)
            x = first(torch.randn(8, 4))
            time.sleep(0.05)
            second(x).sum().backward()
        optimizer = Optimizer(first.parameters(), {})
        for _ in range(10):
            optimizer.step(closure)
    """
    steps = record(tmp_path, body).steps
    assert len(steps) == 10
    assert all(min(step["forward_ns"], step["optimizer_ns"]) >= 100 * MS for step in steps)


def test_a_functional_model_has_a_forward_even_if_a_module_ran_once(tmp_path):
    body = """
        weight = nn.Identity()(torch.randn(4, requires_grad=True))
        for _ in range(6):
            time.sleep(0.03)
            weight.sum().backward()
    """
    recorded = record(tmp_path, body)
    assert all(step["forward_ns"] >= 30 * MS for step in recorded.steps)
    assert recorded.warnings["forward_inferred"] == 5


def test_a_last_inference_step_whose_end_was_not_seen_is_not_steady(tmp_path):
    recorded = record(tmp_path, "model = mlp()\nfor _ in range(3): model(torch.ones(4)); time.sleep(0.2)")
    assert [step["steady"] for step in recorded.steps] == [False, True, False]
    assert recorded.profile.summary().step_ns >= 200 * MS
