"""The rules that find what is worth fixing, one to a file.

A rule's module has one function `find`, which `candidates.rule` declares. To add one, write the file and put its name
below. `gc.py` is a short one to start from. A rule may import anything in `diagnose` but `findings` and other rules.
"""

from importlib import import_module

from stepscope.diagnose.candidates import Rule

# Where two rules could claim the same time or the same wait, the earlier one has it. So a particular cause must come
# before the rules that take whatever is left: `python`, `sync`, `slow_op` and `tiny_ops`.
_MODULES = (
    "straggler",
    "machine",
    "communication",
    "growth",
    "unchanging",
    "input_wait",
    "recompile",
    "graph_break",
    "debug",
    "gc",
    "io",
    "python",
    "threads",
    "empty_cache",
    "autotuning",
    "kv_cache",
    "padding",
    "unread",
    "needless_grad",
    "checkpointing",
    "denormals",
    "dtype",
    "dense_grad",
    "unbatched",
    "copy",
    "sync",
    "host_op",
    "layout",
    "slow_op",
    "optimizer",
    "tiny_ops",
    "unfused",
    "precision",
)

RULES: dict[str, Rule] = {each.kind: each for each in (import_module(f"{__name__}.{name}").find for name in _MODULES)}
