import gc
import os
from collections import defaultdict
from unittest import mock

import pytest

# Tests run two at a time, so threads that spin while idle would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the tests marked slow")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--quick"):
        return
    slow, marked = [], defaultdict(list)
    for item in (item for item in items if item.get_closest_marker("slow")):
        marked[item.nodeid.partition("[")[0]].append(item)
    for cases in marked.values():
        keep = cases[0].get_closest_marker("slow").kwargs.get("keep", 0)
        kept = {len(cases) * at // keep for at in range(keep)}
        slow += [case for at, case in enumerate(cases) if at not in kept]
    config.hook.pytest_deselected(items=slow)
    items[:] = [item for item in items if item not in slow]


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """The tests' workers share what takes seconds to measure or to build."""
    base, cache = tmp_path_factory.getbasetemp(), tmp_path_factory.mktemp("cache")
    for name in ("peaks", "flight-recorder"):
        (shared := (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name).mkdir(exist_ok=True)
        (cache / name).symlink_to(shared)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_CACHE", str(cache))
        yield cache


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Hides the libraries and earlier modules' objects, which every profile in this process would search.

    They hold none of this module's tensors, so stepscope need not say that they were hidden.
    """
    gc.collect()
    gc.freeze()
    with mock.patch("gc.get_freeze_count", lambda: 0):
        yield


@pytest.fixture(autouse=True)
def private_runs(tmp_path, monkeypatch):
    """Where profiles go that name no folder. Tests of the default itself remove the variable."""
    monkeypatch.setenv("STEPSCOPE_RUNS", str(tmp_path / "stepscope-runs"))
    return tmp_path / "stepscope-runs"


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()
