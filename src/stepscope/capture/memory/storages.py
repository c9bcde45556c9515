"""Tracks the storages that have been seen, with what each is for and when it died. None is kept alive."""

import gc
import weakref
from collections import defaultdict
from time import perf_counter_ns
from typing import Any

from stepscope.capture.process.log import EPOCH_NS, now
from stepscope.capture.process.user_code import Site
from stepscope.capture.torch_internals.tensors import StorageLocation, storages_of
from stepscope.capture.tracing.module_paths import describe_owners
from stepscope.contract.layout import Category

_MOST_STORAGES = 500_000
_FROZEN_BY_PYTHON = 10_000  # more are the work of gc.freeze(), which hides them


class TrackedStorage(weakref.ref[Any]):
    """A weak reference to a storage, with what is known of it."""

    __slots__ = ("address", "bytes", "category", "device", "module", "name", "seen", "site")

    address: int
    bytes: int
    category: Category
    device: int
    module: weakref.ref[Any] | None
    name: str | None
    seen: int
    site: Site | None

    __hash__, __eq__ = object.__hash__, object.__eq__


class StorageTracker:
    """Holds each storage once. Of two claims on a storage, the category that `Category` lists first wins."""

    def __init__(self) -> None:
        self.all: list[TrackedStorage] = []
        self._by_storage: dict[int, TrackedStorage] = {}
        self._deaths: defaultdict[TrackedStorage, int] = defaultdict(perf_counter_ns)
        # The callback is a built-in, since one in Python would run signal handlers and drop their errors.
        self._note_death = self._deaths.__getitem__

    def note(
        self, tensor: Any, category: Category, module: Any = None, name: str | None = None, site: Site | None = None
    ) -> None:
        for location in storages_of(tensor):
            if tracked := self._known(location) or self._add(location):
                if category < tracked.category:
                    tracked.category = category
                if tracked.module is None and module is not None:
                    tracked.module = weakref.ref(module)
                if tracked.name is None:
                    tracked.name, tracked.site = name, site

    def of(self, tensor: Any) -> list[TrackedStorage]:
        return [tracked for location in storages_of(tensor) if (tracked := self._known(location))]

    def result(self, called: list[Any], live: list[Any]) -> dict[str, Any]:
        """Return the storages as JSON. `called` lists the modules that ran, by whose order like models are numbered."""
        owners = [each.module and each.module() for each in self.all]
        described = describe_owners([*called, *(owner for owner in owners if owner is not None)], live)
        modules: dict[object, int] = {None: -1}
        sites: dict[object, int] = {None: -1}
        records = [
            (
                each.seen,
                self._deaths[each] + EPOCH_NS if each in self._deaths else -1,
                each.device,
                each.address,
                each.bytes,
                each.category,
                modules.setdefault(described.get(id(owner)), len(modules) - 1),
                sites.setdefault(each.site, len(sites) - 1),
                each.name,
            )
            for each, owner in zip(self.all, owners, strict=True)
            if each.bytes
        ]
        is_whole = len(self.all) < _MOST_STORAGES and gc.get_freeze_count() < _FROZEN_BY_PYTHON
        return {"storages": records, "modules": list(modules)[1:], "sites": list(sites)[1:], "is_whole": is_whole}

    def _known(self, location: StorageLocation) -> TrackedStorage | None:
        tracked = self._by_storage.get(id(location.storage))
        # A storage that was resized, as by a sharded model, has other memory than before.
        return tracked if tracked and tracked.address == location.address and tracked() is location.storage else None

    def _add(self, location: StorageLocation) -> TrackedStorage | None:
        storage, device, address = location
        if len(self.all) >= _MOST_STORAGES:
            return None
        if (earlier := self._by_storage.get(id(storage))) and earlier() is storage:
            self._note_death(earlier)
        self._by_storage[id(storage)] = tracked = TrackedStorage(storage, self._note_death)
        tracked.seen, tracked.category = now(), Category.UNKNOWN
        tracked.device, tracked.address, tracked.bytes = device, address, storage.nbytes()
        tracked.module = tracked.name = tracked.site = None
        self.all.append(tracked)
        return tracked
