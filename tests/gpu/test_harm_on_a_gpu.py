"""A job on a GPU runs, forks, captures and exits as it does unrecorded, and is left no slower."""

import json
import os

import pytest
import torch

from gpus import record, sines_by_step, standin
from programs import bare, plain

AS_CUDA_12_4 = 'torch.version.cuda = "12.4"\n'
CAPTURE = """
x = torch.ones(8, device="cuda")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    x.cos_()
"""
ATTACHED_IN_STEPS = """
attached = []
step = train({steps}, lambda number: is_attached() and attached.append(number))
say(attached, standin.standin_cupti_attachments())
"""


def said(run):
    return [json.loads(line) for line in run.process.stdout.splitlines()]


def test_output_and_forked_children_are_as_in_a_bare_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOGRAD_SHUTDOWN_WAIT_LIMIT", "0")  # or a bare child waits for threads that it lacks
    body = """
        import multiprocessing
        def collect(number):
            gc.collect()
            return number
        def fork(number=0):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                say(pool.map_async(collect, [1, 2]).get(60))
            if not (child := os.fork()):
                gc.collect()
                sys.exit(7)
            say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        # With CUPTI attached, warming up, recording and detached.
        step = train(12, lambda number: number in (0, 3, 5, 10) and fork(), optimizes=False)
        say(sines_in_own_profile(step))
    """
    run = record(tmp_path, body, fresh=True)
    alone = plain(run.script)
    assert said(run) == [[[1, 2]], [7]] * 4 + [[1]]
    assert run.process.stdout == alone.stdout

    def messages(stderr):
        return [line.partition("] ")[2] for line in stderr.splitlines()]

    assert messages(run.programs_stderr) == messages(alone.stderr)  # Kineto's own, for the program's profiler
    assert sines_by_step(run.profile) == {5: 1, 6: 1, 7: 1}


@pytest.mark.parametrize("steps", [0, 3, 4, 6], ids=["opening", "between windows", "warming up", "recording"])
def test_the_programs_own_profiler_gets_its_kernels_whenever_it_starts(tmp_path, steps):
    body = f"""
        step = train({steps})
        say([sines_in_own_profile(step) for _ in range(14)])
    """
    assert said(record(tmp_path, body)) == [[[1] * 14]]


