"""Functions and variables of the libraries under torch, for what it has no Python name for."""

import contextlib
import ctypes
import functools
from typing import Any

import torch


@functools.cache
def _libraries() -> tuple[ctypes.CDLL, ...]:
    """Open the libraries in the linker's order, so that we meet the same definition as torch does."""
    return ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)


def function(name: str) -> Any:
    """Return the C function, or None if this build lacks it."""
    return next((getattr(each, name) for each in _libraries() if hasattr(each, name)), None)


def integer(name: str) -> ctypes.c_int:
    """Return the C variable, or a dummy if this build lacks it."""
    for each in _libraries():
        with contextlib.suppress(ValueError):
            return ctypes.c_int.in_dll(each, name)
    return ctypes.c_int()


@functools.cache
def driver_function(name: str) -> Any:
    """Return a function of NVIDIA's driver, or None. Opening the driver's library does not wake it."""
    try:
        return getattr(ctypes.PyDLL("libcuda.so.1"), name) if torch.version.cuda else None
    except (OSError, AttributeError):
        return None
