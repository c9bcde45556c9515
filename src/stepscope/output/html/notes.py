"""Which figures each warning bears on, so that it can stand beside them."""

from collections.abc import Iterable

from stepscope.contract.warnings import Topic, declaration_of
from stepscope.store.database import Row

# A warning without a topic, such as of a file cut short, may bear on anything.
EVERYTHING = "capture"


def notes_on(warnings: Iterable[Row], *topics: str) -> list[str]:
    return as_notes(each for each in warnings if _topics_of(each["code"]).intersection(topics))


def as_notes(warnings: Iterable[Row]) -> list[str]:
    def text(warning: Row) -> str:
        is_counted = warning["count"] > 1 and Topic.STEP not in _topics_of(warning["code"])
        return f"{warning['message']}" + f" (Seen {warning['count']:,} times.)" * is_counted

    return list(dict.fromkeys(map(text, warnings)))


def _topics_of(code: str) -> set[str]:
    declared = declaration_of(code)
    return set(declared.topics) if declared and declared.topics else {EVERYTHING}
