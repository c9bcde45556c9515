"""What tells one device from another."""

from typing import Literal, NamedTuple


class Hardware(NamedTuple):
    """A processor with the threads that torch uses, or a GPU as its driver describes it. Unknown is None."""

    kind: Literal["cpu", "gpu"]
    name: str | None = None
    threads: int | None = None
    memory_bytes: int | None = None
    multiprocessors: int | None = None

    @property
    def title(self) -> str:
        threads = f", {self.threads} thread{'s' if self.threads > 1 else ''}" if self.threads else ""
        return (self.name or f"an unnamed {self.kind.upper()}") + threads


class NoPeak(Exception):
    """Its text says why. `choices` are the values of `--peak` that are likely to suit."""

    def __init__(self, reason: str, *choices: str) -> None:
        super().__init__(reason)
        self.choices = choices
