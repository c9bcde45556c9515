"""Edits keep the rest of a file as its author wrote it, and `git apply` takes the patch."""

import ast
import subprocess
from textwrap import dedent

import pytest

from stepscope.contract.errors import StepscopeError
from stepscope.contract.trials import Site
from stepscope.tune.editing import edits
from stepscope.tune.editing.patches import as_patch, read_patch
from stepscope.tune.editing.source import Sources


def site_of(file, name):
    """The end of the first call of `name`, as Python's own parser places it."""
    calls = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.Call))
    call = min((each for each in calls if ast.unparse(each.func).endswith(name)), key=lambda each: each.lineno)
    return Site(str(file), call.lineno, call.end_lineno, call.end_col_offset)


def after(tmp_path, source, name, make):
    (file := tmp_path / "train.py").write_text(dedent(source))
    sources = Sources(tmp_path)
    edit = make(sources, site_of(file, name))
    return edit and edits.applied([edit])[file].decode()


def fused(sources, site):
    return edits.set_arguments(sources.call_at(site), {"fused": "True", "foreach": None}, ["params", "lr", "fused"])


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("Adam(p)", "Adam(p, fused=True)"),
        ("Adam(p, fused = False)", "Adam(p, fused = True)"),
        ("Adam(p, 0.1, False)", "Adam(p, 0.1, True)"),
        ("Adam(p, foreach=True)", "Adam(p, fused=True)"),
        ("Adam(p, **options)", 'Adam(p, **{**options, "fused": True})'),
        ("Adam(p for p in ps)", "Adam((p for p in ps), fused=True)"),
        ("é = 'ü'; f(Adam(p), g(q))", "é = 'ü'; f(Adam(p, fused=True), g(q))"),
        ("Adam(\n    p,\n    lr=1,  # why\n)", "Adam(\n    p,\n    lr=1,  # why\n    fused=True,\n)"),
        ("Adam(p,\n     lr=1)", "Adam(p,\n     lr=1,\n     fused=True)"),
        ("Adam(\n    p, lr=1\n)", "Adam(\n    p, lr=1, fused=True\n)"),
    ],
)
def test_an_argument_is_set_in_the_style_of_its_call(tmp_path, before, expected):
    assert after(tmp_path, before, "Adam", fused) == expected


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        ("import gc\nimport os\nfor x in y:\n    gc.collect()\n    f()\n", "import os\nfor x in y:\n    f()\n"),
        ("for x in y:\n    f()\n    if x % 5 == 0:\n        collect()\n", "for x in y:\n    f()\n"),
        ("if tick():\n    collect()\n", "if tick():\n    pass\n"),
        ("if a:\n    collect()\nelse:\n    f()\n", "if a:\n    pass\nelse:\n    f()\n"),
        ("if a:\n    f()\nelif b:\n    collect()\n", "if a:\n    f()\nelif b:\n    pass\n"),
        ("del x; collect()\n", "del x; pass\n"),
        ("print(collect())\n", None),
    ],
)
def test_a_call_is_removed_and_nothing_else_that_acts(tmp_path, before, expected):
    assert (
        after(tmp_path, before, "collect", lambda sources, site: edits.remove_call(sources.call_at(site))) == expected
    )


@pytest.mark.parametrize(
    ("before", "added"),
    [
        ("model = Net().to(device).eval()\n", "model.compile()\n"),
        ("loss, self.net = Loss(), Net()\n", "self.net.compile()\n"),
        ("model: Module = Net()\n", "model.compile()\n"),
        ("train(Net())\n", None),
        ("output = Net()(x)\n", None),
        ("if a: model = Net()\n", None),
    ],
)
def test_a_method_is_called_only_on_a_name_that_is_known_to_be_the_module(tmp_path, before, added):
    found = after(
        tmp_path, before, "Net", lambda sources, site: edits.call_method(sources.binding([site]), "compile()")
    )
    assert found == (added and before + added)


def test_statements_at_the_start_follow_the_imports_and_get_their_own(tmp_path):
    before = (
        '"""Trains."""\nfrom __future__ import annotations\nimport os\nos.putenv("A", "1")\nfrom torch import nn\nf()\n'
    )
    found = after(
        tmp_path, before, "f", lambda sources, site: edits.after_imports(sources.file(site.file), "g()", "gc", "torch")
    )
    assert found == before.replace("import os", "import gc\nimport os").replace("f()", "import torch\n\ng()\nf()")


