"""`stepscope.benchmark`, from the first call to the result."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import torch

from stepscope.benchmarking.checks import ReferenceChecker, Tolerances, VariantCheck
from stepscope.benchmarking.operators import OperatorTables, operator_tables
from stepscope.benchmarking.result import BenchmarkResult, DirectionFigures, VariantFigures
from stepscope.benchmarking.state import Accelerators, RandomState, TensorBackup
from stepscope.benchmarking.timing import Direction, VariantTimer, ratio_figures, time_figures, time_in_rounds
from stepscope.benchmarking.variants import Given, Variant, variants_of
from stepscope.capture import current, runtime
from stepscope.capture.windows import gpu_tracing
from stepscope.contract.errors import StepscopeError
from stepscope.contract.warnings import GRAPH_RECORDED, INPUT_CHANGED, OPERATORS_SLOWED, WarningRow, warning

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
    reference_variant = None if reference is None else _reference_among(variants, reference, args, kwargs or {})
    duration_ns = 0 if repeats else (1 if seconds is None else seconds) * 1e9
    warnings: list[WarningRow] = []

    with _undisturbed(), contextlib.ExitStack() as restoring:
        everything = [*variants, reference_variant] if reference_variant else variants
        accelerators, randomness = Accelerators(), RandomState()
        restoring.callback(randomness.restore)
        accelerators.find(tensor for each in everything for tensor in (each.inputs | each.parameters).values())
        randomness.include(accelerators.modules)
        backup = TensorBackup(tensor for each in everything for tensor in (*each.inputs.values(), *each.buffers))
        restoring.callback(backup.restore)

        for variant in variants:
            accelerators.find(variant.try_out(True if reference_backward else backward))
            randomness.include(accelerators.modules)
            variant.find_older_graph()
            warnings += _surprises(variant, changed=backup.restore())
        timers = [VariantTimer(variant, accelerators.synchronize) for variant in variants]
        for timer in timers:
            timer.warm_up(warmup, duration_ns * _WARMUP_SHARE)

        # Checks come after warm-up, so that it is the optimised code that is checked, and before timing, so that a
        # mistake in the reference costs no wait.
        checks: dict[str, VariantCheck] = {}
        if reference_variant:

            def start_afresh() -> None:
                backup.restore()
                randomness.seed(0)

            checker = ReferenceChecker(
                reference_variant, reference_backward, numpy, Tolerances(rtol, atol), start_afresh, warnings
            )
            expected = checker.expected(variants)
            checks = {each.name: checker.check(each, expected) for each in variants if each is not reference_variant}
            del expected

        time_in_rounds(timers, randomness.seed, duration_ns, repeats)
        tables = operator_tables(timers, by_shape, accelerators, randomness.seed, warnings) if operators else {}

    described = {
        variant.name: _describe(timers, position, items, tables, checks.get(variant.name))
        for position, variant in enumerate(variants)
    }
    return BenchmarkResult(
        {
            "variants": described,
            "reference": reference_variant.name if reference_variant else None,
            "passed": all(check["passed"] for check in checks.values()) if checks else None,
            "rounds": len(timers[0].rounds),
            "torch_version": str(torch.__version__),
            "threads": torch.get_num_threads(),
            "accelerators": accelerators.names,
            "warnings": warnings + _slowed_tables(described),
        }
    )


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
    """Keep other profiles out, and these calls out of the steps of a `stepscope run`."""
    runtime.claim_profiler()
    with contextlib.ExitStack() as ending:
        ending.callback(runtime.release_profiler)
        if (watch := current.watch) and not watch.paused:
            watch.pause()
            ending.callback(watch.resume)
        if watch:
            # While CUPTI is attached, the launches that are timed would be slower.
            gpu_tracing.detach(watch.recorder.log)
        yield


def _surprises(variant: Variant, changed: set[int]) -> Iterator[WarningRow]:
    """`changed` has the `id` of each tensor that the variant's first calls wrote to."""
    if written := [path for path, tensor in variant.inputs.items() if id(tensor) in changed]:
        message = f"{variant.name!r} changes {', '.join(written)} in place, so timed calls start from earlier results."
        yield warning(INPUT_CHANGED, message)
    if variant.is_differentiable and not variant.runs_backward:
        message = f"The forward of {variant.name!r} records a graph. To time inference, use torch.no_grad()."
        yield warning(GRAPH_RECORDED, message)


def _describe(
    timers: Sequence[VariantTimer],
    position: int,
    items: float | None,
    tables: OperatorTables,
    check: VariantCheck | None,
) -> VariantFigures:
    timer = timers[position]
    if items is None:
        items = timer.variant.batch_size
    elif items == int(items):
        items = int(items)
    else:
        items = float(items)  # JSON cannot hold NumPy's numbers.

    def figures(direction: Direction) -> DirectionFigures | None:
        if not (rounds := timer.times(direction)):
            return None
        ratio = ratio_figures(rounds, timers[0].times(direction) if position else None)
        return {**time_figures(rounds, items), **ratio, "operators": tables.get((position, direction))}

    return {
        "items_per_call": items,
        "calls_per_sample": timer.calls_per_sample,
        "forward": figures("forward"),
        "backward": figures("backward"),
        "total": figures("total"),
        "check": check,
    }


def _slowed_tables(described: dict[str, VariantFigures]) -> list[WarningRow]:
    slowed = [
        f"{name} {direction}"
        for name, variant in described.items()
        for direction, figures in (("forward", variant["forward"]), ("backward", variant["backward"]))
        if figures and sum(row["self_cpu_ns"] for row in figures["operators"] or ()) > 2 * figures["median_ns"]
    ]
    cause = "The profiler or a busy machine made operators take over twice the timed median"
    return [warning(OPERATORS_SLOWED, f"{cause}: {', '.join(slowed)}.")] if slowed else []
