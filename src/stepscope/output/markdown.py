"""Lays a document out as Markdown of a bounded length, for a coding agent or a pull request's comment."""

import re
from collections.abc import Iterable, Iterator, Sequence

from stepscope.contract.units import printable
from stepscope.output.document import BLANK, Block, Paragraph, TextColumn
from stepscope.output.terminal import shortened

_MOST_CHARACTERS = 8_000
_FOR_NOTES = 1_500
_LONGEST_PARAGRAPH, _LONGEST_CELL, _LONGEST_WORD = 900, 160, 120
_MOST_ROWS = 12
_DEEPER = " " * 4  # Text that is indented this far belongs to the item before it.
_CUT = "\nMore is left out. `--format json` has everything.\n"
# Our own sentences set commands in backticks. Anything else is taken word by word, less its closing punctuation.
_WORD = re.compile(r"(?:`(?P<quoted>[^`]+)`(?P<bracket>\))?|(?P<word>\S+?))(?P<end>[.,;:]?)(?!\S)")
# A word of any other form could be markup, a link, an emoji or the mention of a user.
_PLAIN = re.compile(r"(?!.*(?:www\.|gh-\d))\(?[+-]?[^\W_]+(?:[-'/.,_][^\W_]+)*%?\)?|<1%|…", re.IGNORECASE)


def markdown(document: Iterable[Block], notes: Iterable[Block]) -> str:
    """A document begins with what matters most, so it is cut from the end. The notes have room of their own."""
    ending = _joined(_parts(notes), _FOR_NOTES, _CUT)
    return (_joined(_parts(document), _MOST_CHARACTERS - len(ending), _CUT) + ending).strip() + "\n"


def _joined(parts: Iterable[str], room: int, if_cut: str) -> str:
    text = ""
    for part in parts:
        if len(text) + len(part) + len(if_cut) > room:
            return text + if_cut
        text += part
    return text


def _parts(blocks: Iterable[Block]) -> Iterator[str]:
    is_in_list = False
    for block in blocks:
        if not isinstance(block, Paragraph):
            yield from _table(block.columns)
        elif block != BLANK:
            text = _inline(block.text, _LONGEST_PARAGRAPH) if block.wraps else _code(block.text, _LONGEST_PARAGRAPH)
            # Emphasis also keeps a leading number from starting a list.
            text = f"**{text}**" if text and "bold" in block.style else re.sub(r"^(\d+)([.)])(?!\S)", r"\1\\\2", text)
            if not _is_item(block):
                yield f"\n{text}\n"
            elif is_in_list:
                yield f"{'  ' * block.text.startswith(_DEEPER)}- {text}\n"
            else:
                yield f"\n- {text}\n"
        is_in_list = _is_item(block)


def _is_item(block: Block) -> bool:
    return isinstance(block, Paragraph) and block.text.startswith(" ")


def _table(columns: Sequence[TextColumn]) -> Iterator[str]:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(_inline(cell, _LONGEST_CELL).replace("|", r"\|") for cell in cells) + " |\n"

    columns = [column for column in columns if column.title]  # Bars have none.
    rules = "".join("|---" if column.is_text else "|--:" for column in columns)
    rows = list(zip(*(column.cells for column in columns), strict=True))
    yield f"\n{line(column.title for column in columns)}{rules}|\n{''.join(map(line, rows[:_MOST_ROWS]))}"
    if len(rows) > _MOST_ROWS:
        yield f"\nThese are the first {_MOST_ROWS} of {len(rows):,} rows.\n"


def _inline(text: str, longest: int) -> str:
    """Set as code each word that Markdown or GitHub could act on. Unlike escapes, that also reads well unrendered."""
    words = (f"{_word(found)} " for found in _WORD.finditer(printable(text)))
    return _joined(words, longest, "…").strip()


def _word(found: re.Match[str]) -> str:
    word = found["word"]
    is_plain = word and len(word) <= _LONGEST_WORD and _PLAIN.fullmatch(word)
    return (
        (word if is_plain else _code(word or found["quoted"], _LONGEST_WORD)) + (found["bracket"] or "") + found["end"]
    )


def _code(text: str, longest: int) -> str:
    text = shortened(printable(text), longest)[:longest].strip() or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
