"""What the file holds and does not hold, and what happens when it cannot be written."""

import os
import shutil
import sys

import pytest

import stepscope
from programs import record
from reading import made_traces as made
from reading.terminal import command, refusal
from report.pages import content_of, report_of, waiting_for_the_gpu
from stepscope.contract.redaction import redact_source
from stepscope.output.html.privacy import without_folders
from support import TRACES, needs_traces


def first_excerpt(file):
    return content_of(file)["views"]["overview"]["findings"][0]["excerpt"]


def trace_of_loading(folder, name):
    events = []
    for step in range(3):
        events += [
            made.annotation(f"ProfilerStep#{step}", 10_000 * step, 10_000),
            made.op("aten::mm", 10_000 * step, 100),
        ]
        events.append(made.op(f"{name}(1): load", 10_000 * step + 200, 9_000) | {"cat": "python_function"})
    return made.load(folder, events)


def test_run_ends_by_naming_the_report_and_keeps_the_programs_status(run):
    assert run.process.returncode == 3
    assert run.process.stderr.splitlines()[-2] == f"Report: {run.folder / 'report.html'}"


def test_a_report_that_cannot_be_written_costs_nothing_else(tmp_path):
    body = """
        import os
        os.mkdir(os.path.join(os.path.dirname(__file__), "run", "report.html"))
        raise SystemExit(7)
    """
    recorded = record(tmp_path, body, prelude="", report=True, status=7)
    assert recorded.process.stderr.splitlines()[-2].startswith("stepscope: no report: ")
    assert recorded.profile.summary().processes[0]["ending"] == "exit status 7"
    assert not list(recorded.folder.glob(".stepscope-*"))


@pytest.mark.slow
def test_a_replaced_run_does_not_keep_the_earlier_report(tmp_path):
    assert (record(tmp_path, "pass", prelude="", report=True).folder / "report.html").is_file()
    assert not (record(tmp_path, "pass", "--force", prelude="").folder / "report.html").exists()


def test_sharing_leaves_out_source_and_folders(run, tmp_path):
    private = ["secret project", "time.sleep(0.02", str(run.folder.parent.parent), sys.prefix]
    assert all(text in (run.folder / "report.html").read_text() for text in private)
    shared = tmp_path / "shared.html"
    assert command("report", run.folder, "-o", shared, "--share").status == 0
    assert [text for text in (*private, "project", "torch/nn") if text in shared.read_text()] == []
    (finding, *_), operators = (
        content_of(shared)["views"][name][key] for name, key in [("overview", "findings"), ("operators", "tables")]
    )
    assert finding["place"] in (f"program.py:{run.line('wait')}", f"program.py:{run.line('stall')}")
    assert "train/forward" in [row[0] for row in operators[0]["rows"]]

    assert command("diff", run.folder, run.folder, "--report", shared, "--share").status == 0
    assert [text for text in private if text in shared.read_text()] == []


def test_files_of_one_name_stay_apart_when_their_folders_are_left_out(tmp_path):
    def trace(name, slowed):
        events = []
        for step in range(4):
            events.append(made.annotation(f"ProfilerStep#{step}", 10_000 * step, 10_000))
            for start, file, length in (
                (100, "/job/data/utils.py", 1000 + slowed),
                (5000, "/job/model/utils.py", 1000),
            ):
                events.append(made.op(f"{file}(3): apply", 10_000 * step + start, length) | {"cat": "python_function"})
                events.append(made.op("aten::mm", 10_000 * step + start + 1, 10))
        (tmp_path / name).mkdir()
        return made.load(tmp_path / name, events)

    for share, files in ((False, ["/job/data/utils.py", "/job/model/utils.py"]), (True, ["utils~1.py", "utils~2.py"])):
        before, after = trace(f"before{share}", 0), trace(f"after{share}", 2000)
        (lines,) = content_of(report_of(after, tmp_path, share=share))["views"]["python"]["tables"]
        assert sorted(row[0] for row in lines["rows"]) == [f"{file}:3" for file in files]
        command("diff", before.source, after.source, "--report", tmp_path / "diff.html", *["--share"] * share)
        tables = {each["title"]: each for each in content_of(tmp_path / "diff.html")["views"]["diff"]["tables"]}
        assert sorted(row[0] for row in tables["Function"]["rows"]) == [f"apply in {file}" for file in files]
        assert tables["Function"]["full_bar"] == max(max(row[1:3]) for row in tables["Function"]["rows"])


