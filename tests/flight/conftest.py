import shutil

import pytest


@pytest.fixture(autouse=True, scope="module")
def libraries(private_cache):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    return private_cache / "flight-recorder"


@pytest.fixture
def nothing_built(tmp_path, monkeypatch, private_cache):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "peaks").symlink_to(private_cache / "peaks")  # which take seconds to measure
    monkeypatch.setenv("STEPSCOPE_CACHE", str(tmp_path / "cache"))
