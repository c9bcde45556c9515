"""`stepscope.benchmark`, from the first call to the result."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from stepscope.benchmarking.checks import ReferenceChecker, Tolerances
from stepscope.benchmarking.operators import Key, operator_tables
from stepscope.benchmarking.result import BenchmarkResult, Row, Warn, as_records
from stepscope.benchmarking.state import Accelerators, RandomState, TensorBackup
from stepscope.benchmarking.timing import Rounds, VariantTimer, ratio_figures, time_figures, time_in_rounds
from stepscope.benchmarking.variants import Given, Variant, variants_of
from stepscope.capture import current, runtime
from stepscope.capture.windows import gpu_tracing
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GRAPH_RECORDED, INPUT_CHANGED, OPERATORS_SLOWED, Code, warning

_WARMUP_SHARE = 0.1


def benchmark(
    fn: Given | Mapping[str, Given],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    warmup: int = 5,
    seconds: float | None = None,
    repeats: int | None = None,
    backward: bool | None = None,
    items: float | None = None,
    operators: bool = True,
    by_shape: bool = False,
    reference: Given | str | None = None,
    reference_backward: Callable[..., Any] | None = None,
    numpy: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
) -> BenchmarkResult:
    """Time `fn(*args, **kwargs)` and, apart from it, its backward.

    `fn` is a function or a module, or a mapping of names to such variants, which are compared with the first. A
    variant with inputs of its own is a tuple `(function, *args)`.

    After at least `warmup` calls, each variant is timed for about `seconds` (by default 1), or `repeats` times.
    `backward` is timed by default if an output requires grad. `items` is how many one call handles: by default
    the first tensor's first dimension. `operators` adds a table for each direction, split `by_shape` if asked.

    Outputs and gradients are checked against `reference`, a function or a variant's name, within `rtol` and `atol`.
    `reference_backward(upstream, *args, **kwargs)` gives its gradients where torch cannot: one for each input that
    requires grad. With `numpy`, both are given arrays in place of tensors.
    """
    _require_numbers(Integral, 0, warmup=warmup)
    _require_numbers(Integral, 1, repeats=repeats)
    _require_numbers(Real, 0, seconds=seconds, items=items, rtol=rtol, atol=atol)
    if seconds is not None and repeats is not None:
        raise StepscopeError("give seconds or repeats, not both")
    if reference is None and (reference_backward or numpy or rtol is not None or atol is not None):
        raise StepscopeError("reference_backward, numpy, rtol and atol need a reference")
    if reference_backward and backward is False:
        raise StepscopeError("reference_backward has nothing to check with backward=False")
    if isinstance(reference, str) and (reference_backward or numpy):
        raise StepscopeError("reference_backward and numpy need a function as the reference, not a variant's name")
    variants = variants_of(fn, args, kwargs or {})
    standard = None if reference is None else _reference_among(variants, reference, args, kwargs or {})
    duration_ns = 0 if repeats else (1 if seconds is None else seconds) * 1e9
    warnings: list[Row] = []

    def warn(code: Code, message: str) -> None:
        warnings.append(warning(code, message))

    with _undisturbed(), contextlib.ExitStack() as restoring:
        everything = [*variants, standard] if standard else variants
        accelerators, randomness = Accelerators(), RandomState()
        restoring.callback(randomness.restore)
        accelerators.find(tensor for each in everything for tensor in (each.inputs | each.parameters).values())
        randomness.include(accelerators.modules)
        contents = TensorBackup(tensor for each in everything for tensor in (*each.inputs.values(), *each.buffers))
        restoring.callback(contents.restore)

        for variant in variants:
            accelerators.find(variant.try_out(True if reference_backward else backward))
            randomness.include(accelerators.modules)
            variant.find_older_graph()
            _warn_of_surprises(variant, contents.restore(), warn)
        timers = [VariantTimer(variant, accelerators.synchronize) for variant in variants]
        for timer in timers:
            timer.warm_up(warmup, duration_ns * _WARMUP_SHARE)

        # After warm-up, so that it is the optimised code that is checked; before timing, so that a mistake in the
        # reference costs no wait.
        checks: dict[str, Row] = {}
        if standard:

            def start_afresh() -> None:
                contents.restore()
                randomness.seed(0)

            checker = ReferenceChecker(standard, reference_backward, numpy, Tolerances(rtol, atol), start_afresh, warn)
            expected = checker.expected(variants)
            checks = {each.name: checker.check(each, expected) for each in variants if each is not standard}
            del expected

        time_in_rounds(timers, randomness.seed, duration_ns, repeats)
        tables = operator_tables(timers, by_shape, accelerators, randomness.seed, warn) if operators else {}

    described = {
        variant.name: described_variant(timers, position, items, tables) | {"check": checks.get(variant.name)}
        for position, variant in enumerate(variants)
    }
    warn_of_slow_tables(described, warn)
    data = {
        "variants": described,
        "reference": standard and standard.name,
        "passed": all(check["passed"] for check in checks.values()) if checks else None,
        "rounds": len(timers[0].rounds),
        "torch_version": str(torch.__version__),
        "threads": torch.get_num_threads(),
        "accelerators": accelerators.names,
        "warnings": warnings,
    }
    return BenchmarkResult(as_records(data))


def _require_numbers(kind: type, least: int, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and not (isinstance(value, kind) and least <= float(value) < math.inf):  # type: ignore[arg-type]
            noun = "a whole number" if kind is Integral else "a number"
            raise StepscopeError(f"{name} must be {noun}, {least} or more, not {value!r}")


def _reference_among(
    variants: Sequence[Variant], reference: Given | str, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Variant:
    if not isinstance(reference, str):
        return Variant("reference", reference, args, kwargs)
    named = {each.name: each for each in variants}
    if reference not in named:
        raise StepscopeError(f"the reference {reference!r} is none of the variants: {', '.join(named)}")
    return named[reference]


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps other profiles out, and these calls out of the steps of a `stepscope run`."""
    runtime.claim_profiler()
    with contextlib.ExitStack() as ending:
        ending.callback(runtime.release_profiler)
        if (watch := current.watch) and not watch.paused:
            watch.pause()
            ending.callback(watch.resume)
        if watch:
            gpu_tracing.detach(watch.recorder.log)  # or the launches that are timed would be slower
        yield


