"""More threads than there are cores to run them."""

from collections.abc import Iterator

from stepscope.analyses.contention import MUCH_OF_THE_TIME
from stepscope.contract.units import counted
from stepscope.diagnose import assumptions
from stepscope.diagnose.activities import Activity
from stepscope.diagnose.budget.step_budget import StepBudget
from stepscope.diagnose.candidates import Candidate, cut, rule
from stepscope.diagnose.loaders import loader_workers
from stepscope.diagnose.remedies import ThreadCount


@rule(
    "threads",
    finds="More threads, ranks and workers than cores, so that the main loop waits for one",
    leaves=f"{assumptions.LEFT_ON_THE_CPU:.0%} of its time on the CPU",
    seen_in=("operators", "steps"),
)
def find(budget: StepBudget) -> Iterator[Candidate]:
    process, off_the_cpu = budget.process, budget.share_off_the_cpu()
    threads, cores = process["threads"], process["cores"]
    if budget.on_gpu or not (threads and cores) or threads == 1 or off_the_cpu < MUCH_OF_THE_TIME:
        return
    host = process["origin"].removesuffix(f"-{process['pid']}")
    ranks = budget.database.value("SELECT count(*) FROM processes WHERE origin = ? || '-' || pid", [host]) or 1
    workers = loader_workers(budget).at_once
    if ranks * (threads + workers) <= cores:
        return
    title = f"{threads} threads compete for {counted(cores, 'core')}"
    if ranks > 1:
        title += f", with {ranks} ranks"
    if workers:
        title += f", with {workers} loader workers"
    left = assumptions.LEFT_ON_THE_CPU * max(1 - off_the_cpu, assumptions.LEAST_ON_THE_CPU)
    settings = budget.rows("SELECT file, line FROM settings WHERE process = $1 AND name = 'threads'")
    yield Candidate(
        title=title,
        remedy=ThreadCount(max(cores // ranks - workers, 1)),
        evidence=[f"The main loop waits for a CPU core for {off_the_cpu:.0%} of its time in operators."],
        cuts=cut([*budget.operations(), *budget.sampled(Activity.TORCH)], 1 - left),
        spread=assumptions.FEWER_THREADS,
        place=(settings[-1]["file"], settings[-1]["line"]) if settings else None,
    )
