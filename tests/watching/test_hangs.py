"""Hangs and pauses in real jobs, most of them of several gloo ranks."""

import json
import os
import re
import signal
import time

import psutil
import pytest
import torch

import stepscope
from reading.terminal import command
from report.pages import content_of, report_of
from stepscope.launch.hangs.evidence import read_silence, silences
from stepscope.launch.hangs.verdict import read_hangs
from watching.jobs import running, until

HANGS = "The job hangs"
# Before 2.10, torch keeps no record of gloo's collectives by default.
MISMATCH = "it called barrier, where others called" if torch.__version__ >= "2.10" else "It waits in barrier"
DATA = """
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 1000
    def __getitem__(self, index):
        if index == 40 and rank == 1:
            {}  # odd
        return [torch.ones(4)]
"""
# Each has what comes before the loop, what rank 1 does in step 40, the kind, and words of the diagnosis.
PLANTED = {
    "the GIL": ("import re", "re.match('(a+)+$', 'a' * 99 + 'b')  # odd", "gil", "holds the GIL"),
    "stuck in C": ("import ctypes", "ctypes.PyDLL(None).sleep(10**6)  # odd", "gil", "holds the GIL"),
    "a sleep": ("", "time.sleep(10**6)  # odd", "sleep", "the other 2 have waited"),
    "a loop": ("", "while True: pass  # odd", "loop", "cannot end"),
    "a lock": ("lock = threading.Lock(); lock.acquire()", "lock.acquire()  # odd", "lock", "waits for a lock"),
    "a file": ("rank == 1 and os.mkfifo('shard')", "open('shard').read()  # odd", "file_system", "blocked on shard"),
    "a mismatch": ("", "dist.barrier()  # odd", "mismatched_collectives", MISMATCH),
    # A child keeps its sockets open, as a loader's workers do, so that the others get no error.
    "a dead rank": (
        "",
        "os.fork() or time.sleep(10**6); time.sleep(1.5); os.kill(os.getpid(), 9)  # odd",
        "dead_rank",
        "was killed by SIGKILL",
    ),
    "a stopped rank": ("", "os.kill(os.getpid(), signal.SIGSTOP)  # odd", "stopped", "kill -CONT"),
    "a stuck worker": (DATA.format("threading.Event().wait()"), "pass", "loader_worker", "which waits for a lock"),
}


def planted(before, fault, ranks="start_ranks(3)"):
    data = "DataLoader(Data(), num_workers=1)" if "class Data" in before else None
    at_step = f"def at_step(step):\n    if step == 40 and rank == 1:\n        {fault}\n"
    return f"rank = {ranks}\n{before}\n{at_step}train(at_step, {data})\n"


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", PLANTED)
def test_a_hang_is_named_with_its_rank_and_line_and_outlasts_a_kill(tmp_path, name):
    before, fault, kind, words = PLANTED[name]
    with running(tmp_path, planted(before, fault), cwd=tmp_path) as job:
        job.hears(HANGS)
        assert job.process.poll() is None
    assert job.told.count(HANGS) == 1 and words in job.told
    summary = job.profile.summary()
    hang = summary.hang
    assert (hang["kind"], hang["rank"], hang["step"]) == (kind, 1, 40)
    assert (hang["file"], hang["line"]) == (str(job.script), job.line("odd"))
    assert [(each["ranks"], each["line"]) for each in hang["groups"][1:]] == [([0, 2], job.line("sums"))]
    assert re.search(r"the other 2 have waited \d+ s in all_reduce", hang["diagnosis"])
    assert str(summary).startswith(HANGS)
    views = content_of(report_of(job.profile, tmp_path))["views"]
    assert views["overview"]["trouble"][0].startswith(HANGS) and views["hang"]["threads"]
    assert views["hang"]["tables"][0]["rows"][0][1].endswith(f"program.py:{hang['line']}")
    assert json.loads(command("top", job.folder, "--once", "--format", "json").out)["hang"] == hang
    main_threads = [row for row in job.profile.hang().rows if row["process"] == "rank"]
    assert [(row["ranks"], row["line"]) for row in main_threads if row["ranks"] == [0, 2]] == [
        ([0, 2], job.line("sums"))
    ]


@pytest.mark.slow
def test_a_killed_worker_is_named_where_torch_does_not_notice_it(tmp_path):
    body = """
    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 1000
        def __getitem__(self, index):
            if index == 40:
                time.sleep(1), os.kill(os.getpid(), 9)
            return [torch.ones(4)]
    data = iter(DataLoader(Data(), num_workers=2, timeout=10**5))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    train(lambda step: None, data)
    """
    with running(tmp_path, body) as job:
        job.hears(HANGS)
    assert read_hangs(job.folder)["hang"]["kind"] == "loader_worker" and "which was killed by SIGKILL" in job.told