def _warn_of_surprises(variant: Variant, changed: set[int], warn: Warn) -> None:
    if written := [path for path, tensor in variant.inputs.items() if id(tensor) in changed]:
        message = f"{variant.name!r} changes {', '.join(written)} in place, so timed calls start from earlier results."
        warn(INPUT_CHANGED, message)
    if variant.is_differentiable and not variant.runs_backward:
        message = f"The forward of {variant.name!r} records a graph. To time inference, use torch.no_grad()."
        warn(GRAPH_RECORDED, message)


# MERGED One variant's part of the result.


def warn_of_slow_tables(described: dict[str, Row], warn: Warn) -> None:
    slowed = [
        f"{name} {direction}"
        for name, variant in described.items()
        for direction in ("forward", "backward")
        if (figures := variant[direction])
        and sum(row["self_cpu_ns"] for row in figures["operators"] or ()) > 2 * figures["median_ns"]
    ]
    if slowed:
        cause = "The profiler or a busy machine made operators take over twice the timed median"
        warn(OPERATORS_SLOWED, f"{cause}: {', '.join(slowed)}.")


def described_variant(
    timers: Sequence[VariantTimer], position: int, items: float | None, tables: dict[Key, list[Row]]
) -> Row:
    timer = timers[position]
    items = timer.variant.batch_size if items is None else int(items) if items == int(items) else float(items)
    described: Row = {"items_per_call": items, "calls_per_sample": timer.calls_per_sample}
    for direction in ("forward", "backward", "total"):
        described[direction] = None
        if rounds := _rounds(timer, direction):
            baseline = _rounds(timers[0], direction) if position else None
            figures = time_figures(rounds, items) | ratio_figures(rounds, baseline)
            described[direction] = figures | {"operators": tables.get((position, direction))}
    return described


def _rounds(timer: VariantTimer, direction: str) -> Rounds | None:
    if direction != "forward" and not timer.variant.runs_backward:
        return None
    return [[getattr(sample, direction) for sample in samples] for samples in timer.rounds]
