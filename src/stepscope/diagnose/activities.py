"""What a sampled stack was doing, as far as its frames and its callee tell."""

import re
from collections.abc import Sequence

from stepscope.analyses.common.stacks import StackFrame, below_user_code
from stepscope.costs import formulas  # noqa: F401  (registers the operators' names)
from stepscope.costs.model import BUILT_IN
from stepscope.diagnose.budget.pieces import Activity

_BY_LIBRARY = {
    **dict.fromkeys(
        (
            *("logging", "json", "pickle", "csv", "shutil", "pathlib", "tempfile", "zipfile", "tarfile", "gzip", "bz2"),
            *("lzma", "sqlite3", "socket", "ssl", "http", "urllib", "urllib3", "requests", "subprocess", "codecs"),
            *("tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "safetensors", "h5py", "fsspec"),
            *("boto3", "botocore", "yaml", "joblib", "matplotlib"),
        ),
        Activity.IO,
    ),
    **dict.fromkeys(("numpy", "scipy", "pandas", "sklearn", "skimage", "PIL", "cv2", "networkx"), Activity.NUMPY),
    **dict.fromkeys(("random", "statistics", "difflib", "copy", "fractions", "heapq"), Activity.PYTHON),
    "traceback": Activity.TRACEBACKS,
}
_BY_PATH = (
    (re.compile(r"torch/(serialization|utils/tensorboard|distributed/checkpoint)"), Activity.IO),
    (re.compile(r"numpy/lib/_?npyio|pandas/io/"), Activity.IO),
    (re.compile(r"torch/fx/traceback"), Activity.TRACEBACKS),
)
_COMPILER = re.compile(r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx")
_WAITING = ("threading", "queue", "concurrent", "multiprocessing", "selectors")
_IO_CALLS = {
    *("open", "print", "write", "writelines", "writerow", "writerows", "flush", "fsync", "fdatasync", "close"),
    *("read", "readline", "readlines", "readinto", "tofile", "fromfile", "dump", "dumps", "imwrite", "imread"),
    *("commit", "execute", "executemany", "send", "sendall", "recv", "system", "listdir", "rename", "unlink"),
}
_TORCH_NAMES = ("torch", "F", "nn", "dist")
_TENSOR_METHODS = {"item", "cpu", "cuda", "float", "double", "half", "long", "tolist", "backward", "operator", "apply"}
_BUILT_IN_FRAME = re.compile(r"<built-in (?:function|method) (\w+)(?: of (\S+))?.*")


def built_in_callee(frames: Sequence[StackFrame]) -> str | None:
    """torch's own stacks give a built-in a frame."""
    found = _BUILT_IN_FRAME.fullmatch(frames[-1].function) if frames and frames[-1].file is None else None
    return found and (f"numpy.{found[1]}" if (found[2] or "").startswith("numpy") else found[1])


def evident_activity(frames: Sequence[StackFrame], callee: str | None) -> Activity | None:
    """None where it could be torch's operators or plain Python."""
    if any(_COMPILER.search(frame.file or "") for frame in frames):
        return Activity.COMPILING
    if any((frame.file or "").startswith("<frozen importlib") for frame in frames):
        return Activity.IMPORTING
    inner = below_user_code(frames)
    libraries = [frame.library for frame in inner if frame.file]
    by_path = next((activity for frame in inner for path, activity in _BY_PATH if path.search(frame.file or "")), None)
    if activity := by_path or next(filter(None, map(_BY_LIBRARY.get, libraries)), None):
        return activity
    if libraries and libraries[-1] in _WAITING and "torch" not in libraries:
        return Activity.SLEEP
    parts = (callee or "").split(".")
    if parts[0] in _TORCH_NAMES or "torch" in libraries:
        return None
    if parts[-1] in ("sleep", "usleep", "acquire"):
        return Activity.SLEEP
    if parts[-1] in _IO_CALLS:
        return Activity.IO
    return Activity.NUMPY if parts[0] in ("np", "numpy", "cv2") else None


def may_be_torch(frames: Sequence[StackFrame], callee: str | None) -> bool:
    """For a line that no window saw."""
    if any(frame.file for frame in below_user_code(frames)):
        return True
    parts = (callee or "").split(".")
    is_tensor_method = len(parts) > 1 and f"aten::{parts[-1]}" in BUILT_IN
    return parts[0] in _TORCH_NAMES or parts[-1] in _TENSOR_METHODS or is_tensor_method
