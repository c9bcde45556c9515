"""Cuts a trace's event array into blocks, each up to a comma that seems to lie between two events."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

from stepscope.ingest.files import Content

_BLOCKS_IN_A_GROUP = 8
_USUALLY_ENOUGH = 4096  # bytes, to hold a boundary
_BOUNDARY = re.compile(rb'\}\s*,(?=\s*\{\s*")')


@dataclass
class _Places:
    """Blocks that whoever decodes them reads from the file, which costs far less than sending them."""

    descriptor: int
    cuts: list[int]

    def __iter__(self) -> Iterator[bytes]:
        return (os.pread(self.descriptor, stop - start, start) for start, stop in pairwise(self.cuts))


def groups_of_blocks(already_read: bytes, content: Content, block_bytes: int) -> Iterator[Iterable[bytes]]:
    if content.descriptor is not None:
        return _places(content.descriptor, content.position - len(already_read), content, block_bytes)
    blocks = _texts(already_read, content, block_bytes)
    return iter(lambda: list(islice(blocks, _BLOCKS_IN_A_GROUP)), [])


def _texts(text: bytes, content: Content, block_bytes: int) -> Iterator[bytes]:
    while text := text + content.read(block_bytes):
        near_end = list(_BOUNDARY.finditer(text, max(0, len(text) - _USUALLY_ENOUGH)))
        cut = max((boundary.end() for boundary in near_end or _BOUNDARY.finditer(text)), default=len(text))
        yield text[:cut]
        text = text[cut:]


def _places(descriptor: int, start: int, content: Content, block_bytes: int) -> Iterator[_Places]:
    size, cuts = content.likely_bytes, [start]
    while (cut := _cut_after(descriptor, cuts[-1] + block_bytes, block_bytes)) < size:
        if len(cuts) > _BLOCKS_IN_A_GROUP:
            content.skip_to(cuts[-1])
            yield _Places(descriptor, cuts)
            cuts = cuts[-1:]
        cuts.append(cut)
    content.skip_to(size)
    if len(cuts) > 1:
        yield _Places(descriptor, cuts)
    # The last block holds the array's end, so no group that has it can be decoded whole.
    yield _Places(descriptor, [cuts[-1], max(size, cuts[-1])])


def _cut_after(descriptor: int, offset: int, block_bytes: int) -> int:
    for length in (_USUALLY_ENOUGH, block_bytes):
        if boundary := _BOUNDARY.search(os.pread(descriptor, length, offset)):
            return offset + boundary.end()
    return offset
