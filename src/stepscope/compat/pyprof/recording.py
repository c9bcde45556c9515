"""The run that takes the place of Nsight's report: the regions from `start` to `stop`, or else a whole block."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stepscope.api.sessions import SavedSession
from stepscope.capture import current
from stepscope.capture.api.session import warn
from stepscope.capture.windows.collectors import Operators
from stepscope.capture.windows.schedules import always
from stepscope.contract import layout
from stepscope.launch.folder import default_parent


class _Block(SavedSession):
    """Records until the block ends, unless a region turns up and takes its folder."""

    def __init__(self) -> None:
        super().__init__(always((Operators(),)))


class _Regions(SavedSession):
    """Paused between regions. Nothing says which is the last, so it ends at exit, or when another profile starts."""

    def __init__(self, replaced: Path | None) -> None:
        super().__init__(always((Operators(),)))
        self.ended_regions = 0
        self._replaced = replaced
        self._parent = default_parent().resolve()

    @property
    def is_in_region(self) -> bool:
        return not self.gives_way

    @property
    def can_go_on(self) -> bool:
        return bool(self.folder and self.folder.is_dir()) and self._parent == default_parent().resolve()

    def begin_region(self) -> None:
        self.gives_way = False
        self.resume()

    def end_region(self) -> None:
        self.pause()
        self.flush()
        self.gives_way = True
        self.ended_regions += 1

    def _make_folder(self) -> Path:
        if self._replaced is None:
            return super()._make_folder()
        for process in (self._replaced / layout.PROCESSES).glob("*"):
            shutil.rmtree(process, ignore_errors=True)
        return self._replaced


def begin_region() -> None:
    session = current.session
    if isinstance(session, _Block):
        session.stop()
        _Regions(session.folder).start()
    elif regions := _regions_so_far():
        regions.begin_region()
    else:
        _Regions(None).start()


def end_region() -> None:
    if isinstance(current.session, _Regions) and current.session.is_in_region:
        current.session.end_region()


@contextmanager
def block() -> Iterator[None]:
    if isinstance(current.session, _Block):
        yield
    elif regions := _regions_so_far():
        before = regions.ended_regions
        yield
        if not regions.is_in_region and regions.ended_regions == before:
            warn("An emit_nvtx block was not recorded: once profiler.start() has been called, only its regions are.")
    else:
        with _Block():
            yield


def _regions_so_far() -> _Regions | None:
    session = current.session
    return session if isinstance(session, _Regions) and (session.is_in_region or session.can_go_on) else None