def test_a_job_that_goes_on_was_not_disturbed_and_its_verdict_is_withdrawn(tmp_path):
    body = """
    import ctypes
    os.mkfifo("gate")
    heard, libc = [], ctypes.CDLL(None)
    for number in (signal.SIGCONT, signal.SIGTRAP, signal.SIGUSR1):
        signal.signal(number, lambda *arguments: heard.append(arguments[0]))
    def at_step(step):
        if step == 40:
            # Stopping a process, as a debugger does, makes this call fail.
            waiter, event = libc.epoll_create(1), ctypes.create_string_buffer(b"\\1", 16)
            libc.epoll_ctl(waiter, 1, os.open("gate", os.O_RDWR), event)
            print("returned", libc.epoll_wait(waiter, event, 1, -1), heard, flush=True)  # waits
    secret = "hunter2-in-a-variable"
    train(at_step, steps=100)
    """
    with running(tmp_path, body, cwd=tmp_path, env=os.environ | {"API_TOKEN": "hunter2-in-the-environment"}) as job:
        job.hears(HANGS)
        companions = [each for each in psutil.Process(job.process.pid).children() if "-I" in each.cmdline()]
        (tmp_path / "gate").write_text("go")
        assert job.process.wait(120) == 0
    assert "returned 1 []" in job.told and "that verdict is withdrawn" in job.told
    summary = job.profile.summary()
    withdrawn = [each["line"] for each in summary.pauses if each["state"] == "withdrawn"]
    assert (summary.hang, withdrawn, summary.steps) == (None, [job.line("waits")], 100)
    assert len(companions) == 2 and not any(each.is_running() for each in companions)
    assert not any(b"hunter2" in file.read_bytes() for file in job.folder.rglob("*.json*"))


PAUSES = """
import glob, io, subprocess, zlib
rank, hangs = start_ranks(2), os.environ["STEPSCOPE_RUN_FOLDER"] + "/hangs"
model = mlp()
def until_seen():
    '''Go on until the launcher has saved its evidence.'''
    seen = lambda: len(glob.glob(f"{hangs}/*/*.json"))
    before, due = seen(), 0
    while time.time() < due or seen() == before:
        due = due if time.time() < due else time.time() + 0.3
        yield
def repeat(work):
    for _ in until_seen():
        work()
def model_calls():
    with torch.no_grad():
        repeat(lambda: model(torch.ones(64, 4)))
def validate():
    repeat(lambda: torch.ones(300, 300).sort())
class Slow:
    def __reduce__(self):
        repeat(lambda: time.sleep(0.05))
        return int, ()
def slow_backend(graph, inputs):
    repeat(lambda: sum(range(10**5)))
    return graph
def in_a_thread():
    thread = threading.Thread(target=repeat, args=[lambda: zlib.compress(os.urandom(1 << 20))])
    thread.start(), thread.join()
def in_a_child():
    child = subprocess.Popen([sys.executable, "-I", "-c", "while True: pass"])
    threading.Thread(target=lambda: (repeat(lambda: time.sleep(0.1)), child.kill())).start()
    child.wait()
def copy_files():
    with open(os.devnull, "wb", 0) as file:
        repeat(lambda: (file.write(bytes(1 << 20)), time.sleep(0.01)))
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        repeat(lambda: sorted(map(str, range(10**5))))
        yield 1
def pass_over_data():
    data = iter(DataLoader(range(10**9)))
    repeat(lambda: next(data))
PAUSES = {
    "evaluation": model_calls,
    "evaluation ": validate,
    "checkpoint": lambda: torch.save(Slow(), io.BytesIO()),
    "compile": lambda: torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1)),
    "computing": lambda: repeat(lambda: torch.ones(500, 500) @ torch.ones(500, 500)),
    "computing ": in_a_thread,
    "computing  ": in_a_child,
    "files": copy_files,
    "data": pass_over_data,
    "data|loader_worker": lambda: list(DataLoader(Stream(), num_workers=1)),
}
def at_step(step):
    if step == 20 and rank == 1:
        kinds, pause = list(PAUSES.items())[int(sys.argv[1])]
        print("expected:", kinds, flush=True)
        pause()
train(at_step, steps=40, model=model)
rank and os._exit(0)
os.wait()
"""


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("number", range(10))
def test_a_long_pause_on_one_rank_is_named_and_gets_no_verdict(tmp_path, number):
    with running(tmp_path, PAUSES, arguments=[str(number)], hang_after=3) as job:
        assert job.process.wait(200) == 0, job.told
    found = read_hangs(job.folder)
    assert HANGS not in job.told and found["hang"] is None
    pause = [each for each in found["pauses"] if each["step"] == 20][-1]
    expected = re.search(r"expected: (\S+)", job.told)[1].split("|")
    assert (pause["state"], pause["rank"]) == ("pause", 1) and pause["kind"] in expected


