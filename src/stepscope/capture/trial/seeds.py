"""Gives every trial the same random numbers, on request even where a change would draw them in another order."""

import contextlib
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from stepscope.capture.process.patch_table import PatchScope
from stepscope.capture.process.patches import CustomPatch, Patches
from stepscope.contract.trials import TrialPlan

_SEED = 0x5EED0000  # No program is likely to choose it.


def equalise(plan: TrialPlan, patches: Patches) -> None:
    """Seed torch and NumPy. A program that seeds them itself does so later, and has its way."""
    torch.manual_seed(_own_seed())
    patches.after_import("numpy.random", lambda: _seed_numpy(_own_seed()))
    if plan.equalises_draws:
        epochs = _Epochs()
        listeners: dict[str, Any] = {
            "workers_start_an_epoch": lambda args, _: epochs.start(args[1]),
            "epoch_starts": lambda args, _: lambda *_: epochs.start(args[1]),
            "batch_made": replaced_by(_seeded_by_its_indices),
            "dropout": replaced_by(_steady_dropout),
            "attention": replaced_by(_steady_attention),
        }
        patches.apply(PatchScope.TRIAL, listeners)
        patches.after_import("torch._inductor.config", _have_inductor_draw_like_torch)


def is_seeded_by_the_program() -> bool:
    return torch.initial_seed() != _own_seed()


def replaced_by(make: Callable[[Any], Callable[..., Any]]) -> CustomPatch:
    """Make a patch that puts another function in the original's place, for as long as the trial lives."""
    return CustomPatch(lambda _, owner, name: setattr(owner, name, make(getattr(owner, name))))


def random_state() -> object:
    """Return something that changes whenever a global generator is drawn from."""
    generators = [torch.default_generator, *torch.cuda.default_generators]
    numpy = sys.modules.get("numpy.random")
    return [each.get_state().tolist() for each in generators], random.getstate(), numpy and str(numpy.get_state()[2:])


def _seed_numpy(seed: int) -> None:
    numpy: Any = sys.modules["numpy.random"]
    numpy.seed(seed)
    numpy.bit_generator.randbits = random.Random(seed).getrandbits  # `default_rng()` takes its entropy from here.


def _own_seed() -> int:
    return _SEED + (int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0)


class _Epochs:
    """Seeds each epoch afresh. New workers take a number from the generator, which persistent ones do not."""

    def __init__(self) -> None:
        self._count = 0

    def start(self, loader: Any) -> None:
        self._count += 1
        generator = loader.generator or torch.default_generator
        generator.manual_seed((generator.initial_seed() + self._count) % 2**63)


def _seeded_by_its_indices(fetch: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A batch is then augmented alike whichever process makes it."""

    def seeded_fetch(self: Any, indices: Any) -> Any:
        with _seeded(hash(repr(indices)) % 2**32):
            return fetch(self, indices)

    return seeded_fetch


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        restoring.callback(torch.default_generator.set_state, torch.default_generator.get_state())
        restoring.callback(random.setstate, random.getstate())
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        if numpy := sys.modules.get("numpy.random"):
            restoring.callback(numpy.set_state, numpy.get_state())
            numpy.seed(seed)
        yield


def _factor(like: torch.Tensor, rate: float) -> torch.Tensor:
    """A mask depends on the layout, the kernel and the compiler, and one random factor in its place does not.

    It still shows a change of the rate, or of the generator's state, as when a checkpoint recomputes with another.
    """
    return 1 - rate * torch.rand((), device=like.device, dtype=torch.float32)


def _steady_dropout(_: object) -> Callable[..., torch.Tensor]:
    def dropout(input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> torch.Tensor:
        if not (training and p):
            return input
        return input.mul_(_factor(input, p)) if inplace else input * _factor(input, p)

    return dropout


def _steady_attention(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def attention(
        query: Any, key: Any, value: Any, attn_mask: Any = None, dropout_p: float = 0, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        output = attend(query, key, value, attn_mask, 0.0, *args, **kwargs)
        return output * _factor(output, dropout_p) if dropout_p else output

    return attention


def _have_inductor_draw_like_torch() -> None:
    config: Any = sys.modules["torch._inductor.config"]
    config.fallback_random = True
