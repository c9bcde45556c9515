"""The page of peaks, from the published table and the docstrings of the package `peaks`."""

from reference import markdown
from reference.docstrings import after_summary
from stepscope.peaks import measuring, override, published, selection
from stepscope.peaks.peak import PRECISIONS


def page():
    return markdown.page(
        "Peaks",
        "A peak is the fastest that a device can compute, in each precision, or move memory. "
        "MFU and the roofline are shares of it.",
        after_summary(selection),
        "## Giving a peak",
        after_summary(override),
        "## Published peaks",
        "Rates are in TFLOP/s without sparsity, and a GB is 10⁹ bytes. "
        "A dash means that the device lacks the precision, or that no figure was found.",
        markdown.table(("Key", *PRECISIONS, "GB/s", "Read in"), map(_row, published.MODELS.values())),
        "\n".join(f"- {remark}" for remark in published.REMARKS),
        "### Where the figures were read",
        after_summary(published),
        _sources(),
        "### Recognising a GPU",
        after_summary(published.published_peak),
        "## The measurement",
        after_summary("stepscope.peaks.probe"),  # by name, since it imports torch
        "### When it is taken",
        after_summary(measuring),
    )


def _row(model):
    rates = (f"{model.teraflops[each]:g}" if each in model.teraflops else "-" for each in PRECISIONS)
    return f"`{model.key}`", *rates, f"{model.bandwidth_gb:g}", model.source


def _sources():
    cited = {name for model in published.MODELS.values() for name in model.source.split(", ")}
    assert cited == set(published.SOURCES), f"not both cited and credited: {cited ^ set(published.SOURCES)}"
    return markdown.table(("Name", "What it is"), published.SOURCES.items())
