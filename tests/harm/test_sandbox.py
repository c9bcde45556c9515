"""A trial must leave the user's files as they were, and still see its own writes.

Each scenario is a function of this file that runs in a process of its own, so that it can be another user's.
"""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import stepscope
from stepscope.contract.errors import StepscopeError
from stepscope.tune.sandbox.sandboxes import Sandboxes
from stepscope.tune.sandbox.trackers import offline_environment

USER, GROUP, TEAM = 54321, 54322, 54323
LARGE = 300_000  # too large for a mirror to copy ahead of time
UNAVAILABLE = 77


def is_a_sleep(process):
    with contextlib.suppress(psutil.NoSuchProcess):  # The shell's other children come and go.
        return process.name() == "sleep"
    return False


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def snapshot(*folders):
    def describe(path):
        status = path.lstat()
        content = path.read_bytes() if path.is_file() else None
        return status.st_mode, status.st_mtime_ns, status.st_ctime_ns, status.st_nlink, content

    return {path: describe(path) for folder in folders for path in (folder, *folder.rglob("*"))}


def start(boxes, code, *words, replaced=None):
    log = Path(tempfile.mkstemp(dir=boxes.shared)[1])
    command = ["sh", "-ec", code, "sh"] if code.startswith(":") else [sys.executable, "-S", "-c", code]
    return boxes.start([*command, *map(str, words)], os.environ, replaced or {}, log), log


def finish(boxes, code, *words, replaced=None):
    box, log = start(boxes, code, *words, replaced=replaced)
    until(lambda: box.poll() is not None)
    box.end()
    assert box.poll() == 0, log.read_text()
    return box.original(log.read_text())


CHECKPOINTS = """
import os, shutil, subprocess, sys, tempfile
from pathlib import Path
assert Path("last.pt").stat().st_size > 1000
Path("last.pt").write_text("new")
with open("log.txt", "a") as log, open("old/big.pt", "a") as big:
    log.write("+"), big.write("+")
assert Path("log.txt").read_text() == "old+" and Path("old/big.pt").read_text().endswith("x+")
os.rename("old", "older")
assert Path("older/deep/a").read_text() == "old" and not os.path.exists("old")
os.makedirs("old/deep")
shutil.rmtree("stale")
os.chmod("log.txt", 0o400), os.utime("log.txt", (5, 5))
assert (os.stat("log.txt").st_mode & 0o777, os.stat("log.txt").st_mtime) == (0o400, 5)
for path in ("link/a", "../other/b", sys.argv[1] + "/c", os.path.expanduser("~/.cache/d"), "absolute/e"):
    assert Path(path).read_text() == "old"
    subprocess.run(["sh", "-c", 'printf child > "$0"', path], check=True)
    assert Path(path).read_text() == "child"
assert Path("../other/a").read_text() == "child"
descriptor, draft = tempfile.mkstemp()
os.replace(draft, "last.pt")
os.makedirs("locked/in"), os.chmod("locked", 0)
print(os.getuid(), os.getgid(), os.getcwd())
"""

# These paths are hidden from a mirror, so there the writes fail.
HARM = """
import os, sys
for folder in sys.argv[1:]:
    path = folder[1:] + "/a"
    for harm in (
        lambda: open(path, "a").write("x"), lambda: os.truncate(path, 0), lambda: os.open(path, os.O_TRUNC),
        lambda: os.chmod(path, 0), lambda: os.fchmod(os.open(path, os.O_RDONLY), 0), lambda: os.utime(path, (1, 1)),
        lambda: os.chown(path, -1, os.getgid()), lambda: os.setxattr(path, "user.a", b"b"), lambda: os.link(path, "l"),
        lambda: open(path + "2", "w"), lambda: os.mkdir(path + "3"), lambda: os.rename(path, path + "4"),
        lambda: os.remove(path), lambda: os.chmod(folder[1:], 0o500),
    ):
        try:
            harm()
        except OSError:
            pass
"""

MEMORY = """
import multiprocessing, socket, sys
from multiprocessing.connection import Listener
multiprocessing.Lock(), Listener().close()
with open(sys.argv[1][1:], "w") as file, open("/dev/null", "w"), open("/proc/self/comm", "w"):
    file.write("x")
socket.socket(socket.AF_UNIX).connect(sys.argv[2])
print("out", file=open("/dev/stdout", "a"))
"""


