"""Puts what each rank is doing together: whether the job hangs or only pauses, which rank is the odd one, and why."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TypedDict

from stepscope.contract.results import Located, Warnings
from stepscope.contract.units import location, wait
from stepscope.contract.warnings import HANG_UNREADABLE, warning
from stepscope.launch.hangs.activity import ADVANCING, DOUBTFUL, WAITING, Activity, activity_of
from stepscope.launch.hangs.collectives import Collective, first_disagreement
from stepscope.launch.hangs.evidence import Evidence, Process, Rank, read_silence, silences
from stepscope.launch.log_tails import Frame

_RANKS_NAMED = 6
_LONGER_THAN_BEFORE = 2  # At a line where the job once went on, a pause must last this many times as long.
_WAKEUPS_OF_A_STUCK_WAIT = 30  # a second; a thread that wakes more often is finishing one collective after another
_MISMATCH, _UNFINISHED = "mismatched_collectives", "collective"
_ADVICE = {
    "dead_rank": "Look at its output, and in its host's kernel log for a lack of memory.",
    "stopped": "`kill -CONT` lets it go on.",
    _MISMATCH: "Every rank must call the same collectives in the same order, with tensors of the same size.",
    _UNFINISHED: "Look at the network between the hosts, or for a rank that skipped an earlier collective.",
    "loader_worker": "With num_workers=0 the same code runs in the main process, where it is easier to debug.",
    "file_system": "Check that file system from another shell.",
    "device": "Look for Xid errors in the kernel's log. CUDA_LAUNCH_BLOCKING=1 shows which line is to blame.",
    "computing": "It has allocated and written nothing lately, so this may be an endless loop.",
}
_FORBIDDEN = (
    "The system forbids reading other processes, so the stacks are the job's own last samples. To allow it, set "
    "kernel.yama.ptrace_scope to 1 or less, or give the container --cap-add SYS_PTRACE."
)
_NO_SAMPLER = "py-spy could not read the job, so the stacks are the job's own last samples."


class RankGroup(Located):
    """Ranks that are at the same place, doing the same."""

    ranks: Annotated[list[int], "The ranks"]
    step: Annotated[int | None, "How many steps they had finished, without those of evaluation"]
    activity: Annotated[str, "What they are doing, in words"]


class Hang(Located):
    """A time in which no step ended. The place is that of the odd rank, or of its stuck worker."""

    state: Annotated[
        Literal["hang", "withdrawn", "pause"], "`withdrawn` if the job went on after a verdict; a `pause` got none"
    ]
    kind: Annotated[str, "One of [the kinds](hangs.md#kinds-of-hang)"]
    rank: Annotated[int, "The odd rank, or the lowest of several that are or may be odd"]
    step: Annotated[int | None, "How many steps that rank had finished, without those of evaluation"]
    began_ns: Annotated[int, "When the last step before it ended"]
    silent_ns: Annotated[int, "How long it lasted, or had lasted when it was last looked at"]
    diagnosis: Annotated[str, "Where the ranks are, and why"]
    advice: Annotated[str | None, "What to do, and what could not be seen"]
    groups: Annotated[list[RankGroup], "All ranks, the odd ones first"]


class Hangs(TypedDict):
    """The part of a summary about times in which no step ended."""

    hang: Annotated[Hang | None, "[The hang](hangs.md) that the job is in, or that it ended in"]
    pauses: Annotated[list[Hang], "The latest long pauses, and verdicts that were withdrawn"]
    warnings: Warnings


class _Seen(NamedTuple):
    rank: Rank
    activity: Activity


class _Cause(NamedTuple):
    kind: str
    odd: list[_Seen]
    sentence: str
    patience: float = 0
    sides: Sequence[list[_Seen]] = ()  # Where any of these may be the odd one, `sentence` is the whole diagnosis.


def read_hangs(run: Path, only_latest: bool = False) -> Hangs:
    found: Hangs = {"hang": None, "pauses": [], "warnings": []}
    for folder in silences(run)[-1 if only_latest else 0 :]:
        evidence, damaged = read_silence(folder)
        if damaged:
            message = f"The evidence of a hang in {damaged[0]} cannot be read, and is left out."
            found["warnings"].append(warning(HANG_UNREADABLE, message, len(damaged)))
        if (verdict := judge(list(evidence.values()))) and verdict["state"] == "hang":
            found["hang"] = verdict
        elif verdict:
            found["pauses"].append(verdict)
    return found


def ranks_in(evidence: Iterable[Evidence]) -> list[Rank]:
    """What a rank's own launcher saw comes before what another read in its log."""
    ranks = sorted((rank for each in evidence for rank in each.ranks), key=lambda rank: rank.unheard_ns is None)
    return sorted({rank.rank: rank for rank in ranks}.values(), key=lambda rank: rank.rank)


