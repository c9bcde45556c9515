"""Programs that use the parts of Python and torch which a recording touches end as they do bare."""

import subprocess

import pytest

import stepscope
from harness import BACKWARD_ONLY, MIB, TRAINING, compare
from programs import PRELUDE


def windows(run):
    return run.sql("SELECT ended_by FROM windows WHERE state = 'saved' AND NOT (only_memory OR inspects)")


def shapes_of_relu(run):
    return run.sql("SELECT shapes, count(*) FROM events WHERE name = 'aten::relu' GROUP BY ALL")


SWAPS = {
    "in every step": "swap(); model.double().float()",
    "in backward": "number == 6 and model[0].weight.register_hook(lambda _: swap())",
    "on a thread that is waited for": "number == 6 and pool.submit(swap).result()",
}


@pytest.mark.parametrize("swap", SWAPS.values(), ids=SWAPS)
def test_tensors_can_be_swapped_and_shapes_are_kept(tmp_path, swap):
    body = f"""
        from concurrent.futures import ThreadPoolExecutor
        torch.__future__.set_swap_module_params_on_conversion(True)
        a, b, pool = torch.zeros(4), torch.ones(4), ThreadPoolExecutor(1)
        swap = lambda: torch.utils.swap_tensors(a, b)
        for number in range(14):
            a.add_(b)
            {swap}
            step()
        torch.utils.swap_tensors(a, b)  # past the window, so it raises if a count was left wrong
        print(a, b)
    """
    run = compare(tmp_path, body, fresh=False)
    assert shapes_of_relu(run) == [("[[8, 16]]", 3)] and "shapes_withheld" not in run.warnings


def test_tensors_can_be_swapped_inside_a_profile(tmp_path):
    body = """
        import stepscope
        a, b = torch.zeros(4), torch.ones(4)
        with stepscope.profile(__file__ + "-own", force=True) as profile:
            for _ in range(3):
                step()
                torch.utils.swap_tensors(a.add_(b), b)
        print(a, b, [row["calls"] for row in profile.load().ops().rows if row["name"] == "aten::relu"])
    """
    assert compare(tmp_path, body, fresh=False).process.stdout.endswith("[3]\n")


KEEPERS = {
    "vmap": "torch.vmap(lambda row: (row * 2).tanh().sum())(x)",
    "vjp": "torch.func.vjp(lambda x: (x * 2).tanh(), x)[1](x)",
    "jacobian": "torch.autograd.functional.jacobian(lambda v: (v * 2).tanh(), x[0], vectorize=True)",
    "sparse": "x.tanh().to_sparse_csr() @ x[0]",
}


@pytest.mark.parametrize("work", KEEPERS.values(), ids=KEEPERS)
def test_shapes_do_not_keep_temporaries_alive(tmp_path, work):
    body = f"""
        import warnings
        warnings.simplefilter("ignore")
        x = torch.randn(1000, 1000)
        for _ in range(10):
            for _ in range({5 if "sparse" in work else 8}):
                {work}
            step()
    """
    # One step's temporaries would take more.
    run = compare(tmp_path, body, prelude=PRELUDE + TRAINING, more_memory=150 * MIB, fresh=False)
    assert run.calls("aten::tanh") >= 15 and "shapes_withheld" in run.warnings


def test_a_small_transform_and_a_leak_cost_no_shapes(tmp_path):
    body = """
        kept = []
        for _ in range(10):
            torch.vmap(torch.tanh)(torch.ones(2, 2))
            kept.append(torch.empty(20 << 20))
            step()
    """
    run = compare(tmp_path, body, fresh=False)
    assert run.calls("aten::tanh") >= 3 and shapes_of_relu(run) == [("[[8, 16]]", 3)]
    assert not {"transforms_not_recorded", "shapes_withheld"} & run.warnings.keys()


def test_a_profiler_inside_backward_gets_its_events(tmp_path):
    body = """
        def own(*_):
            with torch.profiler.profile() as profiler:
                torch.ones(2).sin()
            print(sum(event.count for event in profiler.key_averages() if event.key == "aten::sin"))
        for number in range(10):
            if number == 6:
                (output := model(torch.ones(4))).register_hook(own)
                output.sum().backward()
            step()
        own()
    """
    assert compare(tmp_path, body, fresh=False).process.stdout == "1\n1\n"


def test_one_long_call_cannot_overfill_the_window(tmp_path):
    body = """
        import warnings
        warnings.simplefilter("ignore")
        @torch.jit.script
        def simulate(x: torch.Tensor, count: int):
            for _ in range(count):
                x = x.neg()
            return x
        for number in range(10):
            simulate(torch.ones(2), 1_000_000 if number == 5 else 1)
            step()
        with torch.profiler.profile() as own:
            step()
        print(sum(event.count for event in own.key_averages() if event.key == "aten::relu"))
    """
    run = compare(tmp_path, body, "--window-events", 20_000, more_memory=500 * MIB, fresh=False)  # it would take 4 GB
    assert 20_000 <= run.calls("aten::neg") < 150_000
    assert windows(run) == [("events",)] and "window_shortened" in run.warnings


PROFILES = {
    "torch's": (
        "torch.profiler.profile()",
        "sum(event.count for event in own.key_averages() if event.key == 'aten::relu')",
    ),
    "ours": (
        "stepscope.profile(f'{__file__}-{os.getpid()}', force=True)",
        "sum(row['calls'] for row in own.load().ops().rows if row['name'] == 'aten::relu')",
    ),
}


