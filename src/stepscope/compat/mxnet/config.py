"""The settings of `set_config` and of the environment."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from stepscope.capture.api.session import warn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collectors
from stepscope.compat.mxnet.base import MXNetError

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_OPERATOR_BITS, _API_BIT, _MEMORY_BIT = 0b0011, 0b0100, 0b1000  # These make up MXNET_PROFILER_MODE.


@dataclass(frozen=True)
class Config:
    filename: str = "profile.json"
    profile_all: bool = False
    profile_symbolic: bool = True
    profile_imperative: bool = True
    profile_memory: bool = True
    profile_api: bool = True
    continuous_dump: bool = True
    dump_period: float = 1.0
    aggregate_stats: bool = False
    profile_process: str = "worker"
    gpu_memory_profile_filename_prefix: str = "gpu_memory_profile"

    @property
    def wants_operators(self) -> bool:
        return self.profile_all or self.profile_symbolic or self.profile_imperative

    @property
    def wants_memory(self) -> bool:
        return self.profile_all or self.profile_memory

    @property
    def wants_api(self) -> bool:
        return self.profile_all or self.profile_api

    @property
    def collectors(self) -> Collectors:
        return (Trace(memory=self.wants_memory),) if self.wants_operators or self.wants_memory else ()


def config_of(settings: Mapping[str, object]) -> Config:
    """Parse the arguments of `set_config`. MXNet passes each as text, so `1` and `"true"` both mean True."""
    types = {field.name: field.type for field in fields(Config)}
    if unknown := sorted(settings.keys() - types.keys()):
        raise MXNetError(f"set_config has no setting {unknown[0]!r}; it has {', '.join(types)}")
    config = Config(**{key: _parsed(key, str(value), types[key]) for key, value in settings.items()})
    if config.profile_process not in ("worker", "server"):
        raise MXNetError(f"profile_process is 'worker' or 'server', not {config.profile_process!r}")
    if config.continuous_dump and not 0 < config.dump_period < math.inf:
        raise MXNetError(f"dump_period is a positive number of seconds, not {config.dump_period}")
    return config


def config_of_environment() -> Config:
    if (mode := number_in_environment("MXNET_PROFILER_MODE")) is None:
        return Config()
    operators = mode == 0 or bool(mode & _OPERATOR_BITS)  # MXNet's manual gives 0 for symbolic operators.
    return Config(
        profile_symbolic=operators,
        profile_imperative=operators,
        profile_api=bool(mode & _API_BIT),
        profile_memory=bool(mode & _MEMORY_BIT),
    )


def number_in_environment(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    if text and not text.isdecimal():
        warn(f"{variable} should be a whole number, not {text!r}, and is ignored.")
    return int(text) if text.isdecimal() else None


def _parsed(key: str, text: str, kind: object) -> Any:
    try:
        if kind is bool:
            return _TRUTHS[text.strip().lower()]
        return float(text) if kind is float else text
    except (KeyError, ValueError):
        raise MXNetError(f"{key} is {'True or False' if kind is bool else 'a number'}, not {text!r}") from None


class SavedWindow(NamedTuple):
    """The settings and times that are needed to read one window's trace."""

    config: Config
    shift_ns: int  # This turns the trace's wall-clock times into those of our clock.
    # Only its own thread can close a window, and not in backward, so a window can outlive pauses and resumptions.
    # These are their times.
    switches: list[int]
