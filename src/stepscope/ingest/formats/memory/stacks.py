"""What a stack in an allocator's snapshot tells: the user's line, the phase, and sometimes the category."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from stepscope.contract.layout import Category
from stepscope.ingest.formats.kineto.python_names import installed_beside_torch, is_library
from stepscope.ingest.recording import Recording, Site
from stepscope.store.arrays import Array, Pool
from stepscope.store.schema import PHASES

INPUT, FORWARD, BACKWARD, OPTIMIZER, OTHER = range(len(PHASES))

# Matched against `file:function`. The innermost frame that matches decides.
_SIGNS = (
    (re.compile(r"torch/nn/modules/\w+\.py:(?:_apply|convert|__init__)$"), OTHER, Category.PARAMETERS),
    (re.compile(r"torch/nn/modules/module\.py:_call_impl$|torch/utils/checkpoint\.py:recompute_fn$"), FORWARD, -1),
    (re.compile(r"torch/autograd/\w+\.py:(?:_engine_run_)?backward$|:torch::autograd::Engine::"), BACKWARD, -1),
    (re.compile(r"torch/(?:optim/optimizer|nn/modules/module)\.py:zero_grad$"), OPTIMIZER, Category.GRADIENTS),
    (re.compile(r"torch/optim/\w+\.py:"), OPTIMIZER, -1),
    (re.compile(r"torch/utils/data/"), INPUT, -1),
)


class Origin(NamedTuple):
    site: int = -1
    phase: int = -1  # unknown, where there is no stack
    category: int = -1


class Stacks:
    """A snapshot shares one dict among all the uses of a frame, so equal stacks are known by their ids."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._of_frame: dict[tuple[str, int, str], Origin] = {}
        self._installed: tuple[str, ...] = ()

    def origins(self, stacks: list[Any]) -> Array:
        """A row for each field of `Origin`, and a column for each stack."""
        distinct: Pool[tuple[int, ...]] = Pool()
        codes = np.fromiter(map(distinct.__getitem__, map(tuple, map(partial(map, id), stacks))), np.intp)
        example = np.empty(len(distinct), np.intp)
        example[codes] = np.arange(len(codes))
        found: Array = np.array([self.origin(stacks[at]) for at in example.tolist()], np.int32)[codes].T
        return found

    def origin(self, frames: list[dict[str, Any]]) -> Origin:
        """The frames are innermost first."""
        if not self._installed:
            self._installed = installed_beside_torch({(frame["filename"], frame["name"]) for frame in frames})
            if self._installed:
                self._of_frame.clear()
        told = [self._frame(frame["filename"], frame["line"], frame["name"]) for frame in frames]
        site = next((each.site for each in told if each.site >= 0), -1)
        _, phase, category = next((each for each in told if each.phase >= 0), Origin(phase=OTHER if told else -1))
        return Origin(site, phase, category)

    def _frame(self, file: str, line: int, function: str) -> Origin:
        if (found := self._of_frame.get((file, line, function))) is None:
            is_users = (file.endswith(".py") or file.startswith("<ipython")) and not is_library(file, self._installed)
            site = (
                self._recording.sites[Site(file, line, str(function), user=True)]
                if is_users and 0 <= line < 1 << 31
                else -1
            )
            place = f"{file}:{function}".replace("\\", "/")
            signs = (Origin(site, phase, category) for sign, phase, category in _SIGNS if sign.search(place))
            found = self._of_frame[file, line, function] = next(signs, Origin(site))
        return found