@pytest.mark.parametrize(("profile", "count"), PROFILES.values(), ids=PROFILES)
def test_a_profiler_on_a_thread_that_the_loop_waits_for_starts_at_once(tmp_path, profile, count):
    body = f"""
        import concurrent.futures, stepscope
        def evaluate():
            with {profile} as own:
                model(torch.ones(4))
            return {count}
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            for number in range(14):
                with torch.profiler.record_function("step"):
                    step()
                    if number == 5:
                        print(pool.submit(evaluate).result(timeout=50))
        print(evaluate())
    """
    run = compare(tmp_path, body, fresh=False)
    assert run.process.stdout == "1\n1\n"
    assert len(run.steps) >= 14


def test_forked_children_profile_swap_and_run_their_exit_handlers(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0")  # or a bare child waits for threads that it lacks
    body = """
        import ctypes
        import torch._inductor.config  # or each child's profiler would, for seconds
        libc, a, b = ctypes.CDLL(None), torch.zeros(4), torch.ones(4)
        libc["__cxa_atexit"](libc.puts, farewell := b"C's exit handler", None)
        for number in range(11):
            with torch.profiler.record_function("step"):
                a.add_(b)
                if number in (0, 6, 10):
                    if not (child := os.fork()):
                        torch.utils.swap_tensors(a, b)
                        with torch.profiler.profile() as own:
                            model(torch.ones(4))
                        print(sum(event.count for event in own.key_averages() if event.key == "aten::addmm"))
                        break
                    print(os.waitpid(child, 0)[1], flush=True)
            step()
    """
    run = compare(tmp_path, body)
    assert run.process.stdout.startswith("2\nC's exit handler\n0\n" * 3)
    assert run.calls("aten::relu") == 3


def test_each_forked_trial_gets_operators(tmp_path):
    body = """
        import multiprocessing
        def trial(steps):
            for _ in range(steps):
                step()
        for steps in (12, 7, 1):
            child = multiprocessing.get_context("fork").Process(target=trial, args=[steps])
            child.start()
            child.join()
            print(child.exitcode)
    """
    run = compare(tmp_path, body, fresh=False)
    query = "SELECT count(*) FROM events WHERE name = 'aten::relu' GROUP BY process ORDER BY 1"
    assert run.sql(query) == [(1,), (2,), (3,)] and "unfinished" not in run.warnings


def test_the_interpreter_looks_as_it_does_bare(tmp_path):
    body = """
        import gc, threading
        from sys import gettrace
        def look():
            print(gettrace(), sys.getprofile(), sys.getswitchinterval(), threading.active_count(), gc.isenabled())
        look()
        for number in range(10):
            if number == 4:
                sys.setswitchinterval(0.002)
            if number == 5:
                before = gettrace()
                sys.settrace(lambda *_: None)
                sys.settrace(before)
            step()
            time.sleep(0.03)
            look()
    """
    run = compare(tmp_path, body)
    assert run.sql("SELECT count(*) FROM events WHERE name = 'aten::relu' AND path = '1'") == [(3,)]


def test_threads_share_the_gil_as_they_do_bare(tmp_path):
    body = """
        import threading, time
        # Two threads that only run library code take turns once in each switch interval, and after each sample.
        turns, ends = [0], time.monotonic() + 2
        source = "while monotonic() < ends:\\n    if turns[-1] != me: turns.append(me)"
        code = compile(source, threading.__file__, "exec")
        names = [{"monotonic": time.monotonic, "ends": ends, "turns": turns, "me": me} for me in (1, 2)]
        thread = threading.Thread(target=exec, args=(code, names[0]))
        thread.start()
        exec(code, names[1])
        thread.join()
        print(2 < len(turns) < 2 / 0.005 + 2 * 400)  # at 0.05 ms there are over 5,000
    """
    assert compare(tmp_path, body, prelude="").process.stdout == "True\n"


def test_brief_stretches_of_python_are_still_sampled_on_their_own_line(tmp_path):
    body = """
        import time
        for _ in range(600):
            end = time.perf_counter() + 0.002
            while time.perf_counter() < end: pass  # python
            time.sleep(0.002)  # sleep
    """
    run = compare(tmp_path, body, prelude="")
    times = {row["line"]: row["time_ns"] for row in run.profile.lines().rows}
    # A sampler that waited for the interval would get the GIL only in the sleep.
    assert times[run.line("python")] > 0.1 * times[run.line("sleep")]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_small_disk_is_left_to_the_checkpoint(small_disk):
    body = """
        deep = nn.Sequential(*[nn.Linear(2, 2) for _ in range(300)])
        for _ in range(12):
            deep(torch.ones(1, 2)).sum().backward()
        torch.save(torch.zeros(7 << 18), checkpoint := __file__ + ".pt")
        os.remove(checkpoint)
        print("saved")
    """
    run = compare(small_disk, body, fresh=False)
    assert (run.process.stdout, len(run.steps)) == ("saved\n", 12)
    assert "disk_nearly_full" in run.warnings


def test_a_job_of_greenlets_is_not_held_up_by_the_sampler(tmp_path):
    body = """
        import stepscope
        with stepscope.profile(__file__ + "-own", force=True) as profile:
            for _ in range(3):
                step()
                time.sleep(0.05)
        print("finished")
    """
    run = compare(tmp_path, body, prelude=f"import gevent.monkey; gevent.monkey.patch_all()\n{PRELUDE}{BACKWARD_ONLY}")
    assert (run.process.stdout, run.calls("aten::relu")) == ("finished\n", 3)
    assert stepscope.load(tmp_path / "program.py-own").sql("FROM samples").rows
