"""The same program under plain Python and under `stepscope run` must not be able to tell."""

import os
import subprocess
import sys

import pytest

from programs import bare, plain, record, write
from support import STEPSCOPE, stepscope

PROBE = """
import atexit, os, pickle, random, signal, sys, threading
class Saved: pass
atexit.register(lambda: print(len(pickle.dumps(Saved()))))
print(sys.argv, sys.orig_argv[1:], sys.path, __name__, __file__, __spec__ and __spec__.name, sorted(globals()))
print(sys.flags, threading.active_count(), os.getcwd(), "sitecustomize" in sys.modules, repr(sys.stdin.read()))
print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGHUP)])
print(sorted({"torch", "numpy", "duckdb", "pyarrow", "rich", "msgspec"} & set(sys.modules)))
sys.exit(7)
"""
ARGUMENTS = ["-o", "two words", "--", "--help", "-m", ""]


@pytest.mark.parametrize(
    ("ours", "pythons"),
    [(["sub/probe.py"], ["sub/probe.py"]), (["-m", "sub.probe"], ["-m", "sub.probe"]), (None, ["sub/probe.py"])],
    ids=["script", "module", "command"],
)
def test_the_program_sees_what_it_would_see_alone(tmp_path, ours, pythons, monkeypatch):
    monkeypatch.delenv("STEPSCOPE_RUNS")
    (tmp_path / "sub").mkdir()
    write(tmp_path / "sub", PROBE, prelude="", name="probe.py")
    alone = plain(*pythons, *ARGUMENTS, cwd=tmp_path, input="typed")
    under = stepscope("run", *(ours or ["--", sys.executable, *pythons]), *ARGUMENTS, cwd=tmp_path, input="typed")
    assert (under.stdout, under.returncode) == (alone.stdout, alone.returncode)
    assert alone.returncode == 7
    (run,) = (tmp_path / "stepscope-runs").iterdir()
    assert f"Saved in stepscope-runs/{run.name}" in under.stderr


def test_a_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customised')\nMINE = 1\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": "1"}
    script = write(tmp_path, "import sitecustomize; print(sitecustomize.MINE)", prelude="")
    under = stepscope("run", "-o", tmp_path / "run", script, env=environment)
    assert under.stdout == "customised\n" + plain(script, env=environment).stdout  # the first is the launcher's


def test_results_random_numbers_pickles_and_fused_paths_are_unchanged(tmp_path):
    body = """
        import copy, hashlib, io, random, numpy
        random.seed(1); numpy.random.seed(1)
        model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        scripted = torch.jit.script(mlp())
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        for step, x in enumerate(DataLoader(torch.randn(40, 3, 4), 4, shuffle=True)):
            scripted(model(x)).square().mean().backward()
            optimizer.step(); optimizer.zero_grad(); schedule.step()
            if step == 6:
                torch.save(copy.deepcopy(model), saved := io.BytesIO())
                print(b"stepscope" in saved.getvalue(), torch.fx.symbolic_trace(mlp()).code)
                with torch.no_grad():
                    print(model.eval()(x).sum().item())
                model.train()
        print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest())
        print(random.random(), numpy.random.rand(), torch.rand(1).item())
    """
    recorded = record(tmp_path, body, fresh=True)
    alone = bare(recorded.script)
    assert (recorded.process.stdout, recorded.programs_stderr) == (alone.stdout, alone.stderr)
    assert recorded.calls("aten::_transformer_encoder_layer_fwd") == 1


