"""Tells what a sampled stack was doing, from its frames and its callee. Findings and stalls both go by this.

A callee is the built-in or library function that the user's line was calling, as the source spells it.
"""

import re
from collections.abc import Collection, Sequence
from enum import Enum

from stepscope.analyses.common.stacks import NO_LINE, Line, StackFrame, below_user_code
from stepscope.contract.criteria import COMPILER_FILES, waits_for_ranks
from stepscope.costs import formulas  # noqa: F401  (registers the operators' names)
from stepscope.costs.model import BUILT_IN


class Activity(Enum):
    """Each has the `kind` of stall that it causes, and the words for that."""

    TORCH = "operator", "torch's operators"
    PYTHON = "python", "Python code"
    NUMPY = "python", "Python, in NumPy or another library"
    TRACEBACKS = "python", "Python, formatting a traceback"
    IO = "io", "input or output (I/O)"
    SLEEP = "sleep", "a sleep or wait"
    INPUT = "input", "waiting for input from the DataLoader"
    COMPILING = "compile", "torch.compile was compiling"
    IMPORTING = "import", "an import"
    COLLECTION = "gc", "garbage collection"
    CALLED_COLLECTION = "gc", "garbage collection in {callee}"

    def __init__(self, kind: str, words: str) -> None:
        self.kind, self.words = kind, words


LOGGING_LIBRARIES = {"logging", "tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX"}
_IO_LIBRARIES = LOGGING_LIBRARIES | {
    "json", "pickle", "csv", "shutil", "pathlib", "tempfile", "zipfile", "tarfile", "gzip", "bz2", "lzma", "sqlite3",
    "socket", "ssl", "http", "urllib", "urllib3", "requests", "subprocess", "codecs", "safetensors", "h5py", "fsspec",
    "boto3", "botocore", "yaml", "joblib", "matplotlib",
}  # fmt: skip
_BY_LIBRARY = {
    **dict.fromkeys(_IO_LIBRARIES, Activity.IO),
    **dict.fromkeys(("numpy", "scipy", "pandas", "sklearn", "skimage", "PIL", "cv2", "networkx"), Activity.NUMPY),
    **dict.fromkeys(("random", "statistics", "difflib", "copy", "fractions", "heapq"), Activity.PYTHON),
    "traceback": Activity.TRACEBACKS,
}
_BY_PATH = (
    (re.compile(r"torch/(serialization|utils/tensorboard|distributed/checkpoint)"), Activity.IO),
    (re.compile(r"numpy/lib/_?npyio|pandas/io/"), Activity.IO),
    (re.compile(r"torch/fx/traceback"), Activity.TRACEBACKS),
)
_WAITING_LIBRARIES = ("threading", "queue", "concurrent", "multiprocessing", "selectors")
_IO_CALLS = {
    "open", "print", "write", "writelines", "writerow", "writerows", "flush", "fsync", "fdatasync", "close", "read",
    "readline", "readlines", "readinto", "tofile", "fromfile", "dump", "dumps", "imwrite", "imread", "commit",
    "execute", "executemany", "send", "sendall", "recv", "system", "listdir", "rename", "unlink",
}  # fmt: skip
_TORCH_NAMES = ("torch", "F", "nn", "dist")
_TENSOR_METHODS = {"item", "cpu", "cuda", "float", "double", "half", "long", "tolist", "backward", "operator", "apply"}
_SIMULATORS = {"gym", "gymnasium", "pettingzoo", "dm_env", "dm_control", "mujoco", "ale_py", "envpool", "pybullet"}
_STEPS_AN_ENVIRONMENT = re.compile(r"(\benvs?|Envs?|Environment)\.(step|reset)$")
_BUILT_IN_FRAME = re.compile(r"<built-in (?:function|method) (\w+)(?: of (\S+))?.*")
_LOADS_DATA = re.compile(
    r"__getitems?__|__next__|__iter__|collate|(get|next|load|read|fetch|make|sample)_?batch|batches$|loader|dataset"
    r"|(data|batch)_?(gen|iter)|stream$",
    re.IGNORECASE,
)


