"""Has `generate()` keep its keys and values."""

from collections.abc import Iterator

from stepscope.tune.remedies.change import Change, Program


def changes(program: Program) -> Iterator[Change]:
    if calls := [each for each in program.calls("generate") if each.settings.get("use_cache") is False]:
        yield Change(
            label="use_cache=True",
            instruction="Pass use_cache=True to generate().",
            ways=program.with_arguments(calls, use_cache=True),
            promise=0.5,
            site=calls[0].site,
        )
