"""When the machine is measured, and what is kept. All but the first tests use a stand-in for the slow probe."""

import contextlib
import gzip
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import stepscope
from programs import record
from stepscope.cli.main import main
from stepscope.contract.machine import cpu_name, name_in
from stepscope.ingest.building import tables_of
from stepscope.peaks import measuring
from stepscope.peaks.measuring import known_peak, measured_peak
from stepscope.peaks.peak import Hardware, NoPeak
from stepscope.peaks.selection import measure_after_job, peaks_of
from stepscope.store.database import Database
from support import ROOT

CPU = Hardware("cpu", "Some processor", 1)
STAND_IN = """
import json, sys
wanted = json.load(sys.stdin)
with open(__file__ + ".calls", "a") as calls:
    print(wanted["kind"], file=calls)
answer = wanted | {"torch_version": "2.0", "flops": {"fp32": 5e9}, "bandwidth": 2e9}
%s
print("a library's chatter")
print(json.dumps(answer))
"""
LAUNCHER = (
    "import pathlib, sys; from stepscope.peaks import measuring; from stepscope.cli.main import main\n"
    "measuring._PROBE = pathlib.Path(sys.argv[1]); sys.exit(main(sys.argv[2:]))"
)


class StandIn:
    def __init__(self, path):
        self.path = path
        self.does("pass")

    def does(self, code):
        self.path.write_text(STAND_IN % code)

    @property
    def calls(self):
        log = self.path.with_name(f"{self.path.name}.calls")
        return log.read_text().split() if log.exists() else []


@pytest.fixture
def probe(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(measuring, "_PROBE", tmp_path / "probe.py")
    return StandIn(tmp_path / "probe.py")


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    body = """
        model = mlp()
        for (x,) in batches(10):
            model(x).sum().backward()
    """
    return record(tmp_path_factory.mktemp("recorded"), body, fresh=True)


@pytest.fixture
def profiled(tmp_path):
    with stepscope.profile(tmp_path / "profiled") as profile:
        torch.ones(4, 4) @ torch.ones(4, 4)
    return profile.folder


def peaks(source, given=None):
    return peaks_of(source, Database(tables_of(source)), given)


def reason(source, given=None):
    found = peaks(source, given)
    (warning,) = found.warnings
    assert not found.of and warning["code"] == "unknown_peak" and "--peak" in warning["message"]
    return warning["message"]


def amend_facts(run, **facts):
    (log,) = run.glob("processes/*/watch.jsonl")
    log.write_text(log.read_text() + json.dumps({"facts": [facts]}) + "\n")


def forget(tmp_path):
    """As in a new process on another machine."""
    shutil.rmtree(tmp_path / "cache")
    measuring._outcomes.clear()


@pytest.mark.slow
def test_a_run_keeps_the_peak_of_its_processor_at_its_thread_count(recorded):
    (stored,) = json.loads((recorded.folder / "peaks.json").read_text())
    assert (stored["name"], stored["threads"], stored["torch_version"]) == (cpu_name(), 1, torch.__version__)
    assert set(stored["flops"]) == {"fp64", "fp32", "fp16", "bf16"}
    # Only a wrong unit or count leaves these bounds, however busy the machine is.
    assert 1e8 < stored["flops"]["fp32"] < 1e13 and 1e7 < stored["bandwidth"] < 1e12
    assert recorded.sql("SELECT cpu_name FROM processes") == [(cpu_name(),)]


def test_the_stored_peak_is_read_without_torch_or_the_cache(recorded, tmp_path):
    code = (
        "import sys, pathlib; sys.modules['torch'] = None\n"
        "from stepscope.ingest import building; from stepscope.peaks import selection as peaks\n"
        "from stepscope.store.database import Database\n"
        "run = pathlib.Path(sys.argv[1])\n"
        "print(peaks.peaks_of(run, Database(building.tables_of(run)), None).of[0, None].bandwidth)"
    )
    environment = os.environ | {"STEPSCOPE_CACHE": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code, recorded.folder], env=environment, timeout=120)
    assert float(printed) == json.loads((recorded.folder / "peaks.json").read_text())[0]["bandwidth"]