def missing_ranks(ranks: Sequence[Rank]) -> set[int]:
    return set(range(max((rank.world_size for rank in ranks), default=0))) - {rank.rank for rank in ranks}


def judge(evidence: Sequence[Evidence]) -> Hang | None:
    """Diagnose one silence, unless the launchers of other hosts have yet to add what they saw."""
    ranks = ranks_in(evidence)
    if not ranks or (missing_ranks(ranks) and not any(each.is_settled for each in evidence)):
        return None
    seen = [_Seen(rank, activity_of(rank)) for rank in ranks]
    seen += [_never_seen(rank) for rank in sorted(missing_ranks(ranks))]
    # Evidence that is no longer renewed must not turn into a hang by age alone.
    limits = max(each.looked_ns / max(each.limit_ns, 1) for each in evidence)
    cause, looked_ns = _cause(seen, limits), max(each.looked_ns for each in evidence)
    place = cause.odd[0].activity.place
    as_before = any(
        place and (file, line) == place[:2] and looked_ns < _LONGER_THAN_BEFORE * ns
        for each in evidence
        for file, line, ns in each.survived
    )
    is_hang = limits >= cause.patience and not (as_before and cause.kind != "dead_rank")
    went_on, silent_ns = all(each.went_on for each in evidence), max(each.silent_ns for each in evidence)
    result = _described(seen, cause, min(each.began_ns for each in evidence), silent_ns, went_on)
    result["state"] = "pause" if not is_hang else "withdrawn" if went_on else "hang"
    unread = {rank.process.unreadable for rank in ranks}
    remark = _FORBIDDEN if "forbidden" in unread else _NO_SAMPLER if "failed" in unread else None
    result["advice"] = " ".join(filter(None, (result["advice"], remark))) or None if is_hang else None
    return result


def judge_records(records: Mapping[int, Sequence[Collective]], world_size: int) -> Hang | None:
    """Diagnose a job from nothing but the dumps of torch's record of collectives."""
    seen = []
    for rank, calls in sorted(records.items()):
        pending = next((each for each in calls if each.is_pending), None)
        shown = pending or calls[-1]
        activity = Activity(WAITING, shown.name) if pending else Activity("elsewhere", f"last called {shown.name}")
        known = Rank(rank, Process(0), world_size, collectives=list(calls), steps=-1)
        seen.append(_Seen(known, activity._replace(stack=_stack_of(shown))))
    absent = [
        _never_seen(rank, "has left no dump that can be read") for rank in range(world_size) if rank not in records
    ]
    waiting = [each for each in seen if each.activity.kind == WAITING]
    cause = _mismatch_in_records(seen)
    if waiting and not cause:
        cause = (
            _of_group(absent) if absent else _Cause(_UNFINISHED, waiting, "The ranks agree, but it has not finished.")
        )
    if not cause:
        return None
    began_ns = max(calls[-1].time_ns for calls in records.values())
    return _described(seen + absent, cause, began_ns, 0, went_on=False)


def _never_seen(rank: int, words: str = "has not been seen at all") -> _Seen:
    return _Seen(Rank(rank, Process(0), steps=-1), Activity("dead_rank", words))


