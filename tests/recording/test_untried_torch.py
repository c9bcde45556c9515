"""A torch that lacks one of the private names which stepscope uses.

Renaming it in a copy of stepscope has the same effect as torch renaming it, and leaves torch itself working.
"""

import ast
import os
import re
import shutil
from pathlib import Path

import pytest

import programs
import stepscope
import warm_python
from stepscope.capture.torch_internals import cuda, features

PACKAGE = Path(stepscope.__file__).parent
INTERNALS = Path("capture", "torch_internals")
TABLE = Path("capture", "process", "patch_table.py")
FEATURES = [each for each in vars(features).values() if isinstance(each, features.Feature)]
ON_A_GPU = (features.GPU_TIMER, features.GPU_HISTORY)
NAMESPACES = {"_C", "_autograd", "_profiler", "_guards", "_utils", "_dynamo", "_record_function_exit"}

LOOP = """
import stepscope
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loss_of = torch.compile(lambda y: y.square().sum(), backend="eager", fullgraph=True)
def collate(rows):
    time.sleep(0.03)
    return torch.stack(rows)
def train(end_step=lambda: None):
    for x in DataLoader(list(torch.randn(40, 4)), 4, num_workers=1, collate_fn=collate):
        with stepscope.annotate("pass"):
            loss = loss_of(model(x))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()
    print(loss.item(), dict(torch._dynamo.utils.counters["stats"]))
"""
ENDING = "sys.exit(3)\n"
IN_A_PROFILE = """
output = os.path.join(os.path.dirname(__file__), "run")
with stepscope.profile(output, schedule=[(stepscope.Memory(), 5, 8)]) as profile:
    train(profile.step)
from stepscope.compat import mxnet, pyprof, torch_profiler, xformers
with torch_profiler.profile() as profile:
    torch_profiler.record_function_with_args_exit(torch_profiler.record_function_with_args_enter("range", 1))
profile.key_averages().table()
"""

EVIDENCE = {
    "loaders": "FROM phases WHERE phase = 'input'",
    "workers": "FROM samples WHERE worker IS NOT NULL",
    "backward": "FROM phases WHERE phase = 'backward'",
    "optimizers": "FROM phases WHERE phase = 'optimizer'",
    "annotations": "FROM annotations",
    "compilations": "FROM compilations",
    "operators": "FROM events WHERE name = 'aten::addmm'",
    "shapes": "FROM events WHERE name = 'aten::addmm' AND shapes IS NOT NULL",
    "ranges": "FROM events WHERE name = 'pass'",
    "lines": "FROM events WHERE name = 'aten::addmm' AND line IS NOT NULL AND path = '0'",
    "census": "FROM blocks WHERE category = 'parameters' AND name = 'weight'",
}
LOST_WITH = {
    features.LOADERS: {"loaders"},
    features.LOADER_WORKERS: {"workers"},
    features.BACKWARD: {"backward"},
    features.OPTIMIZERS: {"optimizers"},
    features.PROFILER: {"operators", "shapes", "ranges", "lines", "census"},
    features.SHAPES: {"shapes"},
    features.RANGES: {"ranges"},
    features.LINES: {"lines"},
    features.COMPILER: {"lines"},
    features.COMPILATIONS: {"compilations"},
    features.COMPILED_GRAPHS: set(),
    features.INSPECTION: set(),
    features.TENSORS: {"census", "shapes"},
}
FEATURE_OF = {re.split("[.:]", name)[-1]: feature for feature in FEATURES for name in feature.names}


def is_pythons(attribute):
    return ast.unparse(attribute.value) in ("self", "sys", "libc")


def private_names(files):
    """Attributes, and strings that could name one."""
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and not is_pythons(node)}
    names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_stepscope")}


USED = private_names((PACKAGE / INTERNALS).glob("*.py")) | FEATURE_OF.keys()
NEEDED = sorted(name for name, feature in FEATURE_OF.items() if feature not in ON_A_GPU)
OPTIONAL = sorted(USED - FEATURE_OF.keys() - NAMESPACES)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return Path(shutil.copytree(PACKAGE, tmp_path_factory.mktemp("renamed") / "stepscope"))


