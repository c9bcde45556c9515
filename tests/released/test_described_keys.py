"""Readers ignore keys that they do not know, so only the stored runs can show that the format's page lacks one."""

import json
import re
from pathlib import Path

import pytest

from reference import run_folder
from stepscope.contract import layout

STORED = Path(__file__).parent
# These have names that the job chose, or that the tables declare, as their keys.
FREE_FORM = {"flops", "host", "gpus", "times", "cells"}


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *keys_in([each for key, each in value.items() if key not in FREE_FORM])}
    return {key for each in value if not isinstance(each, list) for key in keys_in(each)} if type(value) is list else ()


@pytest.mark.parametrize(
    "pattern",
    [layout.MANIFEST, layout.ENDING, "*.jsonl", "*.python.json", "*.inspection.json", "*memory.json"],
)
def test_the_page_has_every_key_of_the_stored_runs(pattern):
    documents = [
        json.loads(text)
        for file in STORED.glob(f"format-*/**/{pattern}")
        for text in (file.read_text().splitlines() if file.suffix == ".jsonl" else [file.read_text()])
    ]
    assert documents
    assert keys_in(documents) <= set(re.findall(r"`(\w+)`", run_folder.page()))