def files(boxes, work):
    other, home = work.parent / "other", Path.home()
    for path in ("log.txt", "old/deep/a", "stale/deep/a", "a", home / ".cache/d", *(other / name for name in "abce")):
        (work / path).parent.mkdir(parents=True, exist_ok=True)
        (work / path).write_text("old")
    for path in ("last.pt", "old/big.pt", "stale/big.pt"):
        (work / path).write_text("x" * LARGE)
    (work / "link").symlink_to("../other")
    (work / "absolute").symlink_to(other)
    (work / "tool.sh").write_text("echo old")
    (work / "tool.sh").chmod(0o755)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, socket.socket(socket.AF_UNIX) as server:
        Path(memory, "a").write_text("old")
        server.bind(str(work.parent / "socket"))
        server.listen()
        before = snapshot(work, other, home, Path(memory))
        for _ in range(2):
            assert finish(boxes, CHECKPOINTS, other) == f"{os.getuid()} {os.getgid()} {work}\n"
        finish(boxes, HARM, *(f"_{folder}" for folder in (work, other, memory)))
        assert finish(boxes, MEMORY, f"_{memory}-new", work.parent / "socket") == "out\n"
        assert not os.path.exists(f"{memory}-new")
        replaced = {work / "tool.sh": b"echo new", work / "new/file": b"made", work / "a": None}
        assert finish(boxes, ":; ./tool.sh; cat new/file; test ! -e a", replaced=replaced) == "new\nmade"
        assert snapshot(work, other, home, Path(memory)) == before
    assert sorted(path.name for path in boxes.shared.parent.iterdir()) == ["canary.log", "shared"]


def processes(boxes, work):
    beats = boxes.shared / "beats"
    code = ':; echo mine > mine; (setsid sh -c \'while :; do /bin/echo >> "$0"; done\' "$1" &); exec sleep 60'
    box, _ = start(boxes, code, beats)
    until(lambda: beats.exists() and box.cpu_seconds() > 0.02)
    finish(boxes, ":; test ! -e mine")
    for _ in range(10):
        box.freeze()
        size = beats.stat().st_size
        time.sleep(0.005)
        assert beats.stat().st_size == size
        box.thaw()
        until(lambda size=size: beats.stat().st_size > size)
    box.freeze()
    alive = box.processes()
    assert {"sh", "sleep"} <= {process.name() for process in alive} <= {"sh", "sleep", "echo"}
    assert box.poll() is None
    box.end()
    box.end()
    assert not any(process.is_running() for process in alive)
    assert box.poll() == -signal.SIGKILL and box.cpu_seconds() > 0.02

    box, _ = start(boxes, ":; kill -TERM 0")
    until(lambda: box.poll() == -signal.SIGTERM)
    try:
        boxes.start([str(work / "missing")], {}, {}, boxes.shared / "log")
    except StepscopeError as error:
        assert "missing: No such file" in str(error)
    else:
        raise AssertionError


