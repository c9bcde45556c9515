"""Has `DistributedDataParallel` reduce larger buckets, and keep the gradients in them without a copy."""

from collections.abc import Iterator

from stepscope.tune.remedies.change import Change, Program, trainer_change

_MEGABYTES = 100
_PROMISE = 0.05


def changes(program: Program) -> Iterator[Change]:
    calls = [each for each in program.calls("data_parallel") if not each.settings.get("gradient_as_bucket_view")]
    if not calls or program.survey.world_size < 2:
        return
    if program.trainer:
        yield trainer_change(program, _PROMISE, {"ddp_bucket_cap_mb": _MEGABYTES})
        return
    owner = "DDPStrategy" if program.lightning else "DistributedDataParallel"
    yield Change(
        label="larger DDP buckets",
        instruction=f"Pass bucket_cap_mb={_MEGABYTES} and gradient_as_bucket_view=True to {owner}.",
        ways=program.with_arguments(calls, bucket_cap_mb=_MEGABYTES, gradient_as_bucket_view=True),
        promise=_PROMISE,
        site=calls[0].site,
    )
