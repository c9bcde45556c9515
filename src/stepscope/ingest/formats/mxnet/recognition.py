"""Tells an MXNet profile from other Chrome traces, by its first bytes."""

import re
from pathlib import Path

from stepscope.ingest.files import Content

_HEAD_BYTES = 16 << 10
# A process's first profile begins by naming the devices. Later ones go straight to events.
_SIGN = re.compile(
    rb'"args"\s*:\s*\{\s*"name"\s*:\s*"cpu\\?/0"'
    rb'|"cat"\s*:\s*"(?:operator|MXNET_C_API|Device Storage)"\s*,\s*"ph"\s*:\s*"[BbC]"'
)
_NEVER_WRITTEN = re.compile(rb'"ph"\s*:\s*"X"|"baseTimeNanoseconds"')


def is_mxnet_profile(path: Path) -> bool:
    with Content(path) as content:
        head = content.read(_HEAD_BYTES)
    return bool(_SIGN.search(head)) and not _NEVER_WRITTEN.search(head)
