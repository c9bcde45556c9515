"""The rules that find what is worth fixing, one to a file.

A rule's module has one function `find`, which `candidates.rule` declares. To add one, write the file and put its name
below. `gc.py` is a short one to start from. A rule may import anything in `diagnose` but `findings` and other rules.
"""

from importlib import import_module

from stepscope.diagnose.candidates import Rule

# Where two rules could claim the same time, the earlier one has it.
_MODULES = (
    "straggler",
    "communication",
    "input_wait",
    "recompile",
    "debug",
    "gc",
    "io",
    "python",
    "threads",
    "kv_cache",
    "needless_grad",
    "dtype",
    "copy",
    "sync",
    "host_op",
    "slow_op",
    "optimizer",
    "tiny_ops",
    "unfused",
)

RULES: dict[str, Rule] = {each.kind: each for each in (import_module(f"{__name__}.{name}").find for name in _MODULES)}