def _cause(seen: list[_Seen], limits: float) -> _Cause:
    waiting = [each for each in seen if each.activity.kind == WAITING]
    ended = [each for each in seen if each.activity.kind == "dead_rank"]
    others = [each for each in seen if each.activity.kind not in (WAITING, "dead_rank")]
    at_work = [each for each in others if each.activity.patience > limits]
    has_stepped = any(each.rank.steps > 0 for each in seen)
    if at_work:  # Ranks that sleep or wait, and even one that has ended, may only be ahead of these.
        return _of_group(max(_grouped(at_work), key=lambda group: group[0].activity.patience))
    # A rank that has ended holds up only those that wait for it. It may simply have finished first.
    has_died = any(each.rank.process.signal or each.rank.error for each in ended)
    if ended and (has_died or not others):
        has_been_seen = any(each.rank.steps >= 0 for each in ended)
        return _of_group(_grouped(ended)[0])._replace(patience=0 if has_stepped or has_been_seen else DOUBTFUL)
    if others:
        # A rank that polls or waits on a socket is more likely a victim than a cause.
        return _of_group(min(_grouped(others), key=lambda group: (len(group), group[0].activity.kind == "sleep")))
    if not has_stepped and any(_wakes_often(each.rank) for each in waiting):
        return _Cause("computing", waiting, "Collectives go on finishing.", ADVANCING)
    return _mismatch_in_records(waiting) or _mismatch_in_stacks(waiting)


def _wakes_often(rank: Rank) -> bool:
    return any(each.wakeups_per_second > _WAKEUPS_OF_A_STUCK_WAIT for each in rank.process.threads[:1])


def _of_group(group: list[_Seen]) -> _Cause:
    activity = group[0].activity
    subject = "It" if len(group) == 1 else "Each" if len({e.activity.words for e in group}) == 1 else "The first"
    return _Cause(activity.kind, group, f"{subject} {activity.words}.", activity.patience)


def _mismatch_in_records(seen: list[_Seen]) -> _Cause | None:
    if not (found := first_disagreement({each.rank.rank: each.rank.collectives for each in seen})):
        return None
    odd = [each for each in seen if each.rank.rank in found.odd]
    which = f"collective number {found.usual.sequence:,} of process group {found.usual.process_group}"
    if found.is_tied:
        sides: dict[object, list[_Seen]] = defaultdict(list)
        for rank, activity in odd:
            call = found.odd[rank.rank]
            assert call
            activity = activity._replace(words=str(call), stack=_stack_of(call) or activity.stack)
            sides[call.signature, activity.place].append(_Seen(rank, activity))
        return _undecided(list(sides.values()), f"As {which}, ")
    if (own := found.odd[odd[0].rank.rank]) is None:
        return _Cause(_MISMATCH, odd, f"It never called {which}, in which others called {found.usual}.")
    if own.file:
        odd[0] = odd[0]._replace(activity=odd[0].activity._replace(stack=_stack_of(own)))
    return _Cause(_MISMATCH, odd, f"As {which} it called {own}, where others called {found.usual}.")


def _mismatch_in_stacks(waiting: list[_Seen]) -> _Cause:
    groups = _grouped(waiting)
    if len(groups) == 1:
        return _Cause(_UNFINISHED, waiting, "All ranks are in the same call, which does not finish.")
    odd = groups[0]
    if len(smallest := [each for each in groups if len(each) == len(odd)]) > 1:
        return _undecided(smallest, "Of those that wait, ")
    return _Cause(_MISMATCH, odd, f"It waits in {odd[0].activity.words}, but not in the same call as the others.")


def _undecided(sides: list[list[_Seen]], opening: str) -> _Cause:
    """Name every side. A rank that makes a call too many looks just like the peer of one that skips a call."""

    def told(side: list[_Seen]) -> str:
        group = _group(side)
        return f"{ranks_named(group['ranks']).lower()} called {side[0].activity.words}{_where(group)}"

    calls = "; ".join([*map(told, sides[:_RANKS_NAMED]), *["and so on"] * (len(sides) > _RANKS_NAMED)])
    sentence = f"The ranks are in different calls, and nothing shows which is the odd one. {opening}{calls}."
    odd = sorted((each for side in sides for each in side), key=lambda each: each.rank.rank)
    return _Cause(_MISMATCH, odd, sentence, sides=sides)