def replay(recorded, probe, run, then):
    """`stepscope run` of a job that leaves the same recording, and takes no time."""
    job = f'cp -R {shlex.quote(str(recorded.folder / "processes"))} "$STEPSCOPE_RUN_FOLDER"; {then}'
    command = [sys.executable, "-c", LAUNCHER, probe.path, "run", "--force", "-o", run, "--", "sh", "-c", job]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_failed_measurement_costs_a_run_nothing_else(recorded, probe, tmp_path):
    run = shutil.copytree(recorded.folder, tmp_path / "run")
    probe.does(f"assert open({str(run / 'ending.json')!r}); open(__file__ + '.late', 'w'); sys.exit('no luck')")
    ended = replay(recorded, probe, run, "exit 3")
    assert (ended.returncode, probe.calls) == (3, ["cpu"])
    assert (tmp_path / "probe.py.late").exists() and not (run / "peaks.json").exists()
    assert "10 training steps" in ended.stderr


def test_nothing_is_measured_after_an_interrupt_that_the_job_handles(recorded, probe, tmp_path):
    waits_for_it = "trap 'exit 0' TERM; kill -TERM $PPID; while :; do sleep 0.05; done"
    ended = replay(recorded, probe, tmp_path / "run", waits_for_it)
    assert (ended.returncode, probe.calls) == (0, []) and "10 training steps" in ended.stderr
    assert peaks(tmp_path / "run").of[0, None].bandwidth == 2e9


EXITS_SLOWLY = """
import os, pathlib, time, torch

class Lingering:
    \"\"\"Deleted only as Python ends, when the recording is over. It notes what the probe has done by then.\"\"\"
    def __del__(self, exists=os.path.exists, sleep=time.sleep, write=os.write, probe=os.environ["PROBE"]):
        for _ in range(600):
            if exists(probe + ".started"):
                sleep(0.2)
                write(1, b"waits" if not exists(probe + ".calls") else b"measures")
                return
            sleep(0.05)

lingering, model = Lingering(), torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
for step in range(20):
    model(torch.ones(4, 4)).sum().backward()
    optimizer.step()
    assert not os.path.exists(os.environ["PROBE"] + ".started")
"""


@pytest.mark.slow
def test_the_probe_starts_as_the_job_exits_and_measures_only_once_it_has(probe, tmp_path):
    probe.path.write_text(f"open(__file__ + '.started', 'a').write('x'){probe.path.read_text()}")
    (tmp_path / "job.py").write_text(EXITS_SLOWLY)
    command = [sys.executable, "-c", LAUNCHER, probe.path, "run", "--no-report", "-o", "run", "job.py"]
    environment = os.environ | {"PROBE": str(probe.path)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout, probe.calls) == (0, "waits", ["cpu"]), ended.stderr
    assert (tmp_path / "probe.py.started").read_text() == "x"
    assert json.loads((tmp_path / "run" / "peaks.json").read_text())[0]["bandwidth"] == 2e9


def test_a_job_that_dies_as_it_exits_leaves_no_probe_and_no_temporary_folder(probe, tmp_path):
    probe.path.write_text("import os, time; open(__file__ + '.started', 'w').write(str(os.getpid())); time.sleep(60)")
    (tmp_path / "job.py").write_text(
        EXITS_SLOWLY.replace("write=os.write", "write=lambda *_, kill=os.killpg: kill(0, 15)")
    )
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", LAUNCHER, probe.path, "run", "--no-report", "-o", "run", "job.py"]
    environment = os.environ | {"PROBE": str(probe.path), "TMPDIR": str(scratch)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, start_new_session=True, timeout=120)
    assert ended.returncode == -15
    with contextlib.suppress(psutil.NoSuchProcess):
        assert psutil.Process(int((tmp_path / "probe.py.started").read_text())).status() == psutil.STATUS_ZOMBIE
    assert not list(scratch.glob("stepscope-*"))


