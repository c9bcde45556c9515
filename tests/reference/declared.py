"""The pages that each list one kind of declaration."""

from reference.markdown import page, table
from stepscope.analyses.diff.comparability import _SUBJECTS
from stepscope.capture.torch_internals import features
from stepscope.contract.warnings import DECLARED
from stepscope.diagnose.rules import RULES
from stepscope.store.schema import OWNER, TABLES
from stepscope.tune.remedies.catalogue import REMEDIES


def rules_page():
    return page(
        "Rules",
        "Each finding comes from one of these rules. Where two could claim the same time, the earlier one has it. The "
        "last column says how much of that time is assumed to remain after the fix, from which "
        "[the saving is estimated](savings.md).",
        table(
            ("`kind`", "Finds", "Left after the fix"),
            [(f"`{each.kind}`", each.finds, each.leaves) for each in RULES.values()],
        ),
    )


def remedies_page():
    return page(
        "Remedies",
        "These are the fixes that `stepscope tune` can try, by the names that `--only` takes. None changes the batch "
        "size of training, the sampler, the learning rate or the optimizer's arithmetic. Under Trainer and Lightning, "
        "a remedy edits their own setting where they have one.",
        table(("Remedy", "What it does"), [(f"`{name}`", module.__doc__) for name, module in REMEDIES.items()]),
    )


def warnings_page():
    severities = [
        ("`info`", "The figures are right, but could be misread"),
        ("`doubt`", "A figure may be wrong or rough"),
        ("`loss`", "Something is missing from the result"),
        ("`error`", "A part of stepscope did not work"),
    ]
    parts = [each for each in vars(features).values() if isinstance(each, features.Feature)]
    rows = [
        (f"`{code}`", each.severity, "caution" if each.is_caveat else "note", each.remedy)
        for code, each in sorted(DECLARED.items())
    ]
    return page(
        "Warnings",
        "JSON lists a result's warnings under `warnings`, each with a code and a message. As text, a caution comes "
        "before the verdict of `summary`, `tune` or `diff`, and a note follows the result. In a code, `*` stands for "
        "the name of a part, a setting or a table.",
        table(("Severity", "Meaning"), severities),
        table(("Code", "Severity", "Shown as", "What to do"), rows),
        "## Runs that differ",
        f"`diff` can give {', '.join(f'`different_{each}`' for each in _SUBJECTS)} and `different_shapes`.",
        "## An untried torch",
        "If torch lacks a private name that a part of the recording needs, that part is switched off.",
        table(("Code", "What is switched off"), [(f"`{each.code}_unsupported`", each.without) for each in parts]),
    )


def tables_page():
    def listed(columns):
        return table(("Column", "Type", "Meaning"), [(f"`{each.name}`", each.type, each.meaning) for each in columns])

    return page(
        "Tables",
        "`stepscope sql` queries these, and `stepscope export` writes them. Every table begins with these columns.",
        listed(OWNER),
        *(f"## {name}\n\n{each.meaning}\n\n{listed(each.columns[len(OWNER) :])}" for name, each in TABLES.items()),
    )
