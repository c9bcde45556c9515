"""The storages that have been seen, each once, with what it is for and when it died. None is kept alive."""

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

MOST_STORAGES = 500_000
_FROZEN_BY_PYTHON = 10_000  # more are the work of gc.freeze(), which hides them


class TrackedStorage(weakref.ref[Any]):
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
    """Of two claims on a storage, the category that `Category` lists first wins."""

    def __init__(self) -> None:
        self.all: list[TrackedStorage] = []
        self._by_storage: dict[int, TrackedStorage] = {}
        self._deaths: defaultdict[TrackedStorage, int] = defaultdict(perf_counter_ns)
        # A built-in, since a callback in Python would run signal handlers and drop their errors.
        self._note_death = self._deaths.__getitem__

    def note(
        self, tensor: Any, category: Category, module: Any = None, name: str | None = None, site: Site | None = None
    ) -> None:
        for place in storages_of(tensor):
            if sighting := self._known(place) or self._add(place):
                if category < sighting.category:
                    sighting.category = category
                if sighting.module is None and module is not None:
                    sighting.module = weakref.ref(module)
                if sighting.name is None:
                    sighting.name, sighting.site = name, site

    def of(self, tensor: Any) -> list[TrackedStorage]:
        return [sighting for place in storages_of(tensor) if (sighting := self._known(place))]

    def result(self, called: list[Any], live: list[Any]) -> dict[str, Any]:
        """`called` are the modules that ran, in order, by which models of one class are numbered."""
        owners = [each.module and each.module() for each in self.all]
        described = describe_owners([*called, *(owner for owner in owners if owner is not None)], live)
        modules: dict[object, int] = {None: -1}
        sites: dict[object, int] = {None: -1}
        storages = [
            (
                *(each.seen, self._deaths.get(each, -1 - EPOCH_NS) + EPOCH_NS),
                *(each.device, each.address, each.bytes, each.category),
                modules.setdefault(described.get(id(owner)), len(modules) - 1),
                sites.setdefault(each.site, len(sites) - 1),
                each.name,
            )
            for each, owner in zip(self.all, owners, strict=True)
            if each.bytes
        ]
        is_whole = len(self.all) < MOST_STORAGES and gc.get_freeze_count() < _FROZEN_BY_PYTHON
        return {"storages": storages, "modules": list(modules)[1:], "sites": list(sites)[1:], "is_whole": is_whole}

    def _known(self, place: StorageLocation) -> TrackedStorage | None:
        sighting = self._by_storage.get(id(place.storage))
        # A storage that was resized, as by a sharded model, has other memory than before.
        return sighting if sighting and sighting.address == place.address and sighting() is place.storage else None

    def _add(self, place: StorageLocation) -> TrackedStorage | None:
        storage, device, address = place
        if len(self.all) >= MOST_STORAGES:
            return None
        if (earlier := self._by_storage.get(id(storage))) and earlier() is storage:
            self._note_death(earlier)
        self._by_storage[id(storage)] = sighting = TrackedStorage(storage, self._note_death)
        sighting.seen, sighting.category = now(), Category.UNKNOWN
        sighting.device, sighting.address, sighting.bytes = device, address, storage.nbytes()
        sighting.module = sighting.name = sighting.site = None
        self.all.append(sighting)
        return sighting