@pytest.fixture
def hide(copy, monkeypatch):
    def hide(*names):
        used = re.compile(rf"""(?<=[.:"])({"|".join(names)})\b""")
        shutil.rmtree(copy / INTERNALS / "__pycache__", ignore_errors=True)
        for file in (PACKAGE / INTERNALS).glob("*.py"):
            (copy / INTERNALS / file.name).write_text(used.sub(r"\1_gone", file.read_text()))
        monkeypatch.setenv("PYTHONPATH", str(copy.parent))

    return hide


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    process = warm_python.run(programs.write(tmp_path_factory.mktemp("alone"), f"{LOOP}train()\n{ENDING}"))
    assert process.returncode == 3, process.stderr
    return process


def under_run(folder, alone):
    run = programs.record(folder, f"{LOOP}train()\n{ENDING}", status=3, may_fail=True)
    assert run.process.stdout == alone.stdout
    return run, run.programs_stderr.replace(alone.stderr, "").splitlines()


def in_a_profile(folder, alone):
    script = programs.write(folder, LOOP + IN_A_PROFILE + ENDING)
    process = warm_python.run(script, os.environ)
    assert (process.returncode, process.stdout) == (3, alone.stdout), process.stderr
    warnings = {line.partition("Warning: ")[2] for line in process.stderr.splitlines() if "StepscopeWarning" in line}
    return programs.Recorded(script, folder / "run", process), sorted(warnings)


def lost(run):
    assert len(run.steps) == 10
    return {part for part, rows in EVIDENCE.items() if not run.sql(f"{rows} LIMIT 1")}


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("name", NEEDED)
def test_a_run_goes_on_without_the_part_that_needs_it(tmp_path, alone, hide, name):
    hide(name)
    run, said = under_run(tmp_path, alone)
    feature = FEATURE_OF[name]
    assert len(said) == 1 and f"{name}_gone, so stepscope switched off {feature.without}." in said[0], said
    assert run.warnings[f"{feature.code}_unsupported"] == 1
    assert lost(run) == LOST_WITH[feature]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONAL)
def test_a_run_does_without_the_other_names(tmp_path, alone, hide, name):
    hide(name)
    run, said = under_run(tmp_path, alone)
    assert (said, lost(run)) == ([], set())


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED)
def test_a_profile_goes_on_without_the_part_that_needs_it(tmp_path, alone, hide, name):
    hide(name)
    run, said = in_a_profile(tmp_path, alone)
    feature = FEATURE_OF[name]
    if feature in (features.LOADER_WORKERS, features.OPTIMIZERS):  # only `run` uses these
        assert (said, lost(run)) == ([], {"workers"})
    else:
        assert len(said) == 1 and f"{name}_gone, so stepscope switched off {feature.without}." in said[0], said
        assert lost(run) == LOST_WITH[feature] | {"workers"}


@pytest.mark.parametrize("recording", [in_a_profile, under_run])
def test_the_job_survives_the_loss_of_every_private_name(tmp_path, alone, hide, recording):
    hide(*USED - {"_C"})
    run, said = recording(tmp_path, alone)
    assert said and all("_gone" in line and "so stepscope switched off" in line for line in said), said
    assert run.sql("SELECT count(*) FROM annotations") == [(10,)]


@pytest.mark.slow  # any other test that records fails on a part that is switched off
def test_this_torch_has_every_name():
    import torch._dynamo  # noqa: F401

    expected = [each for each in FEATURES if cuda.IS_BUILT or each not in ON_A_GPU]
    assert {each.missing() for each in expected} == {None}


def test_no_other_recording_code_names_a_private_part_of_torch():
    parts = ("capture", "compat", "launch", "api", "benchmarking", "doctor")
    files = [file for part in parts for file in (PACKAGE / part).rglob("*.py")]
    files.remove(PACKAGE / "doctor/job.py")  # a program to be recorded
    files.remove(PACKAGE / TABLE)
    files = [file for file in files if file.parent != PACKAGE / "capture/trial"]  # only a trial loads it
    private = re.compile(r"\b_?torch(?:\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]")
    assert [file for file in files if file.parent != PACKAGE / INTERNALS and private.search(file.read_text())] == []