def evident_activity(frames: Sequence[StackFrame], callee: str | None) -> Activity | None:
    """Classify a stack, or return None if it could be either torch's operators or plain Python."""
    if any(COMPILER_FILES.search(frame.file or "") for frame in frames):
        return Activity.COMPILING
    if any((frame.file or "").startswith("<frozen importlib") for frame in frames):
        return Activity.IMPORTING
    inner = below_user_code(frames)
    libraries = [frame.library for frame in inner if frame.file]
    by_path = next((activity for frame in inner for path, activity in _BY_PATH if path.search(frame.file or "")), None)
    if activity := by_path or next(filter(None, map(_BY_LIBRARY.get, libraries)), None):
        return activity
    if libraries and libraries[-1] in _WAITING_LIBRARIES and "torch" not in libraries:
        return Activity.SLEEP
    parts = (callee or "").split(".")
    if parts[0] in _TORCH_NAMES or "torch" in libraries:
        return None
    if parts[-1] in ("sleep", "usleep", "acquire"):
        return Activity.SLEEP
    if parts[-1] in _IO_CALLS:
        return Activity.IO
    return Activity.NUMPY if parts[0] in ("np", "numpy", "cv2") else None


def collection_activity(callee: str | None) -> Activity:
    """Classify a stack that is known to have been collecting garbage."""
    return Activity.CALLED_COLLECTION if (callee or "").rpartition(".")[2] == "collect" else Activity.COLLECTION


def may_be_torch(frames: Sequence[StackFrame], callee: str | None) -> bool:
    """Guess whether a stack with no evident activity was running operators, for where none were recorded."""
    if any(frame.file for frame in below_user_code(frames)):
        return True
    parts = (callee or "").split(".")
    is_tensor_method = len(parts) > 1 and f"aten::{parts[-1]}" in BUILT_IN
    return parts[0] in _TORCH_NAMES or parts[-1] in _TENSOR_METHODS or is_tensor_method


def is_inside_torch(frames: Sequence[StackFrame], callee: str | None, phase: str) -> bool:
    """Whether torch was at work even if it ran no operators, as compiled code, collectives and autograd do."""
    is_in_its_frame = not frames[-1].is_users and "torch" in (frames[-1].file or "")
    return is_in_its_frame or (phase == "backward" and may_be_torch(frames, callee))


def is_in_data_loader(frames: Sequence[StackFrame]) -> bool:
    return any("torch/utils/data/" in (frame.file or "") for frame in frames)


def is_in_own_loader(frames: Sequence[StackFrame], training_functions: Collection[str]) -> bool:
    """Whether the user's code is making a batch, to judge by the names of its functions outside the training loop."""
    if any("torch/nn/modules" in (frame.file or "") for frame in frames):
        return False
    functions = (frame.function for frame in frames if frame.is_users)
    return any(name not in training_functions and _LOADS_DATA.search(name) for name in functions)


def is_in_an_environment(frames: Sequence[StackFrame], callee: str | None) -> bool:
    """Whether a simulator for reinforcement learning is being stepped or reset."""
    in_frames = any(frame.library in _SIMULATORS or _STEPS_AN_ENVIRONMENT.search(frame.function) for frame in frames)
    return in_frames or bool(_STEPS_AN_ENVIRONMENT.search(callee or ""))


def is_waiting_for_ranks(frames: Sequence[StackFrame], callee: str | None) -> bool:
    return bool(frames) and (waits_for_ranks(frames[-1].file, frames[-1].function) or (callee or "").endswith(".wait"))


def is_called_by_autograd(frames: Sequence[StackFrame]) -> bool:
    return any(frame.function == "_engine_run_backward" for frame in frames[:-1])


def built_in_callee(frames: Sequence[StackFrame]) -> str | None:
    """Find the callee in a stack that torch recorded, which gives a built-in a frame of its own."""
    found = _BUILT_IN_FRAME.fullmatch(frames[-1].function) if frames and frames[-1].file is None else None
    if not found:
        return None
    return f"numpy.{found[1]}" if (found[2] or "").startswith("numpy") else found[1]


def place_of(frames: Sequence[StackFrame]) -> Line:
    """Return the innermost line of the user's own code."""
    return next((frame.place for frame in reversed(frames) if frame.is_users), NO_LINE)
