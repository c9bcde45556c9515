"""What the launcher tells a supervisor about its trial."""

from __future__ import annotations

from typing import NamedTuple


class Trial(NamedTuple):
    backend: str
    folder: str  # takes what this trial writes, and lies in the scratch folder
    shared: str
    work: str
    command: list[str]
    environment: dict[str, str]
    replaced: dict[str, bytes | None]
    foreign_folders: list[str]  # those that an overlay in a user namespace could not copy by itself
    import_paths: list[str]  # the launcher's own, which show where packages are installed as editable
    reserve: int  # the bytes that must stay free where the scratch folder is

    @property
    def root(self) -> str:
        """Where the trial's view of `/` is built."""
        return f"{self.folder}/root"
