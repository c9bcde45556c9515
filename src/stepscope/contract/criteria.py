"""What counts as a stall, as a loop that acts and learns by turns, as a library's file, and as a wait for ranks.

The job records by these criteria and readers judge by them, so both take them from here.
"""

import re
from typing import NamedTuple

NEIGHBOURS = 32  # A step is compared with this many others.
FEWEST_NEIGHBOURS = 4
# A stall lies this many interquartile ranges above the upper quartile, so steps that always vary are not stalls.
_SPREADS = 6

MOST_TURNS = 32  # One optimizer may step this often for each step of another.
LEAST_SHARE_OF_ACTING = 0.15  # Calls that take less of the time are an occasional sample or evaluation.
_SMALLER = 4  # An action's batch is at least this many times smaller than the batch for learning.

# Inductor names what it generates by a hash, in whichever folder its cache has been moved to.
GENERATED = r"torchinductor_|(?:^|/)[a-z2-7]{2}/c[a-z2-7]{51}\.py$"
INSTALLED_OR_GENERATED = rf"(?:site|dist)-packages|{GENERATED}"
_LIBRARY_FILE = re.compile(rf"{INSTALLED_OR_GENERATED}|^<|^\?\?|/lib(64)?/python3\.\d+t?/|/torch/|/stepscope/capture/")

_WAITING_FILE = re.compile(r"torch/distributed/(distributed_c10d|_functional_collectives|fsdp/.*_fsdp_collectives)\.py")
_WAITING_IN_DDP = re.compile(r"_distributed_broadcast_coalesced|_pre_forward|_verify_param_shape|_sync_params")
COMPILER_FILES = re.compile(r"torch/_dynamo/convert_frame|torch/_inductor/compile_fx")


class StallRule(NamedTuple):
    """A stall takes `factor` times the median step, and at least `ms` milliseconds more."""

    factor: float = 2.0
    ms: float = 50.0

    def longest_ordinary(self, lower_quartile: float, median: float, upper_quartile: float) -> float:
        """The longest step that is no stall. All times are in nanoseconds."""
        return max(median + self.least_extra(median), longest_usual(lower_quartile, upper_quartile))

    def least_extra(self, median: float) -> float:
        """Return the least by which a stall is longer than the median step."""
        return max((self.factor - 1) * median, self.ms * 1e6)


def longest_usual(lower_quartile: float, upper_quartile: float) -> float:
    """The longest that the usual variation of a step, or of one of its phases, explains."""
    return upper_quartile + _SPREADS * (upper_quartile - lower_quartile)


def may_be_an_action(batch: int, learning_batch: int) -> bool:
    """Whether a call without gradients may choose an action. Teachers and target networks get full batches."""
    return 0 < batch * _SMALLER <= learning_batch


def waits_for_ranks(file: str | None, function: str | None) -> bool:
    """Say whether a stack whose innermost frame is this one is waiting for other ranks."""
    file = file or ""
    is_of_ddp = file.endswith(("torch/nn/parallel/distributed.py", "torch/distributed/utils.py"))
    return bool(_WAITING_FILE.search(file) or (is_of_ddp and _WAITING_IN_DDP.search(function or "")))


def is_library_file(file: str) -> bool:
    """Judge a file by its path alone, where the process that ran it cannot be asked."""
    return not file or bool(_LIBRARY_FILE.search(file))
