"""Loops whose step is not one update, in real jobs."""

import pytest

from harness import compare
from programs import record
from properties.one_clock import assert_one_clock


@pytest.mark.slow
def test_acting_and_learning_are_one_step_and_the_window_holds_both(tmp_path):
    body = """
        actor, critic = mlp(), nn.Sequential(nn.Linear(4, 1), nn.Tanh())
        optimizer = torch.optim.SGD([*actor.parameters(), *critic.parameters()], lr=0.01)
        for _ in range(12):
            with torch.no_grad():
                for _ in range(16):
                    actor(torch.randn(2, 4)).argmax(1), critic(torch.randn(2, 4))
                    time.sleep(0.001)
                critic(torch.randn(2, 4))
            for batch in torch.randn(3, 10, 4):
                (actor(batch).sum() + critic(batch).sum()).backward()
                optimizer.step()
    """
    run = record(tmp_path, body)
    assert run.kinds == "t" * 12 and {step["samples"] for step in run.steps} == {32}
    assert min(step["other_ns"] for step in run.steps) > 15_000_000 and "steps_are_cycles" in run.warnings
    whole = "SELECT count(*) FROM events JOIN steps USING (step) WHERE name = 'aten::argmax' AND recorded > 0.99"
    assert run.sql(f"{whole} GROUP BY step") == [(16,), (16,)]
    assert "tiny_ops" not in {finding["kind"] for finding in run.profile.summary().findings}
    assert_one_clock(run.profile)


def test_a_critics_turns_and_the_generators_are_one_step(tmp_path):
    body = """
        critic, generator = mlp(), mlp()
        judging, making = (torch.optim.SGD(each.parameters(), lr=0.01) for each in (critic, generator))
        for number in range(1, 61):
            critic(torch.randn(8, 4)).sum().backward()
            judging.step()
            if number % 5 == 0:
                generator(torch.randn(8, 4)).tanh().sum().backward()
                making.step()
    """
    run = record(tmp_path, body)
    assert run.kinds == "t" * 12 and {step["samples"] for step in run.steps} == {40}
    assert (run.calls("aten::relu"), run.calls("aten::tanh")) == (18, 3)


# These calls come before the program shows itself to be a server, and outweigh all later ones.
SLOW_AT_FIRST = "model.register_forward_pre_hook(lambda *_: time.sleep(0.5 if len(results) < 2 else 0))"
SERVER = """
    import threading
    class Waiting(nn.Module):
        def forward(self, x):
            together.wait()
            return x
    layers = mlp()
    model = nn.Sequential({first}, layers)
    {compiling}
    def handle(results):
        with torch.no_grad():
            results.append(model(torch.ones(8, 4)).sum().item())
    results = []
    for size in [1] * 3 + [{at_once}] * 20:
        together = threading.Barrier(size)
        threads = [threading.Thread(target=handle, args=[results]) for _ in range(size)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    print(len(results), set(results), "torch._dynamo" in sys.modules and dict(torch._dynamo.utils.counters["stats"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("at_once", "first", "compiling"),
    [(3, "Waiting()", ""), (1, "nn.Identity()", f"model = torch.compile(model, backend='eager'); {SLOW_AT_FIRST}")],
    ids=["at once", "compiled"],
)
def test_a_thread_per_request_gives_calls_and_their_operators(tmp_path, at_once, first, compiling):
    run = compare(tmp_path, SERVER.format(at_once=at_once, first=first, compiling=compiling))
    summary = run.profile.summary()
    assert summary.kind == "call" and 20 * at_once < summary.steps <= 20 * at_once + 3
    assert run.sql("SELECT count(*) FROM steps WHERE concurrent") == [(20 * (at_once - 1),)]
    assert run.calls("aten::relu") == round(summary.recorded_steps) == 3
    assert run.profile.whatif(remove=["op=aten::linear"]).saving_ns > 0
    assert "at p50" in run.process.stderr and "p99" in run.process.stderr
    assert "3 recorded calls" in " ".join(str(summary).split())
    assert_one_clock(run.profile)


def test_training_is_recorded_while_actors_keep_calling_a_model(tmp_path):
    body = """
        import threading
        class Waiting(nn.Module):
            def forward(self, x):
                time.sleep(0.005)
        acting, model, is_done = Waiting(), mlp(), threading.Event()
        def act():
            while not is_done.is_set():
                acting(torch.ones(1))
        for _ in range(3):
            (thread := threading.Thread(target=acting, args=[torch.ones(1)])).start(), thread.join()
        [threading.Thread(target=act).start() for _ in range(3)]
        time.sleep(0.2)
        for _ in range(20):
            model(torch.randn(8, 4)).sum().backward()
            time.sleep(0.01)
        is_done.set()
    """
    run = record(tmp_path, body)
    assert run.kinds.count("t") == 20 and run.calls("aten::relu") == 3


def test_a_call_that_a_window_delays_has_ended_before_python_does(tmp_path):
    body = """
        import atexit, threading
        class Slow(nn.Module):
            def forward(self, x):
                if torch.autograd._profiler_enabled() and number > 4:
                    is_recorded.set(), time.sleep(1.5), print("ended", flush=True)
        model, is_recorded = Slow(), threading.Event()
        for number in range(20):
            (thread := threading.Thread(target=model, args=[torch.ones(1)], daemon=True)).start()
            while thread.is_alive() and not is_recorded.wait(0.01):
                pass
            if is_recorded.is_set():
                break
    """
    assert record(tmp_path, body, fresh=True).process.stdout == "ended\n"
