"""What a stranger installs works, in an environment that has nothing else."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version

import pytest

from support import ROOT

NOT_PYTHON = (
    "output/html/assets/report.js",
    "output/html/assets/report.css",
    "capture/flight/callback.cpp",
    "ingest/formats/kineto/libscanner.so",
    "py.typed",
    "SKILL.md",
)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file(wheel):
    source = ROOT / "src"
    files = {str(file.relative_to(source)) for file in source.rglob("*.*") if "__pycache__" not in file.parts}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == files > {f"stepscope/{name}" for name in NOT_PYTHON}


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installation_reads_without_torch_and_records_with_it(kind, wheel, tmp_path):
    if kind == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *arguments, **more):
        words = [tmp_path / "env" / "bin" / program, *arguments]
        return subprocess.run(words, cwd=tmp_path, env=environment | more, capture_output=True, text=True)

    def succeeds(*words, **more):
        finished = run(*words, **more)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout + finished.stderr

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    (tools := tmp_path / "no-compiler").mkdir()
    (tools / "git").symlink_to(shutil.which("git"))
    succeeds("pip", "install", "--no-compile", wheel if kind == "wheel" else f"git+file://{ROOT}", PATH=str(tools))
    assert run("python", "-c", "import torch").returncode
    shutil.copy(next((ROOT / "tests" / "fixtures").rglob("*.trace.json.gz")), tmp_path / "trace.json.gz")
    assert "NVIDIA H200" in succeeds("stepscope", "summary", "trace.json.gz")
    assert succeeds("stepscope", "skill").startswith("---\nname: stepscope\n")
    succeeds("stepscope", "report", "trace.json.gz", "-o", "page.html")
    assert (ROOT / "src" / "stepscope" / NOT_PYTHON[1]).read_text().strip() in (tmp_path / "page.html").read_text()

    succeeds("pip", "install", "--no-compile", f"torch=={version('torch').partition('+')[0]}")
    shutil.copy(ROOT / "examples" / "train.py", tmp_path)
    printed = succeeds("stepscope", "run", "-o", "run", "--flight-recorder", "train.py", "--epochs", "1")
    assert "30 training steps" in printed and "input_wait" in printed and "train.py:26" in printed
    assert (tmp_path / "run" / "report.html").exists()
    assert "true" in succeeds("stepscope", "sql", "run", "SELECT flight_recorder::TEXT FROM processes")
