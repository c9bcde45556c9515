"""Finds a GPU in the table. The whole name must match, since a near name is usually a different device."""

import re

from stepscope.peaks.hardware import Hardware, NoPeak
from stepscope.peaks.peak import Peak
from stepscope.peaks.table import MODELS, Model

_BRAND = re.compile(r"^((nvidia|tesla|geforce|amd|radeon|instinct) )+")
# Error correction and the driver take up to a tenth of the nominal capacity.
_MEMORY_SHARE = (0.87, 1.05)
# A tenth of a large memory would let a DGX Station's slower GB300 pass for a rack's.
_MOST_RESERVED_GIB = 16


def published(gpu: Hardware) -> Peak:
    """Raises `NoPeak` unless exactly one row fits all that is known of the GPU."""
    name = _BRAND.sub("", re.sub(r"[\s_-]+", " ", (gpu.name or "").lower()).strip())
    if "mig" in name.split():
        raise NoPeak("it is a slice of a GPU")
    named = [model for model in MODELS.values() if re.fullmatch(model.reported_as, name)]
    fitting = [model for model in named if _fits(model, gpu) and _has_named_capacity(model, name)]
    if len(fitting) == 1:
        return fitting[0].peak
    if fitting:
        raise NoPeak("its variants differ", *(model.key for model in fitting))
    if named:
        raise NoPeak("its memory or multiprocessors are not those of the whole device")
    family = [model for model in MODELS.values() if model.key.partition("-")[0] == name]
    if family:
        raise NoPeak("its name does not say which variant", *(model.key for model in family if _fits(model, gpu)))
    if name in ("", "graphics") or name.endswith(" device"):
        is_described = gpu.multiprocessors and gpu.memory_bytes
        alike = [model.key for model in MODELS.values() if is_described and _fits(model, gpu)]
        raise NoPeak("the capture does not name its model", *alike)
    raise NoPeak("it is not in the table")


def _fits(model: Model, gpu: Hardware) -> bool:
    if gpu.multiprocessors and gpu.multiprocessors != model.multiprocessors:
        return False
    if not gpu.memory_bytes or not model.memory_gib:
        return True
    least, most = _MEMORY_SHARE
    gib = gpu.memory_bytes / (1 << 30)
    return any(max(least * size, size - _MOST_RESERVED_GIB) <= gib <= most * size for size in model.memory_gib)


def _has_named_capacity(model: Model, name: str) -> bool:
    if name.startswith("gh200"):  # the 480 GB or 120 GB of its name belong to the CPU
        return True
    return all(int(size) in model.memory_gib for size in re.findall(r"(\d+)gb", name))
