"""The imports and commands of docs/migrating.md work as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from profiles import Training
from reading import made_traces
from reading.made_databases import Nsight
from reading.terminal import command
from stepscope.compat import torch_profiler
from support import ROOT

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "migrating.md").read_text()


def test_each_new_import_works():
    pytest.importorskip("ray.train")
    imports = re.findall(r"`(from stepscope\.[^`]+)`", PAGE)
    assert len(imports) >= 7
    for line in imports:
        exec(line.replace("import ...", "import *"), {})


def test_each_command_reads_the_folder_of_a_drop_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train = Training()
    with torch_profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as profile:
        for _ in range(3):
            train()
            profile.step()
    commands = set(re.findall(r"`stepscope (\w+ RUN[^`]*)`", PAGE))
    assert len(commands) >= 7
    for text in commands:
        finished = command(*(profile.folder if word == "RUN" else word for word in shlex.split(text)))
        assert finished.status == 0 and (finished.out or Path("NAME.json").exists()), (text, finished.err)


def test_pyprofs_pipe(tmp_path):
    made = Nsight()
    made.range("aten::mm, seq = 3, op_id = 9, sizes = [[2, 3], [3, 4]]", 0, 100)
    made.kernel("volta_sgemm_128x64_nn", 20).save(tmp_path / "net.sql")
    events = [made_traces.op("aten::relu", 0, 9), made_traces.call(1, 2, 1), made_traces.kernel(5, 3, 1, "clamp")]
    made_traces.write(tmp_path / "trace.json", events)
    (script,) = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    variables = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=variables, text=True)
    _, product, _, activation = printed.splitlines()
    assert "volta_sgemm_128x64_nn" in product and f'"{2 * 2 * 3 * 4}"' in product
    assert "relu" in activation and "clamp" in activation
