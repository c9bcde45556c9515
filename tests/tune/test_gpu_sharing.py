"""Another job on the GPU makes the machine busy."""

import pytest

from stepscope.tune.measuring import gpu


@pytest.mark.parametrize(("answers", "is_used"), [("90 90 90 90", True), ("90 40 0", False), ("[N/A]", False)])
def test_only_use_that_outlasts_our_own_runs_counts(tmp_path, monkeypatch, answers, is_used):
    (tmp_path / "answers").write_text(answers.replace(" ", "\n") + "\n")
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncd {tmp_path}; head -1 answers; sed -i 1d answers\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(gpu, "_SECONDS_BETWEEN_LOOKS", 0)
    assert gpu.is_used_by_others("1234") == is_used
