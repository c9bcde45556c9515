import os

import pytest

# Tests run two at a time, so threads that spin while idle would take each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def private_runs(tmp_path, monkeypatch):
    """Where profiles go that name no folder. Tests of the default itself remove the variable."""
    monkeypatch.setenv("STEPSCOPE_RUNS", str(tmp_path / "stepscope-runs"))
    return tmp_path / "stepscope-runs"
