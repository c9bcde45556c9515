"""How a worker's folder gets to the driver."""

import copy
import os

import pytest

from stepscope.launch import folder as folders
from stepscope.launch.ray.inbox import Inbox
from stepscope.launch.ray.mirror import FileChange, Mirror, Sender


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_mirror_sends_only_what_is_new_and_logs_after_the_files_that_they_name(tmp_path):
    source, target = tmp_path / "source", tmp_path / "copy"
    (source / "workers").mkdir(parents=True)
    mirror = Mirror(source)

    def sent():
        changes = list(mirror.changes())
        for change in changes:
            change.apply(target)
        assert contents(target) == contents(source)
        return [(change.name, change.offset) for change in changes]

    (source / "a.jsonl").write_text("one\n")
    (source / "trace").write_bytes(os.urandom(5 << 20))
    assert sent() == [("trace", 0), ("trace", 4 << 20), ("a.jsonl", 0)]
    assert sent() == []
    with (source / "a.jsonl").open("a") as log:
        log.write("two\n")
    (source / "trace").write_text("written again")
    assert sent() == [("trace", 0), ("a.jsonl", 4)]
    (source / "trace").unlink()
    (source / "workers" / "1.jsonl").write_text("one\n")
    assert sent() == [("workers/1.jsonl", 0), ("trace", 0)]


@pytest.fixture
def inbox(cluster, tmp_path):
    import ray

    inbox = Inbox(ray, folders.create(tmp_path / "run", "", force=False, manifest={}))
    yield inbox
    inbox.close()


def test_workers_with_one_name_and_restarts_with_fewer_ranks_are_kept_apart(inbox, tmp_path):
    (tmp_path / "worker").mkdir()
    for identity, rank, world_size in (("a", 0, 2), ("b", 1, 2), ("c", 0, 1)):
        (tmp_path / "worker" / "log").write_text(identity)
        (change,) = Mirror(tmp_path / "worker").changes()
        inbox.queue.put((Sender(identity, "host-1", rank, world_size), change))
    inbox.close()
    assert {name: text for name, text in contents(tmp_path / "run").items() if name.endswith("log")} == {
        "attempt-1/processes/host-1/log": b"a",
        "attempt-1/processes/host-1-b/log": b"b",
        "processes/host-1-c/log": b"c",
    }


def test_a_driver_that_cannot_write_says_so_and_turns_senders_away(inbox, tmp_path, capfd):
    import ray

    (tmp_path / "run" / "processes").rmdir()
    workers_end = copy.copy(inbox.queue)
    with pytest.raises(ray.exceptions.RayActorError):
        while True:
            workers_end.put((Sender("a", "host-1", 0, 1), FileChange("log", 0, None)))
    assert "nothing more is saved in" in capfd.readouterr().err