def killed(boxes, work):
    box, _ = start(boxes, ":; (setsid sleep 60 &); sleep 60")
    until(lambda: sum(map(is_a_sleep, box.processes())) == 2)
    box.freeze()
    print(boxes.shared.parent, *(process.pid for process in box.processes()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def full(boxes, work):
    box, log = start(boxes, ":; head -c 7500000 /dev/zero > big; sleep 60")
    until(lambda: box.poll() is not None)
    assert box.poll() == -signal.SIGKILL and "is nearly full" in log.read_text()


def mounted(boxes, work):
    before = snapshot(work, work.parent / "project")
    code = ':; for f in top \'a, b:c/in\' single plain/in team/in; do printf new >> "$f"; cat "$f"; done'
    assert finish(boxes, code + "; touch team/new; mv team moved; rm -r plain; mv large top; rm top") == "oldnew" * 5
    code = ":; cd ../project; printf new >> in/a; cat in/a; touch in/b; rm in/b; mv in/a in/c; mv in out; rm -r out"
    assert finish(boxes, code) == "oldnew"
    assert snapshot(work, work.parent / "project") == before


if __name__ == "__main__":
    scenario, backend, folder = sys.argv[1:]
    try:
        sandboxes = Sandboxes(Path(folder), [backend], reserve=1 << 20)
    except StepscopeError as refusal:
        print(refusal)
        sys.exit(UNAVAILABLE)
    with sandboxes:
        globals()[scenario](sandboxes, Path(folder))
    assert not sandboxes.shared.parent.exists()
    sys.exit()

import pytest  # noqa: E402 (another user's Python may not have it)

# setpriv keeps root's rights until it has started a program, so that is `env`.
AS_USER = ["setpriv", f"--reuid={USER}", f"--regid={GROUP}", f"--groups={TEAM}", "env"]
FIRST_TWO = [("overlay", "unprivileged"), ("landlock", "ourselves")]
two_ways = pytest.mark.parametrize(("backend", "who"), FIRST_TWO)
every_way = pytest.mark.parametrize(
    ("backend", "who"), [*FIRST_TWO, ("overlay", "ourselves"), ("landlock", "unprivileged")]
)


@functools.cache
def succeeds(*command):
    return bool(shutil.which(command[0])) and not subprocess.run(command, capture_output=True).returncode


@pytest.fixture(scope="module")
def library():
    """A copy of this file and of what it imports, which any user can read."""
    with tempfile.TemporaryDirectory() as folder:
        for package in (stepscope, psutil):
            shutil.copytree(package.__path__[0], f"{folder}/{package.__name__}", ignore=shutil.ignore_patterns("tests"))
        shutil.copy(__file__, folder)
        subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
        yield folder


@pytest.fixture
def play(backend, who, library):
    """Returns a function that runs a scenario, after a shell script that prepares mounts in a private namespace."""
    user, python = [], sys.executable
    if who == "unprivileged":
        user, check = AS_USER, "import sys; assert sys.version_info >= (3, 11)"
        python = next((path for path in (python, "/usr/bin/python3") if succeeds(*user, path, "-c", check)), None)
        if not python:
            pytest.skip("needs root, and a Python that another user can run")
    has_namespaces = succeeds(*user, "unshare", "-m", "true") or succeeds(*user, "unshare", "-Urm", "true")
    if backend == "overlay" and not has_namespaces:
        pytest.skip("namespaces are forbidden here")

    def run(scenario, mounts=None, status=0):
        command = [*user, python, "-S", f"{library}/{Path(__file__).name}", scenario, backend, str(work)]
        if mounts:
            if not succeeds("unshare", "-m", "true"):
                pytest.skip("needs the right to mount")
            owner = f"{USER}:{GROUP}" if user else "0:0"
            command = ["unshare", "-m", "sh", "-ec", f'owner={owner}; {mounts}; exec "$@"', "sh", *command]
        environment = {"PATH": os.defpath, "HOME": f"{base}/home", "TMPDIR": f"{base}/tmp"}
        done = subprocess.run(command, env=environment, cwd=work, capture_output=True, text=True, timeout=60)
        if done.returncode == UNAVAILABLE and ("landlock: it is" in done.stdout or "No such device" in done.stdout):
            pytest.skip(done.stdout)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    with tempfile.TemporaryDirectory(dir="/tmp") as base:
        for folder in (Path(base), work := Path(base, "my work"), Path(base, "home"), Path(base, "tmp")):
            folder.mkdir(exist_ok=True)
            if user:
                os.chown(folder, USER, GROUP)
        yield run


@every_way
def test_a_trial_sees_its_writes_and_leaves_the_files_as_they_were(play):
    play("files")


@two_ways
def test_all_processes_are_found_frozen_and_ended(play):
    play("processes")


@two_ways
def test_nothing_outlives_a_killed_launcher(play):
    scratch, *pids = play("killed", status=-signal.SIGKILL).split()
    until(lambda: not os.path.exists(scratch))
    assert pids and not any(psutil.pid_exists(int(pid)) for pid in pids)


@two_ways
def test_a_trial_that_fills_the_scratch_space_is_ended(play):
    play("full", 'mount -t tmpfs -o size=8m none "$TMPDIR"')


@every_way
def test_mounts_below_the_working_directory_and_files_of_another_group(play):
    play(
        "mounted",
        "mkdir 'a, b:c' plain team; mount -t tmpfs none 'a, b:c'; "
        "for f in top 'a, b:c/in' single ../single plain/in team/in large; do printf old > \"$f\"; done; "
        "mkdir -p ../project/in; printf old > ../project/in/a; "
        f"mount --bind ../single single; chown -R $owner . ../project; chgrp -R {TEAM} team ../project",
    )


def test_it_refuses_where_nothing_can_be_contained(tmp_path):
    with pytest.raises(StepscopeError, match=r"cannot keep trials away from your files.*It needs Linux"):
        Sandboxes(tmp_path, backends=[])


def test_torch_saves_over_a_checkpoint_and_loads_with_workers(tmp_path):
    """The mirror is the harder case, and so the one that is tried."""
    (tmp_path / "last.pt").write_text("x" * LARGE)
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "torch.save(sum(torch.utils.data.DataLoader(torch.ones(4), num_workers=1)), 'last.pt')\n"
        "print(torch.load('last.pt').item(), __file__)\n"
    )
    before = snapshot(tmp_path)
    try:
        boxes = Sandboxes(tmp_path, ["landlock", "overlay"])
    except StepscopeError as refusal:
        pytest.skip(str(refusal))
    with boxes:
        box = boxes.start([sys.executable, str(tmp_path / "train.py")], os.environ, {}, log := boxes.shared / "log")
        while box.poll() is None:
            time.sleep(0.05)
        assert box.original(log.read_text()).endswith(f"4.0 {tmp_path}/train.py\n")
    assert snapshot(tmp_path) == before


def test_trackers_go_offline_unless_they_are_off_or_local(monkeypatch):
    monkeypatch.setenv("SWANLAB_MODE", "disabled")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "sqlite:///models.db")
    variables = offline_environment()
    assert (variables["WANDB_MODE"], variables["MLFLOW_TRACKING_URI"]) == ("offline", "./mlruns")
    assert not variables.keys() & {"SWANLAB_MODE", "MLFLOW_REGISTRY_URI", "HF_HUB_OFFLINE"}
