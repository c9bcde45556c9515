"""Packed, joined, copied and stray files: each event is counted once, and whatever is left out is named."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import shutil
import stat
import tarfile
import tempfile
import zipfile

import pytest

import stepscope
from reading.made_traces import op, select
from reading.terminal import refusal
from stepscope.ingest import files
from stepscope.ingest.files import zstd
from stepscope.ingest.formats import memory_snapshot
from stepscope.ingest.formats.kineto import stream
from stepscope.ingest.recording import Recording
from stepscope.ingest.sources import archives
from stepscope.ingest.sources.recognition import recognise
from support import ROOT

COMPRESSIONS = {"gzip": gzip.compress, "zstd": zstd.compress, "bzip2": bz2.compress, "xz": lzma.compress}


def trace(rank=None, events=3, **metadata):
    named = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": 2}}
    listed = [op("aten::mm", 10 * at, 5) for at in range(events)]
    return json.dumps({"schemaVersion": 1, **named, "traceEvents": listed, **metadata}).encode()


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def tarred(members):
    """A member whose content is a string is a link to that path."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if isinstance(content, str):
                member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def saved(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / next(iter(contents)) if len(contents) == 1 else folder


def read(path):
    """Each process's rank and number of events, and all that is said about them. It builds no tables."""
    source, readings = recognise(path), []
    for part in source.parts:
        try:
            readings += source.read(part, None)
        except stepscope.StepscopeError as failure:
            readings.append(failure)
    readings += source.losses
    recordings = [each for each in readings if isinstance(each, Recording)]
    said = [str(each) for each in readings if not isinstance(each, Recording)]
    said += [notice.message for each in recordings for notice in each.notices]
    return [(each.process.rank, len(each.events)) for each in recordings], said


def counted(path):
    profile = stepscope.load(path)
    said = [message for (message,) in select(profile, "SELECT message FROM warnings ORDER BY message")]
    return select(profile, "SELECT rank, count(*) FROM events GROUP BY 1 ORDER BY 1"), said


@pytest.mark.parametrize("kind", COMPRESSIONS)
def test_a_compressed_trace_is_read_whole_or_as_far_as_it_goes(kind, tmp_path):
    compress = COMPRESSIONS[kind]
    assert read(saved(tmp_path, {"any name": compress(trace(1))})) == ([(1, 3)], [])
    data = trace(1, 40)
    ((rank, events),), (said,) = read(saved(tmp_path, {"cut": compress(data[:999]) + compress(data[999:])[:20]}))
    assert (rank, events) == (1, data[:999].count(b"{}}")) and f"the {kind} stream is cut short" in said
    assert f"the {kind} stream is corrupt" in read(saved(tmp_path, {"bad": compress(data)[:10] + b"\xff" * 500}))[1][0]


RANKS = {"job/traces/r0.json": trace(0), "job/traces/r1.json.gz": gzip.compress(trace(1, 4)), "job/notes.txt": b"hi"}
ARCHIVES = {
    "zip": zipped(RANKS),
    "from macOS": zipped(RANKS | {"__MACOSX/job/._r0.json": b"\0\5", "job/traces/._r0.json": b"\0\5"}),
    "from Windows": zipped({name.replace("/", "\\"): content for name, content in RANKS.items()}),
    "tar": tarred({f"BM/{name}": content for name, content in RANKS.items()}),
    "tar in a zip": zipped({"artifact.tar.gz": gzip.compress(tarred(RANKS))}),
    **{f"tar in {kind}": compress(tarred(RANKS)) for kind, compress in COMPRESSIONS.items()},
}


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_is_read_as_the_folder_in_it(kind, tmp_path):
    assert read(saved(tmp_path, {"sent": ARCHIVES[kind]})) == ([(0, 3), (1, 4)], [])


def test_a_run_in_an_archive_has_the_same_steps(tmp_path):
    run = next((ROOT / "tests" / "released" / "format-1").rglob("run.json")).parent
    packed = shutil.make_archive(tmp_path / "run", "gztar", run.parent, run.name)
    assert stepscope.load(packed).steps().rows == stepscope.load(run).steps().rows != []


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_no_member_is_written_outside_or_follows_a_link(pack, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    outside = saved(tmp_path, {"outside/secret.json": trace(1)})
    links = {"r1.json": str(outside), "door": str(outside.parent)}
    if pack is zipped:
        links = {zipfile.ZipInfo(name): target for name, target in links.items()}
        for link in links:
            link.external_attr = stat.S_IFLNK << 16
    members = {"r0.json": trace(0), **links, "door/a.txt": b"", "../b.txt": b"", f"{outside.parent}/c.txt": b""}
    processes, said = read(saved(tmp_path, {"sent": pack(members)}))
    assert processes == [(0, 3)]
    assert [line.partition("sent/")[2].partition(":")[0] for line in said] == ["r1.json", "door", "../b.txt"]
    assert (list(outside.parent.iterdir()), list(scratch.iterdir())) == ([outside], [])


TWO = tarred({"r0.json": trace(0), "r1.json": trace(1)})
SECOND = TWO.index(b"r1.json")


@pytest.mark.parametrize(
    "damaged",
    [
        TWO[:SECOND],
        TWO[: SECOND + 600],
        TWO[:SECOND] + b"?" + TWO[SECOND + 1 :],
        tarred({"r0.json": trace(0)}) + tarred({"r1.json": trace(1)}),
        gzip.compress(tarred({"r0.json": trace(0)}))[:-8] + bytes(8),
    ],
    ids=["cut between files", "cut in a file", "a bad header", "two joined", "a wrong checksum"],
)
def test_damage_to_a_tar_is_reported(damaged, tmp_path):
    processes, said = read(saved(tmp_path, {"sent": damaged}))
    assert processes == [(0, 3)] and "sent: the tar archive is cut short or damaged" in said[0]


def test_a_bad_member_costs_only_itself_and_is_named_by_its_archive(tmp_path):
    path = saved(tmp_path, {"sent.zip": zipped({"config.json": b"{}", "r0.json": trace(0), "r1.json": trace(1)})})
    cause = "not a torch.profiler trace: it has no traceEvents array"
    assert counted(path) == ([(0, 3), (1, 3)], [f"Left out: sent.zip/config.json: {cause}"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"7z\xbc\xaf\x27\x1c" + bytes(30), "it is a .7z file"),
        (b"Rar!\x1a\x07\x01\0" + bytes(30), "it is a .rar file"),
        (b"\x04\x22\x4d\x18" + bytes(30), "it is a .lz4 file"),
        (gzip.compress(b"%PDF-1.7\n", mtime=0), "it is a .pdf file"),
        (trace().decode().encode("utf-16"), "UTF-16"),
        (trace().decode().encode("utf-16-le"), "UTF-16"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"Name  Self CPU\n", "text that is not JSON"),
        (b"\n\x05\x12\x03\x08\x01", "binary data"),
        (zipped(RANKS)[:-30], "the zip archive is cut short"),
        (zipped({}), "the archive is empty"),
        (zipped({"a/t.json": trace(), "b/t.json": trace()}), "unpack it and name one of them, such as"),
        (zipped({"a.zip": zipped({"b.zip": zipped(RANKS)})}), "nested over 2 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_in_words(content, cause, tmp_path):
    line = refusal("summary", saved(tmp_path, {"sent": content}))
    assert cause in line and "\\x" not in line and "stepscope-" not in line


FIRST, LAST = trace(0, 3, baseTimeNanoseconds=7), trace(1, 4, baseTimeNanoseconds=9)
BARE = json.dumps([op("aten::mm", 0, 5)]).encode()


@pytest.mark.parametrize(
    ("joined", "processes", "losses"),
    [
        (FIRST + LAST, [(0, 3), (1, 4)], 0),
        (FIRST + b"\r\n\xef\xbb\xbf" + LAST + b"\n" + BARE + BARE, [(0, 3), (1, 4), (None, 1), (None, 1)], 0),
        (gzip.compress(FIRST) + gzip.compress(LAST), [(0, 3), (1, 4)], 0),
        (FIRST[:-60] + LAST, [(0, 2), (1, 4)], 1),
        (FIRST + LAST[:-60], [(0, 3), (1, 3)], 1),
        (FIRST + LAST[:30], [(0, 3)], 1),
        (FIRST + b'{"lr": 1}', [(0, 3)], 1),
    ],
    ids=["two", "four", "gzip", "first cut", "last cut", "last cut early", "then other JSON"],
)
def test_joined_traces_are_each_read_wherever_a_block_ends(joined, processes, losses, tmp_path, monkeypatch):
    path = saved(tmp_path, {"all.json": joined})
    for block in (*range(16, 400, 23), 1 << 18):
        monkeypatch.setattr(stream, "_BLOCK_BYTES", block)
        found, said = read(path)
        assert (found, len(said)) == (processes, losses), f"in blocks of {block}"


def test_joined_traces_keep_their_own_time_base(tmp_path):
    profile = stepscope.load(saved(tmp_path, {"all.json": FIRST + LAST}))
    assert select(profile, "SELECT rank, min(start_ns) FROM events GROUP BY 1 ORDER BY 1") == [(0, 7), (1, 9)]


def test_a_second_pickle_is_said_to_be_unread(tmp_path):
    snapshot = pickle.dumps([{"address": 0, "total_size": 8, "blocks": []}])
    assert f"not the {len(snapshot)} bytes after it" in read(saved(tmp_path, {"s.pickle": snapshot * 2}))[1][0]


def test_a_folder_gives_every_rank_and_names_the_rest(tmp_path):
    ranks = {"r0.json": trace(0), "r1.json.zst": zstd.compress(trace(1)), "r2": trace(2)}
    ranks["r3.json.zip"] = zipped({"r3.json": trace(3)})
    others = {"data.tar": TWO, "old/r0.json": trace(0), "raw.json": b"[[5, 2, 512, 4]]", "s.pkl.gz": b""}
    saved(tmp_path, ranks | others | {"notes.txt": b"hi", "plots/loss.png": b""})
    (tmp_path / "r4.json").symlink_to("gone")
    processes, said = read(tmp_path)
    assert processes == [(rank, 3) for rank in range(4)]
    named = {line.removeprefix(f"{tmp_path}/").partition(":")[0] for line in said}
    assert named == {"data.tar", "old", "raw.json", "s.pkl.gz", "r4.json"}


def test_copies_are_counted_once(tmp_path):
    data = trace()
    copies = {"t.json.gz": gzip.compress(data), "t (1).json": data * 2, "t.json.xz": lzma.compress(data[:-40])}
    processes, said = counted(saved(tmp_path, {"t.json": data, **copies}))
    assert processes == [(0, 3)]
    assert [line.split(": ")[1] for line in said] == ["t (1).json", "t (1).json", "t.json.gz", "t.json.xz"]


def test_an_export_beside_its_trace_is_no_rank(tmp_path):
    stepscope.load(saved(tmp_path, {"t.json": trace()})).export(tmp_path / "timeline.json.gz")
    processes, (said,) = read(tmp_path)
    assert processes == [(None, 3)] and "timeline.json.gz: beside captures" in said


def test_a_stray_trace_is_no_rank_of_a_complete_job(tmp_path):
    saved(tmp_path, {"r0.json": trace(0), "r1.json": trace(1), "stray.json": trace(events=5)})
    processes, (said,) = counted(tmp_path)
    assert processes == [(0, 3), (1, 3)] and "stray.json: it names no rank" in said
    saved(tmp_path, {"later/r2.json": b""})  # it is no part of the source, but the cached tables must not hide it
    assert "later: folders inside" in counted(tmp_path)[1][0]


def test_an_oversize_stream_is_refused_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ENOUGH_TO_JUDGE", 1 << 18)
    events = gzip.compress("".join(json.dumps(op("a", 10 * at, 5)) + "," for at in range(2000)).encode())
    path = saved(tmp_path, {"t.gz": gzip.compress(b"[") + events * 1000})
    monkeypatch.setattr(files, "MAX_BYTES", 100 << 20)
    done = []
    with pytest.raises(stepscope.StepscopeError, match="the limit for one such file"):
        stepscope.load(path, on_progress=lambda read, total: done.append(read / total))
    assert max(done) < 0.1


@pytest.mark.parametrize(
    "pack", [gzip.compress, zstd.compress, lambda data: zipped({"s": data})], ids=["gzip", "zstd", "zip"]
)
def test_what_unpacks_beyond_all_proportion_is_refused(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_ENOUGH_TO_JUDGE", 1 << 18)
    assert "over 250 times its size" in refusal("memory", saved(tmp_path, {"s": pack(b"\x80\x04" + bytes(4 << 20))}))


def test_what_is_held_in_memory_has_a_lower_limit(tmp_path):
    with (path := tmp_path / "s.pickle").open("wb") as file:
        file.write(b"\x80\x04")
        file.truncate(files.MAX_BYTES_IN_MEMORY + 1)  # sparse, so it takes no room
    assert "over 4 GiB, the limit" in refusal("memory", path)


def test_an_archive_of_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    assert "over 2 files" in refusal("summary", saved(tmp_path, {"sent": tarred(RANKS)}))


def test_a_pickle_that_exhausts_memory_is_not_called_damaged(tmp_path, monkeypatch):
    def load(self):
        raise MemoryError

    monkeypatch.setattr(memory_snapshot._PlainData, "load", load, raising=False)
    line = refusal("memory", saved(tmp_path, {"s.pickle": pickle.dumps([])}))
    assert "s.pickle: the pickle asks for more memory" in line
