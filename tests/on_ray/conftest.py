import contextlib
import logging
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

from stepscope.launch.ray.cluster import local_cluster


def pytest_collection_modifyitems(items):
    """xdist steals from the end of a worker's queue, so tests at the very start stay together on one cluster."""
    items.sort(key=lambda item: not item.path.is_relative_to(Path(__file__).parent))


@pytest.fixture(scope="package")
def cluster():
    """The address of a local cluster with two CPUs. This process is its driver, and its children can connect too."""
    with _process_kept():
        # Or another driver would swap the loopback address for the machine's own.
        os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - or its workers starve beside the other tests
        pytest.importorskip("ray")
        with local_cluster(cpus=2) as address:
            yield address


@pytest.fixture(scope="package")
def ray_train(cluster):
    """Imported only now, since that changes the process."""
    return pytest.importorskip("ray.train")


@contextlib.contextmanager
def _process_kept():
    """Undoes what importing Ray and running a trainer leave behind."""
    on_interrupt, make_record = signal.getsignal(signal.SIGINT), logging.getLogRecordFactory()
    with mock.patch.dict(os.environ), mock.patch.multiple(sys, path=sys.path.copy(), excepthook=sys.excepthook):
        yield
    signal.signal(signal.SIGINT, on_interrupt)
    logging.setLogRecordFactory(make_record)