def _grouped(seen: Iterable[_Seen]) -> list[list[_Seen]]:
    """Group the ranks that have equal stacks, in equal steps."""
    groups: dict[object, list[_Seen]] = defaultdict(list)
    for each in seen:
        groups[each.activity.kind, each.rank.steps, *(frame[:3] for frame in each.activity.stack)].append(each)
    return sorted(groups.values(), key=len)


def _described(seen: list[_Seen], cause: _Cause, began_ns: int, silent_ns: int, went_on: bool) -> Hang:
    odd = {each.rank.rank for each in cause.odd}
    rest = [each for each in seen if each.rank.rank not in odd]
    groups = [_group(each) for each in (*(cause.sides or _grouped(cause.odd)), *_grouped(rest))]
    first = _group(cause.odd[:1])
    subject = "The job" if len(seen) == 1 else f"All {len(seen):,} ranks" if not rest else ranks_named(sorted(odd))
    is_one = len(odd) == 1
    verb = ("was" if is_one else "were") if went_on else "is" if is_one else "are"
    if cause.kind in ("dead_rank", _MISMATCH) and cause.odd[0].activity.kind in ("dead_rank", "elsewhere"):
        verb = "was last seen" if is_one else "were last seen"
    where = _where(first)
    sentence = f"{subject} {verb}{where}" if where else f"{subject} {'is' if is_one else 'are'} missing"
    if not rest and cause.odd[0].activity.kind == WAITING:
        sentence += f", waiting in {cause.odd[0].activity.words}"
    return {
        "state": "hang",
        "kind": cause.kind,
        "rank": cause.odd[0].rank.rank,
        "file": first["file"],
        "line": first["line"],
        "function": first["function"],
        "step": first["step"],
        "began_ns": began_ns,
        "silent_ns": silent_ns,
        "diagnosis": cause.sentence
        if cause.sides
        else f"{sentence}{_of_the_others(rest, silent_ns)}. {cause.sentence}",
        "advice": _ADVICE.get(cause.kind),
        "groups": groups,
    }


def _where(group: RankGroup) -> str:
    at, step = f" at {location(group['file'], group['line'], None)}" if group["file"] else "", group["step"]
    return at + ("" if step is None else f" in step {step:,}" if step else " before any step")


def _of_the_others(rest: list[_Seen], silent_ns: int) -> str:
    if not (waiting := [each for each in rest if each.activity.kind == WAITING]):
        return ""
    who = (
        f"the other {len(rest):,}"
        if len(waiting) == len(rest) > 1
        else ranks_named(e.rank.rank for e in waiting).lower()
    )
    calls = " or ".join(list(dict.fromkeys(each.activity.words for each in waiting))[:3])
    have = "has" if len(waiting) == 1 else "have"
    return f"; {who} {have} waited {wait(silent_ns)} in {calls}" if silent_ns else f"; {who} waited in {calls}"


def _group(seen: list[_Seen]) -> RankGroup:
    rank, activity = seen[0]
    place = activity.place
    return {
        "ranks": [each.rank.rank for each in seen],
        "step": rank.steps if rank.steps >= 0 else None,
        "file": place.file if place else None,
        "line": place.line if place else None,
        "function": place.function if place else None,
        "activity": f"waits in {activity.words}" if activity.kind == WAITING else activity.words,
    }


def _stack_of(call: Collective) -> list[Frame]:
    return [Frame(call.file, call.line or 0, call.function or "", True)] if call.file else []


def ranks_named(ranks: Iterable[int]) -> str:
    """Name ranks, with runs of them as ranges."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = [each for run in runs for each in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run))]
    names = names if len(names) <= _RANKS_NAMED else [*names[:_RANKS_NAMED], "others"]
    listed = " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
    return f"{'Ranks' if sum(map(len, runs)) > 1 else 'Rank'} {listed}"


def headline(hang: Hang) -> str:
    """Put a verdict into one paragraph."""
    silence = f"no step has ended for {wait(hang['silent_ns'])}"
    if hang["state"] == "hang":
        return f"The job hangs{f': {silence}' if hang['silent_ns'] else ''}. {hang['diagnosis']}"
    return f"The job pauses: {silence}. {hang['diagnosis']}"