def test_the_probe_does_not_inherit_a_commands_limit_on_threads(probe):
    probe.does("import os; answer['bandwidth'] = float(os.environ.get('OPENBLAS_NUM_THREADS', 7))")
    code = (
        "import sys; from stepscope.cli import own_process; from stepscope.peaks import measuring, peak\n"
        "own_process._is_whole_process, measuring._PROBE = True, sys.argv[1]; own_process.prepare_to_read()\n"
        "print(measuring.measure(peak.Hardware('cpu'), '2.0').bandwidth)"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_NUM_THREADS"}
    assert subprocess.check_output([sys.executable, "-c", code, probe.path], env=environment, timeout=120) == b"7.0\n"


def test_only_the_launcher_starts_the_interpreter_that_a_run_names(recorded, probe, tmp_path):
    run = shutil.copytree(recorded.folder, tmp_path / "run", ignore=shutil.ignore_patterns("peaks.json"))
    (log,) = run.glob("processes/*/watch.jsonl")
    log.write_text(log.read_text().replace(json.dumps(sys.executable), '"/no/such/python"', 1))
    measure_after_job(run, Database(tables_of(run)))
    assert "/no/such/python" in reason(run)
    forget(tmp_path)
    assert peaks(run).of[0, None].source == "measured"


def test_an_unlisted_gpu_is_measured_after_the_job_or_on_request(probe, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "demo-on-h200", tmp_path / "run")
    measure_after_job(run, Database(tables_of(run)))
    assert not probe.calls
    (packed,) = run.glob("processes/*/*.gz")
    with gzip.open(packed) as trace:
        packed.with_suffix("").write_bytes(trace.read().replace(b"NVIDIA H200", b"NVIDIA X999"))
    assert "--peak local" in reason(run) and not probe.calls
    assert peaks(run, "local").of[0, 0].source == "measured" and not (run / "peaks.json").exists()
    measure_after_job(run, Database(tables_of(run)))
    forget(tmp_path)
    assert (peaks(run).of[0, 0].name, probe.calls) == ("NVIDIA X999", ["gpu", "gpu"])


def test_a_profile_is_measured_once_it_has_stopped_and_keeps_the_result(probe, tmp_path):
    with stepscope.profile(tmp_path / "run", schedule=[(stepscope.Operators(), 0, 1)]) as profile:
        torch.ones(4).sum()
        profile.step()
        profile.load()
        assert "while the job runs" in reason(profile.folder)
        assert "while the job runs" in reason(profile.folder, "local")
        with pytest.warns(stepscope.StepscopeWarning, match="while the job runs"):
            assert measured_peak(None) is None
        unfinished = shutil.copytree(profile.folder, tmp_path / "unfinished")
    assert "while the job runs" in reason(unfinished)
    assert known_peak(None) is None and not probe.calls

    peak = peaks(profile.folder).of[0, None]
    assert (peak.source, peak.flops, peak.bandwidth) == ("measured", {"fp32": 5e9}, 2e9)
    assert known_peak(None) == measured_peak(None) == peaks(unfinished).of[0, None] == peak
    forget(tmp_path)
    assert (peaks(profile.folder).of[0, None], probe.calls) == (peak, ["cpu"])


def test_nothing_is_measured_from_inside_a_job(probe, profiled, monkeypatch, capsys):
    monkeypatch.setenv("STEPSCOPE_RUN_FOLDER", "somewhere")
    assert "while the job runs" in reason(profiled)
    assert main(["peaks", "--measure"]) == 2 and "while the job runs" in capsys.readouterr().err
    assert not probe.calls


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({"cpu_name": "Another processor"}, "this machine differs"),
        ({"threads": 4000, "pid": 1}, "this machine differs"),
        ({"cpu_name": None}, "which processor"),
        ({"world_size": 2, "rank": 0}, "while the job runs"),
        ({"device_name": "NVIDIA H200"}, "none of its work was recorded"),
    ],
)
def test_runs_that_this_machine_cannot_stand_for(facts, expected, probe, profiled):
    amend_facts(profiled, **facts)
    assert expected in reason(profiled) and not probe.calls


def test_without_operators_there_is_nothing_to_measure_or_to_warn_of(probe, tmp_path):
    with stepscope.profile(tmp_path / "run", collectors=[]):
        torch.ones(4).sum()
    found = peaks(tmp_path / "run")
    assert (found.of, found.warnings, probe.calls) == ({}, [], [])


def test_an_imported_trace_is_measured_only_on_request(probe, profiled):
    (trace,) = profiled.glob("processes/*/*.trace.json")
    assert "--peak local" in reason(trace) and not probe.calls
    assert peaks(trace, "local").of[0, None].flops == {"fp32": 5e9}
    assert (peaks(trace, "local,bf16=1T").of[0, None].flops, probe.calls) == ({"fp32": 5e9, "bf16": 1e12}, ["cpu"])


@pytest.mark.parametrize("damage", [b"", b"\xff[", b"{}", b'[{"kind":"cpu","torch_version":"2","flops":{"fp32":0}}]'])
def test_damaged_files_are_replaced(damage, probe, profiled, tmp_path):
    peak = peaks(profiled).of
    measuring._outcomes.clear()
    for file in (profiled / "peaks.json", *tmp_path.glob("cache/peaks/*.json")):
        file.write_bytes(damage)
    assert (peaks(profiled).of, len(probe.calls)) == (peak, 2)
    assert len(json.loads((profiled / "peaks.json").read_text())) == 1


