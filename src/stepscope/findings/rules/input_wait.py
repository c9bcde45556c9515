"""The step waits for its data."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from stepscope.analyses.lines import NO_LINE, Line
from stepscope.analyses.stacks import Frame, below_the_user
from stepscope.findings.frameworks import WORKER_SETTINGS, framework_of
from stepscope.findings.ledger import Ledger
from stepscope.findings.pieces import Activity, Sampled
from stepscope.findings.pricing import Pricing
from stepscope.findings.sampled import place_of
from stepscope.findings.suspect import Suspect, cut, heaviest, total
from stepscope.findings.wording import at, ms

# What handing over a batch takes even where the samples are ready.
_NS_PER_BATCH = 300_000
_NS_PER_SAMPLE = 12_000
_MOSTLY_IDLE = 0.1
_STARTS_OR_STOPS_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter\.(__init__|_shutdown_workers|__del__)")
_WAITS_FOR_WORKERS = re.compile(r"_MultiProcessingDataLoaderIter|_try_get_data")


def suspects(ledger: Ledger, _: Pricing) -> Iterator[Suspect]:
    pieces = ledger.sampled(Activity.INPUT)
    if not pieces:
        return
    (steps,) = ledger.rows(
        f"""
        SELECT coalesce(avg(samples), 0) AS samples, median(input_ns) AS usual_ns, avg(input_ns) AS mean_ns
        FROM steps WHERE process = $1 AND {ledger.scope.steady}
        """
    )
    waited = total(pieces)
    avoidable = 1 - (_NS_PER_BATCH + _NS_PER_SAMPLE * steps["samples"]) / waited
    evidence = [f"The host spends {ms(waited)} a step on input."]
    if steps["usual_ns"] < steps["mean_ns"] / 2:
        evidence.append(f"Most steps wait only {ms(steps['usual_ns'])}, so the median step hides it.")
    num_workers = WORKER_SETTINGS.get(framework_of(pieces), "num_workers")
    restarting = total(_under(pieces, _STARTS_OR_STOPS_WORKERS))
    has_workers = total(_under(pieces, _WAITS_FOR_WORKERS)) > waited / 2
    has_workers |= any("_MultiProcessingDataLoaderIter" in name for name in ledger.stretch.names)
    if restarting > 0.3 * waited or (restarting and steps["usual_ns"] < steps["mean_ns"] / 4):
        yield Suspect(
            "input_wait",
            "DataLoader workers are restarted every epoch",
            "Pass persistent_workers=True to the DataLoader.",
            [*evidence, f"Starting and stopping workers takes {ms(restarting)} of that; the rest waits for them."],
            cut(pieces, avoidable * (restarting + 0.7 * (waited - restarting)) / waited),
            (0.7, 1.2),
        )
    elif has_workers and (loading := _share_loading(ledger)) < _MOSTLY_IDLE:
        own_ns = loading * ledger.workers_at_once() * ledger.times.step_ns
        yield Suspect(
            "input_wait",
            "Batches take longer to hand over from the workers than to make",
            f"Set {num_workers}=0, or return fewer and smaller tensors from the dataset.",
            [*evidence, f"The workers are loading for only {loading:.0%} of their time."],
            cut(pieces, avoidable - own_ns / waited),
            (0.6, 1.05),
        )
    elif has_workers:
        lines, busiest = _inside_workers(ledger)
        count = ledger.workers_at_once()
        more = "" if count and count + 1 >= (ledger.process["cores"] or math.inf) else f", or raise {num_workers}"
        yield Suspect(
            "input_wait",
            f"Waiting for {count} DataLoader worker{'s' * (count > 1)}" if count else "Waiting for DataLoader workers",
            f"The workers cannot keep up. Make this work cheaper, or do it once and cache it{more}.",
            evidence + busiest,
            cut(pieces, 0.95 * avoidable),
            (0.6, 1.05),
            place=lines[0][0] if lines else None,
        )
    else:
        is_loader = any(each.phase == "input" for each in pieces)
        # The loop's own line holds torch's collating, which matters less than any of the user's code in the loader.
        inside = [
            each
            for each in pieces
            if not any("torch/utils/data" in (frame.file or "") for frame in below_the_user(each.frames))
        ]
        lines = heaviest((each.place, each.ns) for each in inside) if total(inside) > waited / 4 else []
        if not any(each.frames for each in pieces):  # a trace can have lines for its operators alone
            lines = heaviest((each.place, each.host_ns) for each in ledger.loading_operations())
        in_parallel = f"set {num_workers}" if is_loader else "make batches in a DataLoader with workers"
        fix = f"Do this work once and cache it, do it for a whole batch at a time, or {in_parallel}."
        if not ledger.on_gpu and (ledger.process["threads"] or 0) >= (ledger.process["cores"] or math.inf):
            fix = (
                "Do this work once and cache it, or do it for a whole batch at a time. Workers would save less, since "
                "the model uses every core."
            )
        yield Suspect(
            "input_wait",
            "Waiting for data that is made in the same process",
            fix,
            evidence + _busiest([(each.frames, each.ns) for each in pieces], "loading"),
            cut(pieces, 0.95 * avoidable),
            (0.6, 1.05),
            place=lines[0][0] if lines else None,
        )


def _under(pieces: list[Sampled], function: re.Pattern[str]) -> list[Sampled]:
    return [each for each in pieces if any(function.search(frame.function) for frame in each.frames)]


def _in_workers(ledger: Ledger) -> list[tuple[tuple[Frame, ...], float]]:
    rows = ledger.rows(
        "SELECT stack, sum(weight_ns) AS ns FROM samples "
        f"WHERE process = $1 AND worker IS NOT NULL AND {ledger.scope.steady} GROUP BY stack"
    )
    return [(ledger.stacks[row["stack"]], float(row["ns"])) for row in rows]


def _is_loading(frames: Sequence[Frame]) -> bool:
    return any(frame.function.endswith(".fetch") for frame in frames)


def _share_loading(ledger: Ledger) -> float:
    """All of it, where the workers were not sampled."""
    stacks = _in_workers(ledger)
    whole = sum(ns for _, ns in stacks)
    return sum(ns for frames, ns in stacks if _is_loading(frames)) / whole if whole else 1


def _inside_workers(ledger: Ledger) -> tuple[list[tuple[Line, int]], list[str]]:
    busy = [(frames, ns) for frames, ns in _in_workers(ledger) if _is_loading(frames)]
    return heaviest((place_of(frames), ns) for frames, ns in busy), _busiest(busy, "the workers' time")


def _busiest(stacks: list[tuple[tuple[Frame, ...], float]], whole: str) -> list[str]:
    """The user's line, or where there is none inside the loader, the library's function."""
    times: Counter[str] = Counter()
    for frames, ns in stacks:
        inner = below_the_user(frames)
        named = [frame for frame in inner if frame.file]
        if _is_loading(inner) and named:
            times[named[-1].in_words] += round(ns)
        elif place_of(frames) != NO_LINE:
            times[at(place_of(frames))] += round(ns)
    return [
        f"{ns / sum(ns for _, ns in stacks):.0%} of {whole} is in {name}." for name, ns in times.most_common(1) if ns
    ]
