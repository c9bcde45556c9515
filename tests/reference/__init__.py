"""Makes the generated pages of docs/reference from the source's declarations. `make docs` writes them."""

from reference import commands, declared, json_keys, peaks, python, run_folder, wrapped
from support import ROOT

FOLDER = ROOT / "docs" / "reference"
_MAKERS = {
    "commands.md": commands.page,
    "python.md": python.page,
    "json.md": json_keys.page,
    "rules.md": declared.rules_page,
    "remedies.md": declared.remedies_page,
    "warnings.md": declared.warnings_page,
    "tables.md": declared.tables_page,
    "peaks.md": peaks.page,
    "run-folder.md": run_folder.page,
    "wrapped.md": wrapped.page,
}
NAMES = list(_MAKERS)


def text_of(name):
    return f"<!-- `make docs` generates this page from the source. -->\n\n{_MAKERS[name]()}"