@pytest.mark.slow
def test_time_in_which_the_whole_job_is_suspended_does_not_count(tmp_path):
    with running(tmp_path, "train(lambda step: (time.sleep(0.01), step == 9 and print('on', flush=True)))") as job:
        job.hears("on\n")
        before = list(job.folder.glob("hangs/*"))
        os.killpg(job.process.pid, signal.SIGSTOP)
        time.sleep(6)
        os.killpg(job.process.pid, signal.SIGCONT)
        time.sleep(4)
    assert list(job.folder.glob("hangs/*")) == before and HANGS not in job.told


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("second_dies", [False, True])
def test_launchers_that_share_a_folder_give_one_diagnosis(tmp_path, second_dies):
    fault = "print('there', flush=True), time.sleep(10**6)  # odd"
    body = planted("", fault, ranks="start_ranks(2, first=int(sys.argv[1]), here=1)")
    with (
        running(tmp_path, body, "--join", arguments=["0"], hang_after=4 if second_dies else 2) as first,
        running(tmp_path, body, "--join", arguments=["1"], hang_after=1000 if second_dies else 2) as second,
    ):
        second.hears("there")
        if second_dies:  # A host that is down closes no socket.
            time.sleep(1.5)
            os.killpg(second.process.pid, signal.SIGSTOP)
        until(lambda: HANGS in first.told + second.told)
        until(lambda: read_hangs(first.folder)["hang"]["silent_ns"] > 7e9)
    assert (first.told + second.told).count(HANGS) == 1
    hang = stepscope.load(first.folder).summary().hang
    assert (hang["rank"], hang["line"], hang["kind"]) == (1, first.line("odd"), "dead_rank" if second_dies else "sleep")


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid(), reason="only root can give up its right to read other processes")
@pytest.mark.parametrize("is_forbidden", [False, True])
def test_no_privilege_is_needed_and_a_refusal_is_explained(tmp_path, is_forbidden):
    undumpable = "import ctypes; ctypes.CDLL(None).prctl(4, 0)" * is_forbidden
    without_rights = "setpriv", "--bounding-set", "-all", "--inh-caps", "-all"
    with running(tmp_path, planted(undumpable, "time.sleep(10**6)  # odd"), prefix=without_rights) as job:
        job.hears(HANGS)
    hang = read_hangs(job.folder)["hang"]
    assert (hang["rank"], hang["line"], "ptrace_scope" in job.told) == (1, job.line("odd"), is_forbidden)


SIDECAR = """
import subprocess
reads = "import time\\nwhile True: open('/dev/zero', 'rb').read(99999); time.sleep(0.1)"
subprocess.Popen([sys.executable, "-S", "-c", reads])
"""
LOCK = "import queue\nlock = threading.Lock(); lock.acquire()\n"
HIDDEN = {
    "after a long start-up": (f"{LOCK}time.sleep(14)\ntrain(lambda step: step == 2 and lock.acquire())  # odd", "lock"),
    "beside a sidecar": (f"{LOCK}{SIDECAR}train(lambda step: step == 9 and lock.acquire())  # odd", "beside the work"),
    "under an outer name": (
        f"{LOCK}def train_and_evaluate():\n    train(lambda step: step == 9 and time.sleep(999))  # odd\n"
        "train_and_evaluate()",
        "It sleeps",
    ),
    "at exit": (
        f"{LOCK}threading.Thread(target=lambda: queue.Queue().get()).start()  # odd\ntrain(lambda step: 0, steps=9)",
        "has reached its end",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", HIDDEN)
def test_nothing_around_a_hang_hides_it(tmp_path, name):
    body, words = HIDDEN[name]
    with running(tmp_path, body) as job:
        hang = until(lambda: (found := read_hangs(job.folder)["hang"]) and found["step"] and found)
    assert hang["line"] == job.line("odd") and words in hang["diagnosis"]
    assert read_silence(silences(job.folder)[-1])[0].popitem()[1].limit_ns < 10e9


@pytest.mark.slow
def test_a_verdict_follows_a_job_that_moves_on_to_a_real_hang(tmp_path):
    body = f"""{LOCK}
train(lambda step: 0, steps=20)
while not os.path.exists("go"): time.sleep(0.5)
lock.acquire()  # odd
"""
    with running(tmp_path, body, cwd=tmp_path) as job:
        job.hears("It sleeps")
        (tmp_path / "go").touch()
        job.hears("It waits for a lock")
    assert read_hangs(job.folder)["hang"]["line"] == job.line("odd")


@pytest.mark.slow
def test_a_job_that_is_torn_down_keeps_the_verdict_that_explains_it(tmp_path):
    body = """
    rank = start_ranks(2)
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(999))
    open(f"pid{rank}", "w").write(str(os.getpid()))
    train(lambda step: step == 9 and rank == 0 and time.sleep(999))  # odd
    """
    with running(tmp_path, body, cwd=tmp_path) as job:
        job.hears(HANGS)
        for rank, number in ((1, signal.SIGKILL), (0, signal.SIGUSR1)):
            os.kill(int((tmp_path / f"pid{rank}").read_text()), number)
        until(lambda: read_hangs(job.folder)["hang"]["silent_ns"] > 20e9)
    hang = read_hangs(job.folder)["hang"]
    assert (hang["kind"], hang["rank"], hang["line"]) == ("sleep", 0, job.line("odd"))
