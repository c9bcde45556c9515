import os
import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True, scope="module")
def libraries(private_cache, tmp_path_factory):
    """The tests' workers share one build."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "flight-recorder"
    shared.mkdir(exist_ok=True)
    if not (link := Path(os.environ["STEPSCOPE_CACHE"], "flight-recorder")).exists():
        link.symlink_to(shared)
    return shared
