"""Jobs with so many ranks that only their small tables are merged."""

import gc
import gzip

import pytest

import stepscope
from ranks import made_ranks as made
from reading.made_traces import US, select
from stepscope.ingest import building, importing
from stepscope.ingest.recording import Recording
from support import warning_counts

RANKS, LATE = building.MOST_PARTS_IN_FULL + 2, 11


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return made.late_job(tmp_path_factory.mktemp("job"), RANKS, LATE)


def test_the_straggler_is_found_and_followed_without_the_others_events(job, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path))
    summary = stepscope.load(job).summary()
    (finding,) = [finding for finding in summary.findings if finding["kind"] == "straggler"]
    assert (summary.ranks["straggler"], finding["line"], finding["saving_ns"]) == (LATE, 20, 10_000 * US)
    assert f"of rank {LATE};" in next(each for each in summary.warnings if each["code"] == "one_rank_shown")["message"]
    assert len(list(tmp_path.glob("tables/*/events/[0-9]*.parquet"))) == 2


@pytest.mark.slow
def test_other_commands_still_see_every_rank(job):
    profile = stepscope.load(job)
    assert select(profile, "SELECT count(DISTINCT rank) FROM device_events") == [(RANKS,)]
    assert made.column(profile.device(rank=LATE), "compute_ns") == [4 * 15_000 * US]


def test_local_workers_give_what_one_process_does(job, tmp_path, monkeypatch):
    alone = stepscope.load(job).ranks()
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(importing, "_worth_starting", lambda tasks: 2)
    monkeypatch.setattr(importing, "_write_process", None)  # so only workers can import
    profile = stepscope.load(job)
    monkeypatch.undo()
    assert profile.ranks() == alone


def test_each_ranks_recording_is_freed_without_a_collection(tmp_path, no_collections):
    """Our commands collect seldom, so a cycle would make memory grow with the ranks."""

    def alive():
        return sum(type(each) is Recording for each in gc.get_objects())

    job = made.late_job(tmp_path, 4, 2)
    gc.collect()
    before = alive()
    assert stepscope.load(job).ranks().straggler == 2
    assert alive() == before


@pytest.mark.parametrize("content", [b'{"traceEvents": 7}', gzip.compress(b"{}")[:-12], b"\0" * 5000], ids=len)
def test_one_corrupt_rank_is_reported_and_the_rest_are_compared(tmp_path, content):
    (made.late_job(tmp_path, 4, 2) / "rank1.json").write_bytes(content)
    compared = stepscope.load(tmp_path).ranks()
    assert (compared.straggler, made.column(compared, "rank")) == (2, [0, 2, 3])
    assert list(warning_counts(compared)) == ["file_skipped", "ranks_missing"]
    assert "rank1.json" in compared.warnings[0]["message"]