@needs_traces
@pytest.mark.parametrize("name", ["kineto/tl-h100-bert.json.gz", "memory/cs336-wedson-train.pickle"])
def test_no_folder_of_a_public_capture_is_shared(tmp_path, name):
    profile = stepscope.load(TRACES / name)
    files = profile.sql("SELECT file FROM stacks UNION SELECT file FROM blocks").rows
    folders = {os.path.dirname(row["file"]) + "/" for row in files if "/" in (row["file"] or "").strip("/")}
    assert any(folder in report_of(profile, tmp_path).read_text() for folder in sorted(folders, key=len))
    text = report_of(profile, tmp_path, share=True).read_text()
    assert [folder for folder in folders if folder in text] == []


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/data/team/train.py:12 in step", "train.py:12 in step"),
        ("models/vit/block.py:3", "block.py:3"),
        (r"C:\Users\me\train.py:4", "train.py:4"),
        ("read ~/sets/images, from s3://bucket/key/part-1", "read (path), from (path)"),
        ("open /srv/Acme Corp/Q3 merger/data.bin", "open data.bin"),
        ("read /home/someone", "read (path)"),
        ("get https://me:fake@host?sig=fake twice", "get (path) twice"),
        ("encoder/layer.attn", "encoder/layer.attn"),
        ("train/forward at 3 TFLOP/s, I/O", "train/forward at 3 TFLOP/s, I/O"),
        ("Memcpy DtoH (Device -> Pageable) </b>", "Memcpy DtoH (Device -> Pageable) </b>"),
    ],
)
def test_paths_are_told_from_labels(text, shared):
    assert without_folders([])(text) == shared


def test_source_that_changed_since_the_run_is_not_quoted(run, tmp_path):
    before = run.script.stat()
    try:
        run.script.touch()
        assert "newer than the recording" in first_excerpt(report_of(run.profile, tmp_path))["missing"]
    finally:
        os.utime(run.script, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(("name", "is_quoted"), [("data.py", True), ("token.txt", False)])
def test_a_trace_gets_only_its_own_python_source_quoted(tmp_path, monkeypatch, name, is_quoted):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / name).write_text("def load(): unrelated")
    os.utime(tmp_path / "elsewhere" / name, (0, 0))
    monkeypatch.chdir(tmp_path / "elsewhere")
    (tmp_path / name).write_bytes("\ufeffdef load():\r\n    return 'café'\r\n".encode())
    os.utime(tmp_path / name, (0, 0))
    excerpt = first_excerpt(report_of(trace_of_loading(tmp_path, name), tmp_path))
    assert excerpt == ({"first": 1, "line": 1, "lines": ["def load():", "    return 'café'"]} if is_quoted else None)


def test_bad_outputs_are_refused_and_nothing_is_lost(run, tmp_path):
    trace = waiting_for_the_gpu(tmp_path).source
    recorded = trace.read_bytes()
    assert "part of the capture" in refusal("report", trace, "-o", trace)
    assert "part of the capture" in refusal("report", run.folder, "-o", run.folder / "run.json")
    assert "No such file or directory" in refusal("report", trace, "-o", tmp_path / "missing" / "page.html")
    assert "existing folder" in refusal("report", trace, "-o", tmp_path)
    assert "has no rank 4" in refusal("report", trace, "-o", tmp_path / "page.html", "--rank", 4)
    assert "--report" in refusal("diff", trace, trace, "--share")
    assert trace.read_bytes() == recorded and not (tmp_path / "page.html").exists()


def test_a_runs_report_can_be_written_again_in_place(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "copy")
    assert command("report", copy, "-o", copy / "report.html").status == 0
    assert content_of(copy / "report.html")["title"] == "copy"


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        ('WANDB_API_KEY = "hunter2"', 'WANDB_API_KEY = "..."'),
        ("password: str | None = b'hunter2'  # don't tell", "password: str | None = b'...'  # ..."),
        ("connect('#', \"it's\")  # it's hunter2, isn't it", "connect('#', \"it's\")  # ..."),
        ('so it\'s """  # it\'s hunter2', 'so it\'s """  # ...'),
        ("@@ -1 +1 @@\n-a(1)  # hunter2\n+a(2)  #hunter2\n #\n", "@@ -1 +1 @@\n-a(1)  # ...\n+a(2)  # ...\n # ...\n"),
        ('load("org/model", token="hunter2", device="cpu")', 'load("org/model", token="...", device="cpu")'),
        ('os.environ["HF_TOKEN"] = "hunter2"', 'os.environ["HF_TOKEN"] = "..."'),
        ('getenv("DB_PASSWORD", """hun\\"ter2""")', 'getenv("DB_PASSWORD", """...""")'),
        ('{"x-api-key": "hunter2"}', '{"x-api-key": "..."}'),
        ('login("hunter2")', 'login("...")'),
        ('    "hf_' + "aB3d" * 8 + '",', '    "...",'),
        ('tokenizer("bert-base-uncased", padding="max_length")["input_ids"]', None),
        ('torch.save(state, f"checkpoints/epoch_{epoch}.pt")', None),
    ],
)
def test_secrets_are_taken_out_of_source(line, quoted):
    assert redact_source(line) == (quoted or line)


def test_no_secret_of_the_source_is_quoted(tmp_path):
    (tmp_path / "data.py").write_text('def load(token="hunter2"):  # hunter2\n    API_KEY = "hunter2"\n# hunter2\n')
    os.utime(tmp_path / "data.py", (0, 0))
    text = report_of(trace_of_loading(tmp_path, "data.py"), tmp_path).read_text()
    assert text.count("def load(token=") == 2 and "API_KEY" in text and "hunter2" not in text
