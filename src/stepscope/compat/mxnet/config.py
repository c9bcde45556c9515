"""The settings of `set_config` and of the environment."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from stepscope.capture.api.session import warn
from stepscope.capture.windows.settings import Trace
from stepscope.capture.windows.window import Collectors
from stepscope.compat.mxnet.base import MXNetError

PROCESSES = ("worker", "server")

_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
_API_BIT, _MEMORY_BIT, _OPERATOR_BITS = 4, 8, 3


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
    """MXNet passes every value as text, so `1` and `"true"` both mean True."""
    types = {field.name: field.type for field in fields(Config)}
    if unknown := sorted(settings.keys() - types.keys()):
        raise MXNetError(f"set_config has no setting {unknown[0]!r}; it has {', '.join(types)}")
    config = Config(**{key: _parsed(key, str(value), types[key]) for key, value in settings.items()})
    if config.profile_process not in PROCESSES:
        raise MXNetError(f"profile_process is 'worker' or 'server', not {config.profile_process!r}")
    if config.continuous_dump and not 0 < config.dump_period < math.inf:
        raise MXNetError(f"dump_period is a positive number of seconds, not {config.dump_period}")
    return config


def config_of_environment() -> Config:
    if (mode := number_in_environment("MXNET_PROFILER_MODE")) is None:
        return Config()
    operators = mode == 0 or bool(mode & _OPERATOR_BITS)  # MXNet's manual gives 0 for symbolic operators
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
        return _TRUTHS[text.strip().lower()] if kind is bool else float(text) if kind is float else text
    except (KeyError, ValueError):
        raise MXNetError(f"{key} is {'True or False' if kind is bool else 'a number'}, not {text!r}") from None


@dataclass
class SavedWindow:
    """One window, and what is needed to read its trace."""

    config: Config
    shift_ns: int
    # Only its own thread can close a window, and not in backward. These are the pauses and resumptions it outlived.
    switches: list[int] = field(default_factory=list)
