"""More threads than there are cores to run them."""

from collections.abc import Iterator

from stepscope.diagnose.budget.pieces import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut
from stepscope.diagnose.contention import MUCH_OF_THE_TIME, share_off_the_cpu
from stepscope.diagnose.loaders import LoaderWorkers
from stepscope.diagnose.savings import SavingEstimator

_LEFT_ON_THE_CPU = 0.75  # waking and spinning threads also costs the stepping thread some of its own time


def suspects(ledger: StepBudget, _: SavingEstimator) -> Iterator[Candidate]:
    threads, cores = ledger.process["threads"], ledger.process["cores"]
    if ledger.on_gpu or not (threads and cores) or threads == 1:
        return
    host = ledger.process["origin"].removesuffix(f"-{ledger.process['pid']}")
    ranks = ledger.database.value("SELECT count(*) FROM processes WHERE origin = ? || '-' || pid", [host]) or 1
    workers = LoaderWorkers(ledger).count
    share = share_off_the_cpu(ledger)
    if ranks * (threads + workers) <= cores or share < MUCH_OF_THE_TIME:
        return
    pieces = [*ledger.operations(), *ledger.sampled(Activity.TORCH)]
    others = [f"{ranks} ranks"] * (ranks > 1) + [f"{workers} loader workers"] * (workers > 0)
    made = ledger.rows("SELECT file, line FROM settings WHERE process = $1 AND name = 'threads'")
    fitting = max(cores // ranks - workers, 1)
    yield Candidate(
        "threads",
        f"{threads} threads compete for {cores} core{'s' * (cores > 1)}" + "".join(f", with {each}" for each in others),
        f"Call torch.set_num_threads({fitting}), or set OMP_NUM_THREADS={fitting}.",
        [f"The stepping thread is off the CPU for {share:.0%} of its time in operators."],
        cut(pieces, 1 - _LEFT_ON_THE_CPU * max(1 - share, 0.05)),
        (0.65, 1.15),
        place=(made[-1]["file"], made[-1]["line"]) if made else None,
    )