FLAGS = """parser.add_argument("-j", "--workers", default=0)
parser.add_argument("--debug", action="store_true")
DataLoader(d, num_workers=args.workers)
if args.debug:
    detect()
"""


@pytest.mark.parametrize(("command", "expected"), [([], FLAGS.replace("default=0", "default=8")), (["-j", "0"], None)])
def test_a_setting_that_comes_from_a_flag_stays_a_flag(tmp_path, command, expected):
    (file := tmp_path / "train.py").write_text(FLAGS)
    sources = Sources(tmp_path, command)
    edit = edits.set_arguments(sources.call_at(site_of(file, "DataLoader")), {"num_workers": "8"})
    assert (edit and edits.applied([edit])[file].decode()) == expected
    assert edits.remove_call(sources.call_at(site_of(file, "detect"))) is None


SAVED = {
    "Windows line ends": b"import torch\r\nif a:\r\n    o = Adam(p)\r\n",
    "a byte order mark": b"\xef\xbb\xbfo = Adam(p)\nif a:\n    f()\n",
    "Latin-1": b"# coding: latin-1\nif a:\n    s = '\xe9\xe9'; o = Adam(p)\n",
    "tabs and no last line end": b"if a:\n\to = Adam(p)",
    "a form feed": b"f()\n\x0c\no = Adam(p)\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize("in_repository", [False, True])
def test_git_applies_the_patch_in_the_working_directory(tmp_path, content, in_repository):
    (work := tmp_path / "below the top").mkdir()
    (file := work / "my train.py").write_bytes(content)
    if in_repository:
        subprocess.run(["git", "init", "-q", tmp_path], check=True)
    sources = Sources(work)
    contents = edits.applied([fused(sources, site_of(file, "Adam"))])
    (patch := tmp_path / "fix.patch").write_bytes(as_patch(contents, sources.contents(), work))
    assert read_patch(patch, work)[1] == contents and file.read_bytes() == content
    subprocess.run(["git", "apply", patch], cwd=work, check=True, capture_output=True)
    assert file.read_bytes() == content.replace(b"Adam(p)", b"Adam(p, fused=True)")


def test_a_file_outside_the_folder_or_that_does_not_parse_is_not_edited(tmp_path):
    (work := tmp_path / "work").mkdir()
    (tmp_path / "outside.py").write_text("f()\n")
    (work / "link.py").symlink_to(tmp_path / "outside.py")
    (work / "broken.py").write_text("f(\n")
    assert [Sources(work).file(str(work / name)) for name in ("../outside.py", "link.py", "broken.py")] == [None] * 3


def test_what_git_diff_wrote_is_read_from_any_folder_of_the_repository(tmp_path):
    def git(*words):
        return subprocess.run(["git", *words], cwd=tmp_path, check=True, capture_output=True).stdout

    (work := tmp_path / "project").mkdir()
    (work / "train.py").write_text("a = 1\n")
    (work / "old.py").write_text("kept = 1\n")
    git("init")
    git("add", ".")
    tree = git("write-tree").decode().strip()
    (work / "train.py").write_text("a = 2\n")
    git("mv", "project/old.py", "project/new.py")
    (patch := tmp_path / "my.patch").write_bytes(git("diff", tree))
    git("apply", "--reverse", patch)
    assert read_patch(patch, work)[1] == {
        work / "train.py": b"a = 2\n",
        work / "old.py": None,
        work / "new.py": b"kept = 1\n",
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "No valid patches"),
        ("--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-b = 1\n+b = 2\n", "patch does not apply"),
        ("--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-a = 0\n+a = 1\n", "applied already"),
        ("--- a/../train.py\n+++ b/../train.py\n@@ -1 +1 @@\n-a = 1\n+a = 2\n", "outside that folder"),
    ],
)
def test_a_patch_that_does_not_apply_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "train.py").write_text("a = 1\n")
    (tmp_path / "my.patch").write_text(text)
    with pytest.raises(StepscopeError, match=cause):
        read_patch(tmp_path / "my.patch", tmp_path)