def test_nowhere_to_keep_it_costs_only_the_keeping(probe, profiled, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    (profiled / "peaks.json").mkdir()
    assert peaks(profiled).of == peaks(profiled).of != {} and len(probe.calls) == 1
    assert sorted(entry.name for entry in profiled.iterdir()) == ["peaks.json", "processes", "run.json"]


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import no_torch_here", "No module named"),
        ("import os; os.kill(os.getpid(), 9)", "status -9"),
        ("answer['flops'] = {}", "no figures"),
    ],
)
def test_a_failure_is_a_warning_and_is_not_tried_again(code, expected, probe, profiled):
    probe.does(code)
    assert expected in reason(profiled) and expected in reason(profiled)
    assert len(probe.calls) == 1


def test_a_probe_that_hangs_is_ended(probe, monkeypatch):
    probe.does("import time; time.sleep(600)")
    monkeypatch.setattr(measuring, "_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(NoPeak, match="took more than"):
        measuring.measure(CPU, "2.0")


def test_those_who_ask_at_once_share_one_measurement(probe):
    probe.does("import time; time.sleep(0.1)")
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: measuring.measure(CPU, "2.0"), range(4))
    assert (others, len(probe.calls)) == ([first] * 3, 1)


def test_the_cache_is_by_processor_threads_and_torch(probe):
    found = measuring.measure(CPU, "2.0")
    measuring._outcomes.clear()
    assert measuring.cached(CPU, "2.0+cpu") == found
    others = [(CPU._replace(name="Another"), "2.0"), (CPU._replace(threads=2), "2.0"), (CPU, "2.1")]
    assert [measuring.cached(*other) for other in others] == [None] * 3


@pytest.mark.parametrize("disturbed", [False, True])
def test_a_measurement_of_a_busy_machine_expires(disturbed, probe, tmp_path):
    probe.does(f"answer['disturbed'] = {disturbed}")
    found = measuring.measure(CPU, "2.0")
    measuring._outcomes.clear()
    assert measuring.cached(CPU, "2.0") == found and ("estimated" in found.peak.name) == disturbed
    for file in tmp_path.glob("cache/peaks/*.json"):
        os.utime(file, (time.time() - 7200,) * 2)
    assert measuring.cached(CPU, "2.0") == (None if disturbed else found)


def test_on_busy_cores_one_threads_rate_is_scaled_up(monkeypatch, capsys):
    from stepscope.peaks import probe as real

    threads = [1]
    rates = {4: {"fp32": 3.0, "bf16": 9.0, "bandwidth": 5.0}, 1: {"fp32": 10.0, "bf16": 2.0, "bandwidth": 7.0}}
    monkeypatch.setattr(real.signal, "alarm", lambda seconds: 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(real.Probe, "measure", lambda *_: (rates[threads[-1]], True))
    real.main({"kind": "cpu", "threads": 4})
    found = json.loads(capsys.readouterr().out)
    assert (found["threads"], found["flops"], found["bandwidth"]) == (4, {"fp32": 20, "bf16": 9}, 7)


def test_the_command_measures_afresh(probe, capsys):
    assert measured_peak(None).bandwidth == 2e9
    probe.does("answer |= {'bandwidth': 3e9, 'disturbed': True}")
    assert main(["peaks", "--measure", "--threads", str(torch.get_num_threads())]) == 0
    printed = capsys.readouterr()
    assert "fp32  GB/s\n0.005     3\n" in printed.out and "estimates" in printed.err
    assert known_peak(None).bandwidth == 3e9


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("model\t: 1\nmodel name\t: AMD EPYC  7R13 Processor\n\nmodel name: Second core", "AMD EPYC 7R13 Processor"),
        ("cpu family: 6\nmodel: 85\nmodel name: Xeon @ 2.00GHz", "Xeon @ 2.00GHz (family 6, model 85)"),
        ("processor: 0\nCPU implementer: 0x41\nCPU part: 0xd4f", "CPU implementer 0x41, CPU part 0xd4f"),
        ("", None),
    ],
)
def test_the_processors_name(cpuinfo, name):
    assert name_in(cpuinfo.splitlines()) == name
