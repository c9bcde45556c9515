"""Every signal reaches the job once, and what its handler raises reaches the job's own code."""

import os
import signal
import textwrap
import time

import pytest

import programs
from harness import TRAINING, compare

# The handler notes the deepest file of ours that it interrupts, to show that the test reaches them.
RAISING = """
import gc, random as chance, signal, stepscope, traceback
class Preempted(Exception): pass
KINDS = Preempted, TimeoutError, RuntimeError, KeyboardInterrupt, AttributeError, SystemExit
chance, sent, caught, places, is_armed = chance.Random({seed}), [], [], set(), False
def handler(number, frame):
    global is_armed
    stack = [f'{{each.f_code.co_qualname}}:{{line}}' for each, line in traceback.walk_stack(frame)]
    while frame and "/stepscope/" not in frame.f_code.co_filename:
        frame = frame.f_back
    places.add(frame and os.path.basename(frame.f_code.co_filename))
    is_armed = False
    sent.append(chance.choice(KINDS)(" in ".join(stack[:6])))
    raise sent[-1]
signal.signal(signal.SIGALRM, handler)
# Python itself drops an exception in another library's finalizer, so the collector gets nothing of theirs to free.
gc.collect()
stepscope.annotate, list(batches(1))  # and Python's import swallows a TimeoutError
def interrupted(work, longest):
    global is_armed
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, longest ** chance.random() * 1e-5)
        work()
        while is_armed:
            try:
                gc.collect(0)
            finally:
                pass
        for _ in range(3):
            time.sleep(0)
    except BaseException as error:
        caught.append(error)
    torch.set_grad_enabled(True)
def verdict():
    print("lost", [error for error in sent if error not in caught], "others", [e for e in caught if e not in sent])
    with torch.profiler.profile() as own:
        step()
    print(sum(event.count for event in own.key_averages() if event.key == "aten::relu"), sys.gettrace())
    open(__file__ + ".places", "w").write(" ".join(map(str, places)))
for _ in range({warm_steps}):
    step()
"""


def record_raising(folder, body, *flags, seed, warm_steps=1, fresh=True):
    body = TRAINING + RAISING.format(seed=seed, warm_steps=warm_steps) + body
    run = programs.record(folder, body, *flags, fresh=fresh)
    assert run.process.stdout == "lost [] others []\n1 None\n"
    assert "Exception ignored" not in run.programs_stderr
    return run, set(run.script.with_suffix(".py.places").read_text().split())


def test_no_exception_is_lost_at_any_stage_of_a_run(tmp_path):
    body = """
def steps():
    for (x,) in batches(2):
        with stepscope.annotate("step", x):
            step()
for _ in range(1500):
    interrupted(steps, 3000)
verdict()
"""
    run, places = record_raising(tmp_path, body, "--window-steps", 100, "--memory-steps", 20, seed=1)
    assert places >= {"watch.py", "tracer.py", "line_log.py", "patches.py"}
    assert run.calls("aten::relu") > 20 and len(run.steps) > 20
    assert "window_lost" not in run.warnings


def test_no_exception_is_lost_while_profiles_start_and_stop(tmp_path):
    body = """
profiles = []
def profile():
    profiles.append(stepscope.profile(f"{__file__}-{len(profiles)}", collectors=chance.choice(COLLECTORS)))
    with profiles[-1]:
        step()
COLLECTORS = [stepscope.Operators] * 9 + [stepscope.Memory]
profile()
def interrupt_a_profile(longest):
    interrupted(profile, longest)
    profiles[-1].stop()  # as in any `with`, the exception may fall just before it is entered or left
for _ in range(120):
    interrupt_a_profile(10_000)
# On a busy machine all of those can come before the window opens, so later moments follow until one reaches it.
for _ in range(300):
    if places & {"kineto.py", "window.py"}:
        break
    interrupt_a_profile(200_000)
profile()
assert b"aten::relu" in profiles[-1].windows[0].trace.read_bytes()
verdict()
"""
    _, places = record_raising(tmp_path, body, seed=3, warm_steps=10, fresh=False)
    assert places & {"kineto.py", "window.py"} and len(places) > 4


def test_a_compiled_call_that_is_interrupted_as_it_begins_leaves_no_window_open(tmp_path):
    body = """
        compiled = torch.compile(model, backend="eager")
        def interrupt():
            raise TimeoutError
        class AfterOurs(list):
            def __iter__(self):
                yield from hooks
                if number == 6:
                    yield interrupt
        region, hooks = compiled.dynamo_ctx, compiled.dynamo_ctx.enter_exit_hooks
        region.__class__ = type("Region", (type(region),), {"enter_exit_hooks": property(lambda _: AfterOurs())})
        for number in range(14):
            try:
                compiled.forward(torch.randn(8, 4)).sum().backward()
            except TimeoutError:
                print("interrupted")
        print(torch.autograd._profiler_enabled())
    """
    run = programs.record(tmp_path, "model = mlp()" + textwrap.dedent(body))
    assert run.process.stdout == "interrupted\nFalse\n" and run.kinds == "t" * 13


