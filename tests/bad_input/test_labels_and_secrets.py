"""A label is only ever text, and an environment variable goes nowhere."""

import csv
import gzip
import io
import json
import os
import re

import pyarrow.parquet as pq
import pytest

import stepscope
import support
from bad_input.commands import ask_everything
from bad_input.samples import SECRET, sample
from programs import record
from reading.made_traces import select
from reading.terminal import command
from report.pages import content_of
from stepscope.contract import layout
from stepscope.ingest.building import store_tables
from stepscope.output.exports.results import csv_cell, write_csv
from stepscope.store import cache

LABEL = "=cmd|'/C calc'!A0\"); DROP TABLE events; --\n@x;+1\t-2 $1 ? %s {0} \\ </script> é"
FORMULA = re.compile(r"\s*[=+\-@](?![\d.e+-]*$)")


def cells(text):
    """As a spreadsheet cuts them, whichever separator its locale has."""
    return [cell for cut in ",;\t" for row in csv.reader(io.StringIO(text), delimiter=cut) for cell in row]


@pytest.mark.parametrize("label", ["=A1", "+A1", "-A1", "@A1", " =A1", "\n=A1", "a;=A1;", "a\t=A1", 'a;"=A1', "a\n=A1"])
def test_no_label_is_a_formula(label):
    text = io.StringIO()
    write_csv(text, {"columns": ["n", label, "list"], "rows": [{"n": -1, label: label, "list": [label]}]})
    assert not [cell for cell in cells(text.getvalue()) if FORMULA.match(cell) and not cell.startswith("-1")]
    assert next(csv.reader(io.StringIO(text.getvalue())))[1].replace("'", "") == label


@pytest.mark.parametrize("value", [-1, -0.5, None, "aten::add_", "a - b; --rank 1", "f<-1, 2>"])
def test_other_cells_are_left_alone(value):
    assert csv_cell(value) == value


@pytest.mark.parametrize("kind", ["kineto", "nsight", "nvprof", "mxnet", "snapshot"])
@pytest.mark.slow(keep=1)
def test_a_label_comes_back_as_it_was(kind, tmp_path):
    source = sample(kind, tmp_path, LABEL)
    profile, quoted = stepscope.load(source), LABEL.replace("'", "''")
    query = f"SELECT name FROM (SELECT name FROM events UNION SELECT name FROM annotations) WHERE name = '{quoted}'"
    assert select(profile, query) == [(LABEL,)]
    assert json.loads(command("sql", source, query, "--format", "json").out)["rows"] == [{"name": LABEL}]
    for words in (["sql", source, query], ["ops", source], ["kernels", source, "--by-launch"], ["summary", source]):
        printed = cells(command(*words, "--format", "csv").out)
        assert printed and not [cell for cell in printed if re.match(r"\s*(=cmd|@x|\+1|-2 \$)", cell)]
    profile.export(tmp_path / "out.json")
    assert LABEL in {event.get("name") for event in json.loads((tmp_path / "out.json").read_text())["traceEvents"]}
    profile.export(tmp_path / "tables")
    tables = (pq.read_table(tmp_path / "tables" / f"{name}.parquet") for name in ("events", "annotations"))
    assert any(LABEL in table["name"].to_pylist() for table in tables)


def unpacked(*folders):
    """All that their files say, once decompressed."""
    texts = []
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        content = file.read_bytes()
        texts.append(gzip.decompress(content) if file.suffix == ".gz" else content)
        if file.suffix == ".parquet":
            texts.append(str(pq.read_table(file).to_pylist()).encode())
        if file.suffix == ".html":
            texts.append(str(content_of(file)).encode())
    return b"".join(texts).decode(errors="replace")


@pytest.mark.parametrize("kind", ["nsight", "nvprof", "kineto", "gzip", "ranks", "mxnet", "snapshot", "run"])
def test_a_captures_environment_reaches_no_table_export_report_or_output(kind, tmp_path, monkeypatch):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    source, outputs = sample(kind, tmp_path / "in"), tmp_path / "out"
    assert SECRET in unpacked(tmp_path / "in")
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(outputs / "cache"))
    printed = ask_everything(source, outputs, turn=1)
    if kind == "run":
        store_tables(source)
    written = unpacked(outputs, source / layout.TABLES)
    assert source.name in written
    assert SECRET not in written + str(printed)


def test_a_jobs_environment_reaches_neither_its_folder_nor_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    body = """
        token, model = os.environ["HF_TOKEN"], mlp()
        for (x,) in DataLoader(TensorDataset(torch.randn(160, 4)), batch_size=8, num_workers=1):
            model(x).sum().backward()
        raise ValueError(token)
    """
    names = ("HF_TOKEN", "SLURM_JOB_NAME", "TORCHELASTIC_RUN_ID", "NCCL_COMM_ID", "WANDB_API_KEY")
    run = record(tmp_path, body, status=1, report=True, env=os.environ | dict.fromkeys(names, SECRET))
    written = unpacked(run.folder, tmp_path / "cache")
    assert "aten::addmm" in written and (run.folder / layout.REPORT).exists()
    assert SECRET not in written


def test_variables_that_the_command_line_sets_lose_their_values(tmp_path):
    words = ["env", f"A={SECRET}", "sh", "-c", f"B_2='x {SECRET}' true lr=0.1 --export=ALL,C={SECRET}"]
    assert support.stepscope("run", "-o", tmp_path / "run", "--", *words).returncode == 0
    manifest = json.loads((tmp_path / "run" / layout.MANIFEST).read_text())
    assert manifest["command"] == ["env", "A=...", "sh", "-c", "B_2=... true lr=0.1 --export=ALL,C=..."]
