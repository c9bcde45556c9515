"""Reads torch's names for Python frames and modules, such as `train.py(12): main`."""

import re
import sys
from collections.abc import Collection

from stepscope.contract.criteria import INSTALLED_OR_GENERATED
from stepscope.ingest.recording import Module, Site

MODULE_PREFIX = "nn.Module: "

_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
# torch does not escape a Windows path, so JSON takes the `\t` of `nets\tower.py` for a tab.
_AS_WRITTEN = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_INSTALLED = re.compile(rf"{INSTALLED_OR_GENERATED}|(?:^|/)lib/python\d|^<(?!ipython)")
_IN_TORCH = re.compile(r"(.+/)torch/(?:nn/modules/|autograd/|optim/|utils/data/|_tensor\.py$)")
# torch strips the entries of sys.path from file names, so only its name gives a library away.
_PACKAGES = {
    "torch", "torchvision", "torchaudio", "torchrec", "torchmetrics", "functorch", "triton", "apex",
    "transformers", "diffusers", "accelerate", "peft", "datasets", "tokenizers", "safetensors", "timm",
    "lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "deepspeed", "ray",
    "vllm", "sglang", "flashinfer", "flash_attn", "xformers", "einops", "aiter", "sgl_kernel",
    "numpy", "scipy", "pandas", "PIL", "tqdm", "zmq", "sympy", "typing_extensions", "IPython", "ipykernel",
    "stepscope",
}  # fmt: skip
_LIBRARIES = sys.stdlib_module_names | _PACKAGES


def parse_frame(name: str) -> Site:
    frame = _FRAME.fullmatch(name)
    if not frame:
        return Site(None, None, re.sub(r" at 0x\w+", "", name), user=False)
    file = frame[1].translate(_AS_WRITTEN)
    return Site(file, int(frame[2]), frame[3], user=not is_library(file))


def is_library(file: str, installed: tuple[str, ...] = ()) -> bool:
    """Whether a file is not the user's. `installed` is what `installed_beside_torch` found in the file's stack."""
    file = file.replace("\\", "/")
    is_known = file.split("/")[0].removesuffix(".py") in _LIBRARIES
    return is_known or file.startswith(installed) or bool(_INSTALLED.search(file))


def installed_beside_torch(frames: Collection[tuple[str, str | None]]) -> tuple[str, ...]:
    """Find the folders of libraries where `pip install --target` has put torch. A frame is a whole path and a function.

    If the program's script lies elsewhere, all that is beside torch counts. Otherwise only the known packages do.
    """
    files = {(file.replace("\\", "/"), function) for file, function in frames}
    scripts = [file for file, function in files if function == "<module>"]
    folders: list[str] = []
    for target in {found[1] for file, _ in files if (found := _IN_TORCH.match(file))}:
        is_apart = scripts and not any(script.startswith(target) or "/" not in script for script in scripts)
        folders += [target] if is_apart else [f"{target}{name}/" for name in _PACKAGES]
    return tuple(folders)


def innermost_user_frame(call_stack: str) -> Site | None:
    """Pick the user's line from an operator's call stack, which traces of 2021 list innermost first."""
    sites = [site for site in map(parse_frame, call_stack.split(";")) if site.user]
    installed = installed_beside_torch([(site.file or "", site.function) for site in sites])
    return next((site for site in sites if not is_library(site.file or "", installed)), None)


def parse_module(name: str) -> Module:
    instance = name.removeprefix(MODULE_PREFIX)
    return Module(instance, None, instance.rpartition("_")[0] or instance)
