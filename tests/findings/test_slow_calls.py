"""Slow library calls are named from real stacks of pandas, and from the frames that other libraries leave."""

import sys

import pandas as pd
import pytest

from stepscope.analyses.common.stacks import StackFrame
from stepscope.diagnose.slow_calls import Stack, slow_call

USER = StackFrame("Rows.__getitem__", "/work/data.py", 7, is_users=True)
PLAIN = Stack([USER._replace(line=9)], None, 1)


def library(file, function):
    return StackFrame(function, f"/env/lib/python3.11/site-packages/{file}", 1)


def stacks_during(action):
    found = []

    def note(frame, *_):
        frames = []
        while frame.f_code is not action.__code__:
            frames.insert(0, StackFrame(frame.f_code.co_qualname, frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        found.append(Stack([USER, *frames], None, 1))

    sys.settrace(note)
    try:
        action()
    finally:
        sys.settrace(None)
    return found


@pytest.mark.parametrize("name", ["iloc", "loc"])
def test_a_row_of_a_data_frame(name):
    indexer = getattr(pd.DataFrame({"a": [1, 2], "b": [0.5, 1]}), name)
    call = slow_call(stacks_during(lambda: indexer[1]))
    assert (call.name, call.place) == (f"DataFrame.{name}", USER.place) and "to_numpy()" in call.advice


@pytest.mark.parametrize(
    ("frames", "callee", "name", "has_advice"),
    [
        ([], "torch.FloatTensor", "torch.FloatTensor, which copies a list one number at a time", True),
        (
            [library("PIL/Image.py", "Image.convert"), library("PIL/ImageFile.py", "load")],
            None,
            "PIL's image decoder",
            True,
        ),
        ([], "cv2.imread", "cv2.imread, an image decoder", True),
        ([library("scipy/signal/_signaltools.py", "resample")], "resample", "scipy's resample", False),
    ],
)
def test_a_call_is_named_if_it_takes_much_of_the_time(frames, callee, name, has_advice):
    stack = Stack([USER, *frames], callee, 3)
    call = slow_call([stack, PLAIN])
    assert (call.name, call.share, bool(call.advice)) == (name, 0.75, has_advice)
    assert slow_call([stack, *[PLAIN] * 9]) is None


def test_the_loader_itself_is_no_slow_call():
    assert slow_call([Stack([USER, library("torch/utils/data/dataloader.py", "__next__")], "next", 1)]) is None