def test_tracebacks_gain_no_frames(tmp_path):
    body = """
        import traceback
        def fail_in(place):
            if place == failing:
                raise ValueError(place)
        class Data(torch.utils.data.Dataset):
            def __len__(self): return 1
            def __getitem__(self, index): return fail_in("loader") or torch.ones(4)
        class Model(nn.Linear):
            def forward(self, x): return fail_in("forward") or super().forward(x)
        model = nn.Sequential(Model(4, 4))
        model[0].weight.register_hook(lambda gradient: fail_in("backward"))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        loader = DataLoader(Data())
        def step():
            for x in loader:
                model(x).sum().backward()
                optimizer.step(lambda: fail_in("optimizer"))
        for _ in range(10):
            for failing in ("loader", "forward", "backward", "optimizer", None):
                try:
                    step()
                except ValueError:
                    traceback.print_exc()
        failing = "forward"
        step()
    """
    recorded = record(tmp_path, body, status=1, fresh=True)
    assert recorded.programs_stderr == bare(recorded.script).stderr
    assert recorded.programs_stderr.count("Traceback") == 41
    assert recorded.kinds == "t" * 10


@pytest.mark.parametrize(
    "source",
    ["def broken(:", "raise SystemExit('message')", "import os; os._exit(3)", "import os; os.abort()"],
    ids=["syntax error", "message", "immediate exit", "abort"],
)
def test_every_ending_is_pythons_own(tmp_path, source):
    script = write(tmp_path, source, prelude="")
    alone, under = plain(script, cwd=tmp_path), stepscope("run", script, cwd=tmp_path)
    assert alone.returncode != 0
    assert (under.returncode, under.stderr.partition("\nstepscope\n")[0]) == (alone.returncode, alone.stderr)
    assert "in all, with no steps" in under.stderr


def test_a_closed_stderr_does_not_cost_the_exit_status(tmp_path):
    script = write(tmp_path, "raise SystemExit(5)", prelude="")
    with subprocess.Popen([*STEPSCOPE, "run", script], cwd=tmp_path, stderr=subprocess.PIPE) as process:
        process.stderr.close()
        assert process.wait(120) == 5


def test_an_interpreter_without_stepscope_is_recorded_behind_a_shell(tmp_path):
    import torch

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site_packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site_packages / "torch.pth").write_text(os.path.dirname(torch.__path__[0]))
    script = write(tmp_path, "model = mlp()\nfor (x,) in batches(9): model(x).sum().backward()")
    under = stepscope("run", "-o", tmp_path / "run", "--", "sh", "-c", f"env/bin/python {script}; exit 4", cwd=tmp_path)
    assert under.returncode == 4
    assert "9 training steps" in under.stderr


def test_a_failure_inside_the_watch_costs_one_warning_and_nothing_else(tmp_path):
    body = """
        from stepscope.capture.torch_internals import batches as internals
        model = mlp()
        for step, (x,) in enumerate(batches(12)):
            if step == 6:
                internals.dataset_of = None
            model(x).sum().backward()
        print("finished", torch.autograd._profiler_enabled(), sys.gettrace())
    """
    under = stepscope("run", "-o", tmp_path / "run", write(tmp_path, body))
    assert (under.returncode, under.stdout) == (0, "finished False None\n")
    assert under.stderr.partition("\nstepscope\n")[0].count("switched off") == 1
    assert "7 training steps" in under.stderr


def test_sampling_survives_constant_garbage_collection_and_leaves_it_as_set(tmp_path):
    body = """
        import gc, sys, threading, time
        sys.setswitchinterval(0.0002)  # After each sleep below, the sampler waits this long for the GIL.
        main = threading.get_ident()
        gc.callbacks.append(lambda *_: threading.get_ident() == main or time.sleep(0.0001))
        gc.set_threshold(1)
        def narrow(depth):
            return narrow(depth - 1) if depth else 0
        def wide(depth, a=True, b=True, c=True, d=True, e=True):
            return wide(depth - 1) if depth else 0
        deadline, turn = time.monotonic() + 4, 0
        while time.monotonic() < deadline:
            turn += 1
            enabled = turn % 100 > 0
            gc.enable() if enabled else gc.disable()
            (narrow, wide)[turn % 2](turn % 23)
            assert gc.isenabled() == enabled
    """
    recorded = record(tmp_path, body, prelude="")
    assert recorded.sql("SELECT count(*) > 0 FROM samples") == [(True,)]
