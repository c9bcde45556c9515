"""`map_on_ray`. Its functions are nested, so they travel as code: workers cannot import this module."""

import os
import signal
import socket
import subprocess
import sys
import time
from itertools import count, islice

import numpy as np
import pytest

from stepscope import StepscopeError
from stepscope.launch.ray import tasks
from stepscope.launch.ray.cluster import local_cluster
from stepscope.launch.ray.tasks import map_on_ray


def test_results_keep_the_order_of_the_items_whichever_ends_first(cluster, tmp_path):
    def first_waits_for_the_third(item):
        (tmp_path / str(item)).touch()
        while item == 0 and not (tmp_path / "2").exists():
            time.sleep(0.01)
        return np.full(100_000, item), os.getpid()

    arrays, workers = zip(*map_on_ray(first_waits_for_the_third, range(12), cluster), strict=True)
    assert [array[-1] for array in arrays] == list(range(12))
    assert all(array.flags.writeable for array in arrays)
    assert os.getpid() not in workers


def test_items_are_taken_only_a_little_ahead_of_the_results(cluster):
    items = count()
    results = map_on_ray(str, items, cluster)
    assert list(islice(results, 3)) == ["0", "1", "2"]
    results.close()
    assert next(items) < 10
    assert list(map_on_ray(str, [], cluster)) == []


def test_a_killed_worker_costs_nothing_and_an_item_that_always_kills_costs_only_itself(cluster, tmp_path):
    def work(item):
        with (tmp_path / item).open("a") as attempts:
            is_first = not attempts.tell()
            attempts.write("x")
        if item == "always" or (item == "once" and is_first):
            os.kill(os.getpid(), signal.SIGKILL)
        return item.upper()

    before, once, always, after = map_on_ray(work, ["before", "once", "always", "after"], cluster)
    assert (before, once, after) == ("BEFORE", "ONCE", "AFTER")
    assert isinstance(always, StepscopeError)
    assert "worker died 3 times" in str(always)
    assert {file.name: len(file.read_text()) for file in tmp_path.iterdir()} == {
        "before": 1, "once": 2, "always": 3, "after": 1,
    }  # fmt: skip


def test_the_functions_own_error_is_raised_as_it_is(cluster):
    results = map_on_ray(int, ["1", "one"], cluster)
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid literal") as raised:
        next(results)
    assert type(raised.value) is ValueError


def test_a_worker_with_another_version_is_named(cluster, monkeypatch):
    monkeypatch.setattr(tasks, "__version__", "99.0")
    with pytest.raises(StepscopeError, match=r"has stepscope \d.*install version 99\.0 on every node"):
        list(map_on_ray(str, [1], cluster))


def test_the_cluster_is_on_loopback_and_has_the_file_that_stops_metadata_queries(cluster):
    def circumstances(_):
        import ray

        with open(os.path.expanduser("~/ray_bootstrap_config.yaml")) as file:
            return ray.util.get_node_ip_address(), file.read().strip(), os.environ["RAY_USAGE_STATS_ENABLED"]

    assert cluster.startswith("127.0.0.1:")
    assert list(map_on_ray(circumstances, [None], cluster)) == [("127.0.0.1", "{}", "0")]
    assert not os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml"))


def test_a_connected_process_refuses_a_second_cluster(cluster):
    with pytest.raises(StepscopeError, match=f"already connected to Ray at {cluster}"):
        list(map_on_ray(str, [1], "127.0.0.1:1"))
    with pytest.raises(StepscopeError, match="already connected"), local_cluster():
        pass


@pytest.mark.slow
def test_another_process_connects_by_address_after_bad_ones_and_disconnects(cluster):
    program = """
import sys, ray
from stepscope import StepscopeError
from stepscope.launch.ray.tasks import map_on_ray
for address in sys.argv[1:]:
    try:
        print(list(map_on_ray(abs, [-1, -2], address)), ray.is_initialized())
    except StepscopeError as error:
        print(error)
"""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        command = [sys.executable, "-c", program, "no-port", closed, cluster]
        printed = subprocess.check_output(command, text=True, timeout=120)
    assert printed.splitlines() == [
        "'no-port' is not an address of Ray; give HOST:PORT, ray://HOST:PORT, auto or local",
        f"cannot connect to Ray at {closed}: Connection refused",
        "[1, 2] False",
    ]
