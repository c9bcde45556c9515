"""Works out what to record from the arguments of every version of torch's profilers."""

from collections.abc import Iterable, Mapping

import torch
from torch.profiler import ProfilerActivity, supported_activities

from stepscope.capture.api.session import warn

Requested = Iterable[ProfilerActivity | Mapping[ProfilerActivity, Iterable[str]]]
Filters = dict[ProfilerActivity, set[str]]

CPU, CUDA = ProfilerActivity.CPU, ProfilerActivity.CUDA
_DEVICES = {name.lower(): activity for name, activity in ProfilerActivity.__members__.items() if activity != CPU}


def parse(requested: Requested | None) -> tuple[set[ProfilerActivity], Filters]:
    """Return the activities and their filters. None and an empty list mean all that this machine supports."""
    listed: list[ProfilerActivity] = []
    filters: Filters = {}
    for entry in requested or ():
        if isinstance(entry, Mapping):
            listed += entry
            filters |= {activity: set(kinds) for activity, kinds in entry.items()}
        else:
            listed.append(entry)
    for activity in listed:
        if not isinstance(activity, ProfilerActivity):
            raise TypeError(f"an activity is a ProfilerActivity, such as ProfilerActivity.CPU, not {activity!r}")
        if listed.count(activity) > 1:
            raise ValueError(f"{activity} is specified more than once")
    return set(listed) or set(filter(_is_available, _supported())), filters


def choose(
    activities: set[ProfilerActivity], use_cpu: bool, use_cuda: bool | None, use_device: str | None
) -> set[ProfilerActivity]:
    """Apply the older switches, and leave out with a warning what cannot be recorded here."""
    chosen = set(activities)
    if use_cuda is False:
        chosen.discard(CUDA)
    if device := "cuda" if use_cuda else use_device:
        if activity := _activity_of(device):
            chosen = (chosen & {CPU}) | {activity}
        elif device != "cpu":
            warn(f"{device!r} is not a device that torch can profile, and is ignored.")
    if not use_cpu:
        chosen.discard(CPU)
    missing = {activity for activity in chosen if not _is_available(activity)}
    if missing:
        names = " and ".join(sorted(activity.name for activity in missing))
        warn(f"{names} is not available, so {'it is left out' if chosen - missing else 'the CPU is recorded instead'}.")
    elif not chosen:
        warn("The arguments leave no activity to profile, so the CPU is recorded.")
    return chosen - missing or {CPU}


def device_name(activities: set[ProfilerActivity]) -> str | None:
    """Name the kind of device among the activities. torch profiles only one kind at a time."""
    if CUDA in activities:
        return "cuda"
    name = next((name for name, activity in _DEVICES.items() if activity in activities), None)
    return _out_of_tree_backend() if name == "privateuse1" else name


def _activity_of(device: str) -> ProfilerActivity | None:
    return _DEVICES.get(device) or (ProfilerActivity.PrivateUse1 if device == _out_of_tree_backend() else None)


def _out_of_tree_backend() -> str:
    return torch.device("privateuseone").type


def _supported() -> set[ProfilerActivity]:
    return set(supported_activities())  # type: ignore[no-untyped-call]


def _is_available(activity: ProfilerActivity) -> bool:
    return activity in _supported() and (activity != CUDA or torch.cuda.is_available())
