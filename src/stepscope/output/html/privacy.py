"""Takes folders and source text out of a report that is to be shared. Files keep their own names."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PureWindowsPath

from stepscope.diagnose.findings import without_quotes
from stepscope.diagnose.summary import Summary
from stepscope.output.html.names import place
from stepscope.store.database import Database
from stepscope.store.schema import TABLES

_WORD = r"""[^\s/\\"'`,;:<>|()\[\]{}=]+"""
_FOLDER = rf"{_WORD}(?: {_WORD}){{0,3}}[/\\]+"
_ROOT = r"(?<![\w.>)\]<])(?:\w+://+(?:[\w.@-]+:\w+[/@])?|[A-Za-z]:[/\\]+|~?[/\\]+|\.\.?[/\\])"
_CODE_SUFFIXES = "pyx?|ipynb|[ch](?:pp)?|cuh?|so"
_DATA_SUFFIXES = "jsonl?|ya?ml|txt|csv|gz|tar|bin|pth?|ckpt|safetensors|np[yz]|pkl|pickle|parquet|sqlite"
_FILE = rf"{_WORD}\.(?:{_CODE_SUFFIXES}|{_DATA_SUFFIXES})\b"
# A path from a root goes whole, but for a file's name. Any other must end in one, since `train/loss.total` is a label.
_FOLDERS = re.compile(
    rf"{_ROOT}(?:{_FOLDER})+(?:(?={_FILE})|(?P<last>{_WORD}))|(?<![\w.-])(?:{_WORD}[/\\])+(?={_FILE})"
)
_HOST_ALONE = re.compile(r"\b\w+://[^\s/\"']+")
_LAST_PART = re.compile(r"[/\\]?[^/\\]*$")
_LONGEST_PATH = 4096


def without_source(summary: Summary) -> Summary:
    return {
        **summary,
        "findings": [without_quotes(finding) for finding in summary["findings"]],
        "patch": summary["patch"] and {**summary["patch"], "diff": None},
        "precision_patch": summary["precision_patch"] and {**summary["precision_patch"], "diff": None},
        "processes": [{**each, "git_commit": None, "command": None} for each in summary["processes"]],
    }


def without_folders(sources: Iterable[tuple[Path, Database]]) -> Callable[[str], str]:
    """Make a function that takes the folders out of a text.

    The folders that the captures name go first, because a space in one hides its end from the general pattern.
    """
    known, renamed = {os.getcwd(), str(Path.home())}, dict[str, str]()
    for source, database in sources:
        files = _files(database)
        known |= {str(source.parent), str(source.resolve().parent), *(_LAST_PART.sub("", each) for each in files)}
        renamed |= _namesakes(database)
    namesakes = re.compile(
        rf"(?<![\w./-])(?:{'|'.join(map(re.escape, sorted(renamed, key=len, reverse=True))) or '(?!)'})\b"
    )
    known |= {folder.removeprefix(os.getcwd() + os.sep) for folder in known}
    odd = sorted((each for each in known if each and not re.fullmatch(r"[\w./-]*", each)), key=len, reverse=True)
    odd_folders = re.compile("|".join(rf"{re.escape(folder)}(?=[/\\])" for folder in odd) or "(?!)")

    def scrub(text: str) -> str:
        if "/" not in text and "\\" not in text:
            return text
        text = odd_folders.sub("/folder", namesakes.sub(lambda found: renamed[found[0]], text[:_LONGEST_PATH]))
        text = _FOLDERS.sub(lambda found: "(path)" if found["last"] else "", text)
        return _HOST_ALONE.sub("(path)", text)

    return scrub


def _files(database: Database) -> set[str]:
    tables = [name for name, table in TABLES.items() if any(column.name == "file" for column in table.columns)]
    files = " UNION ".join(f"SELECT DISTINCT file FROM {name}" for name in tables)
    return {row["file"] for row in database.rows(files) if row["file"]}


def _namesakes(database: Database) -> dict[str, str]:
    """Number the user's files that only their folders tell apart, as `utils~1.py`, in each form of their paths."""
    by_name = defaultdict(list)
    query = "SELECT file FROM stacks WHERE user_stack = stack UNION SELECT file FROM events"
    for file in sorted(row["file"] for row in database.rows(query) if row["file"]):
        by_name[PureWindowsPath(file).name].append(file)
    return {
        form: f"{Path(name).stem}~{number}{Path(name).suffix}"
        for name, files in by_name.items()
        for number, file in enumerate(files if len(files) > 1 else (), 1)
        for form in (file, place(file, None) or file)
    }
