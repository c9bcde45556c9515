"""Counting the live tensors leaves the program as it was."""

import gc
import sys
import threading
import warnings
import weakref
from collections import deque
from itertools import count

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import stepscope
from profiles import sql
from stepscope.capture.memory import leaks
from stepscope.capture.torch_internals.live_objects import instances


def test_a_thread_that_is_building_a_tuple_is_not_upset():
    errors, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def build():
        try:
            while not stop.is_set():
                tuple(stop.wait(0.0001) for _ in range(3))
        except SystemError as error:
            errors.append(error)

    thread = threading.Thread(target=build)
    sys.setswitchinterval(0.0001)
    thread.start()
    try:
        tensor = torch.ones(1)
        assert all(any(each is tensor for each in instances(torch.Tensor)[0]) for _ in range(5))
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert errors == [] and gc.isenabled()


def test_nothing_is_kept_alive_asked_or_warned_of():
    heard = []

    class Listening(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            heard.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Proxy:
        def __getattribute__(self, name):
            heard.append(name)
            return object.__getattribute__(self, name)

    model = nn.Linear(4, 4)
    model.odd = [torch.ones(2).as_subclass(Listening), Proxy(), torch.ones(2, device="meta"), nn.LazyLinear(2)]
    model.odd += [torch.eye(3).to_sparse(), torch.ones(2, 2).to_mkldnn(), model(torch.ones(4))]
    heard.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with stepscope.profile(collectors=stepscope.Memory()) as profile:
            model(torch.ones(4)).sum().backward()
            assert heard == []
            references = [weakref.ref(each) for each in (model, model.weight.untyped_storage())]
            del model
            assert [each() for each in references] == [None, None]
    assert not [each for each in profile.load().memory().warnings if "failed" in each["code"]]


def test_a_profile_gives_net_and_peak_bytes_of_annotations():
    earlier = torch.ones(1000)
    with stepscope.profile(collectors=stepscope.Memory()) as profile:
        with stepscope.annotate("keeps one of two"):
            kept = (torch.empty(300), torch.empty(500))[0]
        with stepscope.annotate("frees"):
            del earlier, kept
    rows = {row["name"]: (row["net_bytes"], row["peak_bytes"]) for row in profile.load().memory(by="annotation").rows}
    assert rows == {"keeps one of two": (1200, 3200), "frees": (-5200, 0)}


def test_a_dispatch_mode_sees_no_operator_of_ours():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    model, counts = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Tanh()), []
    for collectors in ([], stepscope.Memory()):
        seen = []
        model.zero_grad()
        with Counting(), stepscope.profile(collectors=collectors):
            model(torch.tensor([1])).sum().backward()
        counts.append(seen)
    assert counts[0] == counts[1] != []


@pytest.mark.slow
def test_a_compiled_optimizers_state_is_not_taken_for_parameters():
    model = nn.Linear(37, 41, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    model(torch.ones(37)).sum().backward()
    update()
    with stepscope.profile(collectors=stepscope.Memory()) as profile:
        update()
    sized = f"SELECT category, count(*) FROM blocks WHERE bytes = {37 * 41 * 4} AND start_ns IS NULL GROUP BY 1"
    assert dict(sql(profile, sized)) == {"parameters": 1, "gradients": 1, "optimizer": 2}


@pytest.mark.parametrize("kind", [dict, deque])
def test_a_container_that_another_thread_changes_can_be_read(kind):
    container, done = dict.fromkeys(range(5)) if kind is dict else deque(range(5)), threading.Event()

    def change():
        for number in count(5):
            container.append(number) if kind is deque else container.setdefault(number)
            if done.wait(1e-5):
                break

    thread, interval = threading.Thread(target=change), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        lengths = {len(leaks._newest(container, kind, 3)) for _ in range(30_000)}
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert lengths == {3} and len(container) > 6
