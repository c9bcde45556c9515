"""Has an optimizer that cannot be fused work on lists of tensors. That is already the default on a GPU."""

from collections.abc import Iterator

from stepscope.contract.trials import SeenOptimizer
from stepscope.diagnose.remedies import OptimizerOption
from stepscope.tune.remedies.change import WORTH_A_TRIAL, Change, Program


def changes(program: Program) -> Iterator[Change]:
    def loops_over_weights(each: SeenOptimizer) -> bool:
        settings = each.made.settings
        is_off = settings["foreach"] is False or (settings["foreach"] is None and not program.on_gpu)
        return "foreach" in each.accepts and is_off and not settings["fused"]

    optimizers = list(filter(loops_over_weights, program.survey.optimizers))
    share = sum(each.share for each in optimizers)
    can_be_fused = all("fused" in each.accepts for each in optimizers) and not program.lightning
    if share >= 2 * WORTH_A_TRIAL and not can_be_fused:
        yield Change(
            label="foreach=True",
            instruction=OptimizerOption(optimizers[0].kind, "foreach").sentence,
            ways=program.with_arguments([each.made for each in optimizers], foreach=True),
            promise=share / 4,
            site=optimizers[0].made.site,
            group="optimizer",
        )
