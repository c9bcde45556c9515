"""The flags for compiling against this torch, and some work whose operators are known, to check the result with.

torch.utils.cpp_extension is not used, since it needs setuptools and ninja, and loads what it builds at once.
"""

import os
from typing import Any

import torch as _torch

from stepscope.capture.torch_internals import program

torch: Any = _torch  # much of what follows has no type stubs

_FOLDER = os.path.dirname(torch.__file__)


def abi() -> tuple[object, ...]:
    return program.VERSION, torch.version.git_version, torch.version.debug, torch.compiled_with_cxx11_abi()


def compile_flags() -> list[str]:
    # RecordFunction has one more member without NDEBUG, so the flag must be as torch's was.
    as_torch = [] if torch.version.debug else ["-DNDEBUG"]
    strings = f"-D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    standard = "-std=c++20" if torch.__version__ >= "2.10" else "-std=c++17"
    return [standard, strings, *as_torch, "-isystem", os.path.join(_FOLDER, "include")]


def link_flags() -> list[str]:
    """Give no search path for loading, so that the library can only meet the torch that is loaded already."""
    return [f"-L{os.path.join(_FOLDER, 'lib')}", "-ltorch_cpu", "-lc10"]


def multiply_and_go_back(label: str) -> int:
    """Run a labelled product and its backward, and return the sequence number of the product's node."""
    weight = torch.ones(2, 2, requires_grad=True, device="cpu")
    with torch.autograd.profiler.record_function(label):
        product = torch.mm(weight, weight)
    product.sum().backward()
    return int(product.grad_fn._sequence_nr())
