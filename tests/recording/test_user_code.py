"""What `pip install --target` put in a folder is a library, and the user's files beside it are not."""

import pytest

from memory.made_snapshots import frame
from stepscope.analyses.common.stacks import StackFrame
from stepscope.capture.process.user_code import file_name, is_users
from stepscope.ingest.formats.kineto.python_names import innermost_user_frame
from stepscope.ingest.formats.memory_snapshot import SnapshotStacks
from stepscope.ingest.recording import Process, Recording


def test_a_job_goes_by_the_installers_records(tmp_path, monkeypatch):
    records = {
        "tqdm-4.0.dist-info": "tqdm/std.py,sha256=x,1\n../../bin/tqdm,,\n",
        "six-1.0.dist-info": "six.py,sha256=x,1\n",
        "mine-1.0.dist-info": "__editable__.mine-1.0.pth,,\n",
    }
    for name, text in records.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "RECORD").write_text(text)
    (tmp_path / "broken-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    files = ["tqdm/std.py", "six.py", "train.py", "mine/model.py"]
    assert [is_users(str(tmp_path / file)) for file in files] == [False, False, True, True]
    assert StackFrame("update", file_name(str(tmp_path / files[0]))).library == "tqdm"
    assert file_name(str(tmp_path / "train.py")) == str(tmp_path / "train.py")


@pytest.mark.parametrize(("target", "package"), [("/deps", "rare"), ("/app", "timm")], ids=["apart", "in the project"])
def test_a_capture_with_whole_paths_goes_by_where_torch_is(target, package):
    frames = [
        (f"{target}/torch/nn/modules/linear.py", 1, "forward"),
        (f"{target}/{package}/layers.py", 2, "forward"),
        ("/app/nets/model.py", 3, "forward"),
        ("/app/train.py", 4, "<module>"),
    ]
    assert innermost_user_frame(";".join("{}({}): {}".format(*each) for each in frames)).file == "/app/nets/model.py"
    recording = Recording(Process("snapshot"))
    origin = SnapshotStacks(recording).origin([frame(*each) for each in frames])
    assert list(recording.sites)[origin.site].file == "/app/nets/model.py"
