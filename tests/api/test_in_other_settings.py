"""The Python interface inside `stepscope run`, a notebook, forks and ranks, and at exit."""

import json
import sys

import pytest
from jupyter_client.manager import KernelManager

import stepscope
from profiles import calls
from programs import PRELUDE, plain, record, write

IMPORTS = "import stepscope\nfrom stepscope import annotate, profile\n"
# stepscope comes first, so that its own import of torch is the program's first.
STEPSCOPE_FIRST = IMPORTS + PRELUDE
TRAINING = """
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(steps):
    for x, in batches(steps):
        with annotate("pass"):
            model(x).sum().backward()
        optimizer.step()
        yield
"""


@pytest.mark.slow
def test_a_profile_inside_a_run_holds_what_it_would_alone_and_the_run_keeps_all(tmp_path):
    body = """
        list(train(2))
        with profile("own", schedule=stepscope.cycle(wait=1, active=4)) as inner:
            for step, _ in enumerate(train(7)):
                inner.step()
                if step == 2:
                    inner.pause()
                if step == 3:
                    inner.resume()
        list(train(11))
        stepscope.counter("after", 1)
    """
    recorded = record(tmp_path, body, prelude=PRELUDE + IMPORTS + TRAINING, cwd=tmp_path)
    own = stepscope.load(tmp_path / "own")
    assert [(step["step"], step["kind"], step["samples"]) for step in own.steps().rows] == [
        (step, "train", 8) for step in (0, 1, 2, 4, 5, 6)
    ]
    assert (calls(tmp_path / "own")["aten::addmm"], calls(tmp_path / "own")["pass"]) == (6, 3)
    assert [row["n"] for row in own.sql("SELECT count(*) AS n FROM annotations").rows] == [6]
    assert own.sql("FROM counters").rows == []

    assert recorded.kinds == "t" * 20
    assert recorded.sql("SELECT count(*) FROM annotations") == [(20,)]
    assert recorded.sql("SELECT list(step ORDER BY step) FROM events WHERE name = 'pass'") == [([3, 4, 6, 10, 11, 12],)]
    # Starting and stopping the profile is a large part of so short a run.
    assert recorded.warnings.keys() <= {"few_samples", "work_outside_window"}


@pytest.mark.slow
def test_under_a_run_alone_pauses_and_wrapped_calls_are_recorded(tmp_path):
    body = """
        import math
        stepscope.wrap(math, "sqrt")
        with annotate("größe"):
            torch.ones(2).sin()
            stepscope.pause()
            torch.ones(2).cos(), math.sqrt(1), time.sleep(0.3)
            stepscope.resume()
            torch.ones(2).tan(), math.sqrt(2)
    """
    recorded = record(tmp_path, body, prelude=STEPSCOPE_FIRST)
    assert [recorded.calls(name) for name in ("aten::sin", "aten::cos", "aten::tan", "math.sqrt")] == [1, 0, 1, 1]
    assert recorded.sql("SELECT name, arguments FROM annotations") == [("größe", None), ("math.sqrt", "[2]")]
    assert recorded.profile.summary().user_paused_ns > 300_000_000


def test_a_job_that_forks_never_stops_its_profile_and_fails_ends_as_it_would_have(tmp_path):
    body = """
        heavy = ("duckdb", "pyarrow", "rich", "msgspec")
        profile("own").start()
        for x, in DataLoader(TensorDataset(torch.ones(8, 4)), batch_size=2, num_workers=2):
            model(x).sum().backward()
        if not (child := os.fork()):
            __import__("signal").alarm(20)
            model(x), stepscope.step()
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), [name for name in heavy if name in sys.modules])
        sys.exit(3)
    """
    finished = plain(write(tmp_path, body, STEPSCOPE_FIRST + "model = mlp()\n"), cwd=tmp_path)
    assert (finished.returncode, finished.stdout, finished.stderr) == (3, "5 []\n", "")
    assert calls(tmp_path / "own")["aten::addmm"] == 8
    assert stepscope.load(tmp_path / "own").summary().steps == 4


@pytest.mark.slow
def test_ranks_that_name_one_folder_share_it(tmp_path):
    body = """
        rank = int(not (child := os.fork()))
        torch.distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        for force in (False, True):
            with profile("own", force=force):
                for _ in range(rank + 1):
                    torch.ones(2).sin()
            torch.distributed.barrier()
        try:
            profile("own").start()
        except stepscope.StepscopeError as error:
            os.write(1, f"{error}\\n".encode())
        torch.distributed.destroy_process_group()
        if child:
            os.waitpid(child, 0)
    """
    finished = plain(write(tmp_path, body, STEPSCOPE_FIRST), cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert finished.stdout.count("already holds a run of rank") == 2, finished.stderr
    rows = stepscope.load(tmp_path / "own").sql("SELECT rank FROM events WHERE name = 'aten::sin' ORDER BY 1").rows
    assert [row["rank"] for row in rows] == [0, 1, 1]


@pytest.mark.slow
def test_a_notebook_can_start_in_one_cell_and_stop_in_another(tmp_path, monkeypatch):
    spec = tmp_path / "kernels" / "here" / "kernel.json"
    spec.parent.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec.write_text(json.dumps({"argv": argv, "display_name": "here", "language": "python"}))
    for variable in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    cells = [
        STEPSCOPE_FIRST + TRAINING,
        "with profile('own'):\n    list(train(2))",
        "again = profile('own', force=True).start()",
        "list(train(3))",
        "again.stop()",
        "again.load().summary()",
    ]
    manager, outputs = KernelManager(kernel_name="here", transport="ipc", ip=str(tmp_path / "k")), []
    manager.start_kernel(cwd=tmp_path)
    try:
        client = manager.blocking_client()
        client.start_channels()
        client.wait_for_ready(120)
        for cell in cells:
            reply = client.execute_interactive(cell, timeout=120, output_hook=outputs.append)["content"]
            assert reply["status"] == "ok", reply
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    shown = [output["content"]["data"]["text/plain"] for output in outputs if output["msg_type"] == "execute_result"]
    assert "3 training steps" in shown[-1]
    rows = stepscope.load(tmp_path / "own").sql("SELECT function, path FROM events WHERE name = 'aten::addmm'").rows
    assert sorted((row["function"], row["path"]) for row in rows) == [("train", "0")] * 3 + [("train", "2")] * 3
    files = stepscope.load(tmp_path / "own").sql("SELECT DISTINCT file FROM events WHERE name = 'aten::addmm'").rows
    assert files == [{"file": "In[1]"}]
