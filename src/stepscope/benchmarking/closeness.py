"""Whether one tensor is close to another."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# By the bits of precision that a type has at least. Wide enough for sums taken in another order.
_RTOL = ((52, 1e-7), (23, 1e-4), (10, 1e-2), (7, 5e-2), (0, 0.25))
# Masks fill in -1e4, -1e9 or the type's least value, beside which any error would look small.
_MASK_SIZE = 2**13


class Tolerances(NamedTuple):
    """The user's; None stands for the default."""

    rtol: float | None
    atol: float | None


def default_rtol(types: Iterable[torch.dtype]) -> float:
    """That of the coarsest type."""
    bits = [-math.log2(torch.finfo(each).eps) for each in types if _is_inexact(each)]
    return next(rtol for least, rtol in _RTOL if min(bits) >= least) if bits else 0.0


def typical_size(values: Tensor) -> float:
    """The root mean square."""
    sizes = _widened(values).abs()
    ordinary = sizes[sizes < _MASK_SIZE]
    sizes = ordinary if ordinary.any() else sizes[sizes.isfinite()]
    return math.sqrt(sizes.square().mean()) if len(sizes) else 0.0


def unlike(name: str, problem: str) -> dict[str, Any]:
    unknown = dict.fromkeys(("max_error", "mismatched", "elements", "rtol", "atol"))
    return {"name": name, "passed": False, "problem": problem, **unknown}


def compare(
    name: str, actual: Tensor, expected: Tensor, given: Tolerances, types: Iterable[torch.dtype], size: float
) -> dict[str, Any]:
    """`types` are others that the values have been through, and `size` is what the default `atol` is a share of.

    A fixed `atol` would pass any small gradient, and fail any large sum.
    """
    if actual.shape != expected.shape:
        return unlike(name, f"shape {list(actual.shape)}, but the reference has {list(expected.shape)}")
    is_exact = not (_is_inexact(actual.dtype) or _is_inexact(expected.dtype))
    given = Tolerances(0, 0) if is_exact else given
    rtol = float(default_rtol([actual.dtype, expected.dtype, *types]) if given.rtol is None else given.rtol)
    atol = float(rtol * size if given.atol is None else given.atol)
    wide, wide_expected = _widened(actual), _widened(expected)
    errors = torch.where(wide == wide_expected, 0, (wide - wide_expected).abs())
    close = (errors == 0) | (errors.isfinite() & (errors <= atol + rtol * wide_expected.abs()))
    if is_exact:  # float64 cannot tell large integers apart
        close = actual.long() == expected.long()
    mismatched, not_finite = int((~close).sum()), int((~errors.isfinite()).sum())
    problem = f"{mismatched:,} of {close.numel():,} values differ" if mismatched else None
    return {
        "name": name,
        "passed": not mismatched,
        "problem": f"{problem}, {not_finite:,} by NaN or infinity" if not_finite else problem,
        "max_error": None if not_finite else float(errors.max()) if errors.numel() else 0.0,
        "mismatched": mismatched,
        "elements": close.numel(),
        "rtol": rtol,
        "atol": atol,
    }


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)
