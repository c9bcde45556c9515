"""One rule a file. Where two could claim the same time, the earlier has it."""

from collections.abc import Callable, Iterable

from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate
from stepscope.diagnose.rules import (
    communication,
    copy,
    debug,
    dtype,
    gc,
    host_op,
    input_wait,
    io,
    kv_cache,
    needless_grad,
    optimizer,
    python,
    recompile,
    slow_op,
    straggler,
    sync,
    threads,
    tiny_ops,
    unfused,
)
from stepscope.diagnose.savings import SavingEstimator

RULES: list[Callable[[StepBudget, SavingEstimator], Iterable[Candidate]]] = [
    rule.suspects
    for rule in (
        *(straggler, communication, input_wait, recompile, debug, gc, io, python, threads, kv_cache),
        *(needless_grad, dtype, copy, sync, host_op, slow_op, optimizer, tiny_ops, unfused),
    )
]
