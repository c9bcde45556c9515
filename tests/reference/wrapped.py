"""The page of what is wrapped in a job, from the table of patches."""

import sys

from reference import markdown
from reference.docstrings import after_summary
from stepscope.capture.process import patch_table


def page():
    rows = [(scope.value, _by_library(patch_table.PATCHES[scope])) for scope in patch_table.PatchScope]
    table = markdown.table(("When", "Wrapped"), rows)
    return markdown.page("What is wrapped in a job", after_summary(patch_table), table)


def _by_library(targets):
    names = {}
    for target in targets:
        module, _, attribute = target.partition(":")
        name = attribute if "." in attribute else f"{module.lstrip('_')}.{attribute}"
        names.setdefault(_library(module), []).append(f"`{name}`")
    return " ".join(f"In {library}: {', '.join(wrapped)}." for library, wrapped in names.items())


def _library(module):
    package = module.partition(".")[0]
    if module.startswith(("torch._dynamo", "torch._inductor")):
        return "torch's compiler"
    return "Python" if package in sys.stdlib_module_names else package
