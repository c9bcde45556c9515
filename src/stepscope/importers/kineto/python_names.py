"""Reads torch's names for Python frames and modules, such as `train.py(12): main`."""

import re
import sys

from stepscope.library_paths import INSTALLED_OR_GENERATED
from stepscope.store.recording import Module, Site

MODULE_PREFIX = "nn.Module: "

_FRAME = re.compile(r"(.*)\((\d{1,9})\): (.*)", re.DOTALL)
# torch does not escape a Windows path, so JSON takes the `\t` of `nets\tower.py` for a tab.
_AS_WRITTEN = str.maketrans({"\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t"})
_INSTALLED = re.compile(rf"{INSTALLED_OR_GENERATED}|(?:^|/)lib/python\d|^<(?!ipython)")
# torch strips the entries of sys.path from file names, so only its name gives a library away.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchrec", "torchmetrics", "functorch", "triton", "apex"),
    *("transformers", "diffusers", "accelerate", "peft", "datasets", "tokenizers", "safetensors", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "deepspeed", "ray"),
    *("vllm", "sglang", "flashinfer", "flash_attn", "xformers", "einops", "aiter", "sgl_kernel"),
    *("numpy", "scipy", "pandas", "PIL", "tqdm", "zmq", "sympy", "typing_extensions", "IPython", "ipykernel"),
    "stepscope",
}


def parse_frame(name: str) -> Site:
    frame = _FRAME.fullmatch(name)
    if not frame:
        return Site(None, None, re.sub(r" at 0x\w+", "", name), user=False)
    file = frame[1].translate(_AS_WRITTEN)
    return Site(file, int(frame[2]), frame[3], user=not is_library(file))


def is_library(file: str) -> bool:
    file = file.replace("\\", "/")
    return bool(_INSTALLED.search(file)) or file.split("/")[0].removesuffix(".py") in _LIBRARIES


def innermost_user_frame(call_stack: str) -> Site | None:
    """Traces of 2021 give each operator its frames, innermost first."""
    return next((site for site in map(parse_frame, call_stack.split(";")) if site.user), None)


def parse_module(name: str) -> Module:
    instance = name.removeprefix(MODULE_PREFIX)
    return Module(instance, None, instance.rpartition("_")[0] or instance)
