"""An importer is one file and one registration."""

from reading import op_log
from reading.made_traces import select
from reading.terminal import command, refusal
from stepscope import load
from stepscope.ingest.formats import registry

SAMPLE = "# op log\n0 900 aten::mm\n100 400 aten::copy_\n1000 1500 aten::mm\n"


def test_a_registered_format_is_read_alone_and_as_ranks(tmp_path, monkeypatch):
    registered = registry.Format(op_log.is_op_log, op_log.read_op_log, (".oplog",))
    monkeypatch.setattr(registry, "FORMATS", [registered, *registry.FORMATS])
    for rank in range(2):
        (tmp_path / f"rank{rank}.oplog").write_text(SAMPLE.replace("1500", str(1500 + rank)))
    rows = load(tmp_path / "rank0.oplog").ops().rows
    assert [(row["name"], row["self_cpu_ns"]) for row in rows] == [("aten::mm", 1100), ("aten::copy_", 300)]
    assert select(load(tmp_path), "SELECT rank, count(*) FROM events GROUP BY 1 ORDER BY 1") == [(0, 3), (1, 3)]
    assert command("report", tmp_path, "-o", tmp_path / "page.html").status == 0
    (tmp_path / "bad.oplog").write_text(SAMPLE + "5 1 backwards")
    assert "bad.oplog: line 5" in refusal("summary", tmp_path / "bad.oplog")