def test_a_handler_may_stop_a_profile_while_its_window_opens_or_closes(tmp_path):
    body = """
        import itertools, signal, stepscope
        class Interrupting:
            def start(self, window): when == "start" and signal.raise_signal(signal.SIGUSR1)
            def stop(self, window): when == "stop" and signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, lambda *_: profile.stop())
        for when, skip, active in itertools.product(("start", "stop"), (0, 1), (2, 9)):
            collectors, schedule = [stepscope.Operators(), Interrupting()], stepscope.cycle(skip=skip, active=active)
            profile = stepscope.profile(__file__ + "-own", force=True, collectors=collectors, schedule=schedule)
            with profile:
                for _ in range(4):
                    step()
                    profile.step()
                is_on = torch.autograd._profiler_enabled()
            calls = sum(row["calls"] for row in profile.load().ops().rows if row["name"] == "aten::relu")
            print(calls, int(is_on), int(torch.autograd._profiler_enabled()), end=", ")
    """
    printed = compare(tmp_path, body, "--window-steps", 0, fresh=False).process.stdout
    assert printed.startswith("0 0 0, " * 4 + "2 0 0, 4 1 0, 2 0 0, 3 1 0, ")


def test_an_exception_in_a_collection_or_in_the_tracer_meets_the_programs_own_handlers(tmp_path):
    body = """
        import gc, signal
        def too_long(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, too_long)
        def spin():
            while True:
                try:
                    x = 1
                finally:
                    x = 2
        def collect():
            while True:
                gc.collect(0)
        for _ in range(10):
            for work in [spin, collect] * 10:
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    work()
                except TimeoutError:
                    print("timed out")
            step()
    """
    run = compare(tmp_path, body, "--window-events", 10**7, fresh=False)
    assert run.process.stdout.count("timed out") == 200
    assert run.sql("SELECT count(*) FROM events WHERE name = 'aten::relu' AND line IS NOT NULL") == [(3,)]


def test_handlers_look_and_behave_as_the_program_set_them(tmp_path):
    body = """
        import asyncio, faulthandler, signal, traceback
        def handler(number, frame):
            print("handled", number, frame.f_code.co_name)
            raise ValueError
        print(signal.signal(signal.SIGUSR1, handler), signal.getsignal(signal.SIGUSR1) is handler)
        print(signal.getsignal(signal.SIGINT), signal.pthread_sigmask(signal.SIG_BLOCK, []))
        faulthandler.register(signal.SIGUSR1, dump := open(__file__ + ".dump", "w+"), chain=True)
        for bad in [(signal.SIGKILL, handler), (signal.SIGUSR2, "no handler"), (999, handler)]:
            try:
                signal.signal(*bad)
            except Exception:
                traceback.print_exc()
        for _ in range(8):
            step()
            try:
                signal.raise_signal(signal.SIGUSR1)
            except ValueError:
                traceback.print_exc()
        print(open(dump.name).read().count("Current thread"), signal.signal(signal.SIGUSR1, signal.SIG_DFL) is handler)
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, print, "in the loop")
            signal.raise_signal(signal.SIGUSR2)
            await asyncio.sleep(0.1)
        asyncio.run(main())
        signal.raise_signal(signal.SIGINT)
    """
    run = compare(tmp_path, body)
    assert run.process.returncode == -signal.SIGINT
    assert run.process.stdout.count("handled") == 8 and run.process.stdout.count("in the loop") == 1


COUNTING = """
import signal, time
arrived = []
for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
    signal.signal(number, lambda number, _: arrived.append(number))
print(os.getpid(), flush=True)
while signal.SIGPWR not in arrived:
    time.sleep(0.01)
print(sorted(arrived))
sys.exit(3)
"""
NAMES = "TERM INT HUP QUIT USR1 USR2 ALRM XCPU URG WINCH VTALRM ABRT RTMIN RTMAX"
SIGNALS = [signal.Signals[f"SIG{name}"] for name in NAMES.split()]
SENDERS = {
    "the launcher": lambda launcher, job: [launcher],
    "the group": lambda launcher, job: [-launcher],
    "the launcher, then the job": lambda launcher, job: [launcher, job],
    "the job, then the launcher": lambda launcher, job: [job, launcher],
}


@pytest.mark.parametrize("targets", SENDERS.values(), ids=SENDERS)
def test_each_signal_arrives_once(tmp_path, targets):
    numbers = [*SIGNALS, signal.SIGTERM, signal.SIGTERM]

    def drive(process):
        job = int(process.stdout.readline())
        for number in numbers:
            for target in dict.fromkeys(targets(process.pid, job)):
                os.kill(target, number)
            time.sleep(0.05 if job == process.pid else 0.4)
        os.kill(process.pid, signal.SIGPWR)

    run = compare(tmp_path, COUNTING, prelude="", drive=drive)
    assert (run.process.stdout, run.process.returncode) == (f"{sorted(map(int, [*numbers, signal.SIGPWR]))}\n", 3)


@pytest.mark.parametrize("number", [signal.SIGXCPU, signal.SIGRTMIN + 1])
def test_a_signal_without_a_handler_ends_the_launcher_as_it_does_the_job(tmp_path, number):
    def drive(process):
        process.stdout.readline()
        process.send_signal(number)

    body = "import resource, time; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); print(flush=True); time.sleep(99)"
    assert compare(tmp_path, body, prelude="", drive=drive).process.returncode == -number


def test_a_job_that_is_stopped_for_a_while_goes_on(tmp_path):
    def drive(process):
        process.stdout.readline()
        for _ in range(2):
            os.killpg(process.pid, signal.SIGSTOP)
            time.sleep(1.2)
            os.killpg(process.pid, signal.SIGCONT)
            time.sleep(0.2)
        process.send_signal(signal.SIGPWR)

    assert compare(tmp_path, COUNTING, prelude="", drive=drive).process.returncode == 3
