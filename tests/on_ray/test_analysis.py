"""Ranks that are read by Ray tasks."""

import os
import signal

import pytest

import stepscope
from ranks import made_ranks as made
from stepscope.ingest import building, importing
from support import stepscope_json, warning_counts


@pytest.mark.slow
def test_ray_gives_what_local_processes_do_and_reports_a_corrupt_rank(cluster, tmp_path, monkeypatch):
    job = made.late_job(tmp_path / "job", building.MOST_PARTS_IN_FULL + 2, 5)
    (job / "rank3.json").write_text('{"traceEvents": 7}')
    local = stepscope.load(job)
    expected = local.ranks(), local.summary()
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr(importing, "_write_process", None)  # so only workers can import
        on_ray = stepscope.load(job, ray=cluster)
    assert (on_ray.ranks(), on_ray.summary()) == expected
    assert (on_ray.ranks().straggler, warning_counts(on_ray.ranks())["file_skipped"]) == (5, 1)


def test_a_worker_that_is_killed_while_reading_costs_no_rank(cluster, tmp_path, monkeypatch):
    def dies_once(task):
        if task.first == 2 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        from stepscope.ingest.importing import import_elsewhere

        return import_elsewhere(task)

    marker = tmp_path / "killed"
    monkeypatch.setattr(importing, "import_elsewhere", dies_once)
    compared = stepscope.load(made.late_job(tmp_path / "job", 4, 2), ray=cluster).ranks()
    assert marker.exists()
    assert (compared.straggler, compared.ranks, compared.warnings) == (2, 4, [])


@pytest.mark.slow
def test_the_flag_starts_a_local_cluster(tmp_path):
    assert stepscope_json("ranks", made.late_job(tmp_path, 3, 1), "--ray", "local")["straggler"] == 1
