"""`--format markdown` is short, leads with the verdict, and keeps users' text as text."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from bad_input import samples
from reading.terminal import command, refusal
from stepscope.contract.warnings import BUSY_MACHINE, FEW_SAMPLES, TRUNCATED, warning
from stepscope.output.document import Paragraph, TextColumn, TextTable, caveats_text, warnings_text
from stepscope.output.markdown import markdown
from support import ROOT

ON_A_GPU = ROOT / "tests" / "fixtures" / "demo-on-h200"
RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
MARKUP = ["`", "``", "*", "**", "_", "__", "~~", "|", "\\", "<b>", "<!--", "[a](b)", "![", "&amp;", "#", "#12", "@me"]
MARKUP += [
    ">",
    "-",
    "+",
    "1.",
    "2)",
    "===",
    "$x$",
    ":tada:",
    "http://a.b",
    "www.a.b",
    "a@b.c",
    "\n",
    "\t",
    " ",
    "a",
    ")",
    "(",
    ".",
]
TEXTS = st.lists(st.sampled_from(MARKUP), min_size=1, max_size=8).map("".join).filter(lambda text: text.strip(" "))


def shown(text):
    """The kinds of block, and the tokens inside each, as an independent parser sees them."""
    tokens = RENDERER.parse(text)
    inside = [
        [each for each in token.children if each.content or each.type != "text"] for token in tokens if token.children
    ]
    return [token.type for token in tokens if token.nesting >= 0 and token.type != "inline"], inside


def letters(text):
    return re.sub(r"[` ]", "", text.replace("\n", r"\n").replace("\t", r"\t"))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(TEXTS)
def test_any_text_stays_text(text):
    table = TextTable([TextColumn("Name", [text], is_text=True), TextColumn("Time", ["1"])])
    blocks, (paragraph, item, _, _, cell, time) = shown(
        markdown([Paragraph(text.lstrip(" ")), Paragraph(f" {text}"), table], [])
    )
    assert [kind.removesuffix("_open") for kind in blocks] == [
        *("paragraph", "bullet_list", "list_item", "paragraph"),
        *("table", "thead", "tr", "th", "th", "tbody", "tr", "td", "td"),
    ]
    assert time[0].content == "1"
    for tokens in (paragraph, item, cell):
        assert {each.type for each in tokens} <= {"text", "code_inline"}
        assert letters("".join(each.content for each in tokens)) == letters(text)
        # GitHub acts on these too, outside code.
        assert not re.search(r"[@#$]|://|www\.|:\w", "".join(each.content for each in tokens if each.type == "text"))


def test_a_huge_result_keeps_its_cautions_its_verdict_and_some_notes():
    long = " ".join(["<" * 300] * 300)
    warnings = [warning(FEW_SAMPLES, "Few."), *(warning(TRUNCATED, f"{n} {long}") for n in range(500))]
    warnings += [warning(code, long) for code in ("no_steps", "ranks_missing")] + [warning(BUSY_MACHINE, "Busy.")]
    table = TextTable([TextColumn("Name", [long] * 100, is_text=True)] * 5)
    document = [*caveats_text(warnings), Paragraph("Verdict: slow.", "bold"), *[table, Paragraph(long)] * 5]
    text = markdown(document, warnings_text(warnings, document))
    assert len(text) <= 8_000 and text.count("Caution: ") == 3 and text.startswith("Caution: Busy.")
    assert "**Verdict: slow.**" in text and "Note: Few." in text and "More is left out" in text


def test_a_caution_is_not_repeated_as_a_note():
    warnings = [warning(FEW_SAMPLES, "Few."), warning(BUSY_MACHINE, "Busy.")]
    document = [*caveats_text(warnings), Paragraph("Verdict.")]
    assert markdown(document, warnings_text(warnings, document)) == "Caution: Busy.\n\nVerdict.\n\nNote: Few.\n"


def test_a_summary_leads_with_its_verdict_and_holds_its_notes():
    status, out, err = command("summary", ON_A_GPU, "--format", "markdown")
    assert (status, err) == (0, "") and len(out) < 4_000
    assert re.match(
        r"\*\*Verdict: The loop waits for batches .*train.py:26`. Fixing that would save about 58% .* another 24%", out
    )
    assert "| input | 38.5 ms | 63% | 0 |" in out and "Note: FLOPs are unknown for 7%" in out


def test_a_caution_comes_before_the_verdict_in_either_format(tmp_path):
    trace = samples.trace(tmp_path / "trace.json")
    trace.write_bytes(trace.read_bytes()[: trace.stat().st_size * 9 // 10])
    for printed_as in ("text", "markdown"):
        _, out, err = command("summary", trace, "--format", printed_as)
        assert out.startswith("Caution: ") and out.index("incomplete") < out.index("Verdict: ")
        assert (out + err).count("incomplete") == 1
    assert "incomplete" in command("summary", trace, "--format", "csv").err


def test_a_diff_has_its_gate_before_any_table():
    status, out, err = command("diff", ON_A_GPU, ON_A_GPU, "--fail-above", "50%", "--format", "markdown")
    assert (status, err) == (0, "") and out.startswith("**No change beyond noise")
    assert out.index("**Gate passed") < out.index("| Phase |")


def test_a_table_command_has_no_markdown():
    assert "invalid choice" in refusal("ops", ON_A_GPU, "--format", "markdown")