def test_a_child_forked_after_a_profile_survives_its_garbage(tmp_path):
    body = """
        gc.disable()
        with stepscope.profile():
            train(3)
        if not (child := os.fork()):
            gc.collect()
            os._exit(7)
        say(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert bare(record(tmp_path, body).script).stdout == "[7]\n"


@standin
@pytest.mark.parametrize(
    ("flags", "steps", "attached", "attachments"),
    [((), 12, range(9), 1), (("--window-start", 20), 27, range(16, 24), 2)],
    ids=["default", "late"],
)
def test_cupti_is_attached_once_for_windows_that_are_close(tmp_path, flags, steps, attached, attachments):
    run = record(tmp_path, ATTACHED_IN_STEPS.format(steps=steps), *flags)
    assert said(run) == [[list(attached), attachments]]


@standin
def test_the_programs_own_teardown_setting_costs_no_window_its_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    run = record(tmp_path, ATTACHED_IN_STEPS.format(steps=12))
    assert said(run) == [[list(range(9)), 1]]
    assert sines_by_step(run.profile) == {5: 1, 6: 1, 7: 1}


@standin
@pytest.mark.parametrize("steps", [3, 4], ids=["between windows", "warming up"])
def test_cupti_outlasts_a_lull_before_the_window_but_not_the_end_of_the_steps(tmp_path, steps):
    body = f"""
        from stepscope.capture.windows import gpu_tracing
        def idle(seconds):
            deadline = time.monotonic() + seconds
            while is_attached() and time.monotonic() < deadline:
                time.sleep(0.01)
            say(is_attached(), standin.standin_cupti_detaching_thread() == threading.get_native_id())
        step = train({steps})
        gpu_tracing.IDLE_SECONDS = 0
        idle(1.5)
        gpu_tracing.IDLE_SECONDS_BEFORE_A_WINDOW = 0
        idle(30)
        gpu_tracing.IDLE_SECONDS = gpu_tracing.IDLE_SECONDS_BEFORE_A_WINDOW = 100
        for _ in range(8):
            step()
    """
    run = record(tmp_path, body)
    assert said(run) == [[True, False], [False, True]]
    assert sines_by_step(run.profile) == {5: 1, 6: 1, 7: 1}


@standin
@pytest.mark.parametrize("cycles", [2 * 10**9, 10**15], ids=["for a while", "for good"])
def test_cupti_is_not_detached_from_a_busy_device(tmp_path, cycles):
    body = f"""
        from stepscope.capture.windows import gpu_tracing
        from stepscope.capture.torch_internals import cuda
        cuda._WAIT_FOR_SIDE_STREAMS_SECONDS, gpu_tracing._SECONDS_BETWEEN_ATTEMPTS = 0.01, 0
        side = torch.cuda.Stream()
        def occupy(number):
            if number == 6:
                with torch.cuda.stream(side):
                    torch.cuda._sleep({cycles})
            elif number == 7:
                say(is_attached(), side.query())
                time.sleep(2)
        train(12, occupy)
        say(is_attached())
    """
    run, stays = record(tmp_path, body), cycles == 10**15
    assert said(run) == [[True, False], [stays]]
    assert ("cupti_attached" in run.warnings) == stays


@standin
@pytest.mark.parametrize(
    ("own", "stays"),
    [
        ("torch.autograd.profiler.emit_nvtx()", False),
        ("torch.autograd.profiler.profile()", False),
        ("torch.profiler.profile()", True),
    ],
    ids=["NVTX", "CPU", "GPU"],
)
@pytest.mark.parametrize("step", [2, 9], ids=["attached", "detached"])
def test_after_the_programs_own_profiler_cupti_stays_only_if_that_traced_the_gpu(tmp_path, own, stays, step):
    body = f"""
        def profile(number):
            if number == {step}:
                with {own}:
                    pass
        train(25, profile)
        say(is_attached())
    """
    assert said(record(tmp_path, body)) == [[stays]]


@standin
def test_cupti_is_not_detached_at_exit(tmp_path):
    body = """
        import atexit
        atexit.register(lambda: say(is_attached()))
        stepscope.profile().start()
        train(2)
    """
    assert bare(record(tmp_path, body).script).stdout == "[true]\n"


@standin
@pytest.mark.parametrize(
    ("start", "variables", "cause"),
    [(AS_CUDA_12_4 + CAPTURE, {}, "before CUDA 12.6"), ("", {"TEARDOWN_CUPTI": "0"}, "TEARDOWN_CUPTI")],
    ids=["graphs on an old CUDA", "forbidden"],
)
def test_where_cupti_cannot_be_detached_only_the_user_can_have_it_attached(
    tmp_path, monkeypatch, start, variables, cause
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = record(tmp_path, body := start + ATTACHED_IN_STEPS.format(steps=10))
    assert (said(run), run.kinds) == ([[[], 0]], "t" * 10)
    (message,) = [each["message"] for each in run.profile.summary().warnings if each["code"] == "window_withheld"]
    assert cause in message and "--kernels" in message

    run = record(tmp_path, body, "--force", "--kernels")
    assert said(run)[0][0][-1] == 9
    assert sines_by_step(run.profile) == {5: 1, 6: 1, 7: 1}
    assert "cupti_attached" in run.warnings


@standin
def test_an_old_cuda_is_detached_from_but_not_attached_to_again_once_there_are_graphs(tmp_path):
    body = AS_CUDA_12_4 + ATTACHED_IN_STEPS.format(steps=10) + CAPTURE + "with stepscope.profile(): say(is_attached())"
    run = record(tmp_path, body)
    assert said(run) == [[list(range(1, 9)), 1], [False]]
    assert "can crash" in run.programs_stderr


def test_a_job_that_has_not_touched_its_gpu_can_still_choose_it(tmp_path):
    body = """
        model = mlp()
        for _ in range(10):
            model(torch.ones(8, 4))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        say(torch.cuda.is_available())
    """
    run = record(tmp_path, body, fresh=True)
    assert (said(run), run.kinds) == ([[False]], "i" * 10)
    assert "window_withheld" in run.warnings


@pytest.mark.parametrize(("steps", "operators"), [(10, 3), (2, 1)])
def test_a_job_with_its_gpu_hidden_gets_operators(tmp_path, steps, operators):
    body = f"""
        model = mlp()
        for _ in range({steps}):
            model(torch.ones(8, 4))
    """
    run = record(tmp_path, body, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert run.calls("aten::relu") == operators


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_no_context_or_stream_is_made_that_the_job_would_not_make(tmp_path):
    body = """
        train(10, device="cuda:1")
        first_of_pool = torch.cuda.Stream(stream_id=3, device_index=1, device_type=1)
        say(torch._C._cuda_hasPrimaryContext(0), first_of_pool.cuda_stream)
    """
    run = record(tmp_path, body)
    assert run.process.stdout == bare(run.script).stdout == "[false, 0]\n"
    assert run.sql("SELECT DISTINCT device FROM device_events") == [(1,)]


# torch's native class stands for an extension whose captures torch does not hear of.
@pytest.mark.parametrize("graph", ["torch.cuda.CUDAGraph", "torch._C._CUDAGraph"], ids=["torch's", "another's"])
def test_a_capture_on_another_thread_is_not_spoiled(tmp_path, graph):
    body = f"""
        import stepscope.capture.watching.device_clock as clock
        clock._READ_EVERY_NS = 0
        x, begun, may_end, outcome = torch.ones(8, device="cuda"), threading.Event(), threading.Event(), []
        def capture():
            with torch.cuda.stream(torch.cuda.Stream()):
                graph = {graph}.__new__({graph}, False)
                graph.__init__(False)
                graph.capture_begin(pool=torch.cuda.graph_pool_handle(), capture_error_mode="global")
                x.cos_()
                begun.set()
                may_end.wait()
                graph.capture_end()
                outcome.append("captured")
        thread, first = threading.Thread(target=capture), 3
        def steer(number):
            if number == first:
                thread.start()
                begun.wait()
            elif number == first + 4:
                may_end.set()
                thread.join()
        x.cos_()
        train(20, steer)
        say(outcome)
    """
    run = record(tmp_path, body)
    assert said(run) == [[["captured"]]]
    assert list(sines_by_step(run.profile).values()) == [1, 1, 1]
    assert {step["clock"] for step in run.steps[1:]} == {"device"}


@standin
@pytest.mark.parametrize("steps", [6, 12], ids=["in the window", "after it"])
def test_a_watchdogs_exit_does_not_wait_for_a_wedged_driver(tmp_path, steps):
    body = f"train({steps}, optimizes=False); standin.standin_freeze(); os._exit(3)"
    run = record(tmp_path, body, status=3, fresh=True)
    assert run.kinds == "t" * steps


def test_a_child_that_multiprocessing_ends_keeps_its_window(tmp_path):
    body = """
        import multiprocessing
        def work():
            torch.set_num_threads(1)  # Otherwise autograd's threads race to renew torch's pool after the fork.
            train(7)
        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    """
    assert sines_by_step(record(tmp_path, body).profile) == {5: 1, 6: 1}


@standin
@pytest.mark.parametrize("around", ["contextlib.nullcontext()", "stepscope.profile()"], ids=["run", "profile"])
def test_a_kernel_that_never_ends_keeps_nothing_waiting_and_no_profiler_running(tmp_path, around):
    body = f"""
        import contextlib
        from stepscope.capture.torch_internals import cuda
        cuda._WAIT_SECONDS = 0.2
        with {around}:
            train(6)
            torch.cuda._sleep(10**15)
    """
    run = record(tmp_path, body)
    assert 5 in sines_by_step(run.profile)
    assert "launches_without_kernel" in run.warnings and "window_lost" not in run.warnings


@pytest.mark.parametrize("failing_step", [3, 5, 10], ids=["warming up", "in the window", "after it"])
def test_a_device_side_assert_ends_the_program_as_it_would_alone(tmp_path, failing_step):
    body = f"""
        def check(number):
            torch._assert_async(torch.tensor(number != {failing_step}).cuda())
            torch.cuda.synchronize()
        train(12, check)
    """
    run = record(tmp_path, body, status=1)
    assert "device-side assert" in run.programs_stderr
    assert "~CUDAEvent" not in run.programs_stderr and "stepscope" not in run.programs_stderr
    assert run.kinds == "t" * (failing_step + 1)
