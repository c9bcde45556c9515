"""Parses the text of `--peak`. The rest of this text is a part of docs/reference/peaks.md.

`--peak` names a device, gives figures, or does both. In Python it is the argument `peak`. It applies to every device of
the source.

- `h100-sxm` takes that row of [the table](#published-peaks). [`stepscope peaks`](commands.md#peaks) lists the keys too.
- `bf16=989T,bandwidth=3.35T` puts these figures in place of the device's own. If the device has none, they stand alone.
- `h100-sxm,bf16=800T` takes the row and replaces one figure.
- `local` takes this machine's CPU, or its first visible GPU if the source has work on a device. It is measured once and
  then cached.

A figure is either `bandwidth` in bytes a second, or one of the table's precisions in FLOPs a second. The suffixes `M`,
`G`, `T` and `P` are powers of ten.
"""

import math
import re
from typing import NamedTuple

from stepscope.contract.errors import StepscopeError
from stepscope.peaks.peak import PRECISIONS, Peak
from stepscope.peaks.published import MODELS

LOCAL = "local"
_EXAMPLE = "bf16=989T,bandwidth=3.35T"

_FIGURES = (*PRECISIONS, "bandwidth")
_EXPONENTS = {"": 0, "m": 6, "g": 9, "t": 12, "p": 15}
_NUMBER = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d+)?) ?([mgtp]?)(?:b/s|(?:fl)?op/?s)?")
# A rate outside these bounds has lost its suffix, or has one too many.
_LEAST, _MOST = 1e6, 1e20


class Override(NamedTuple):
    """`device` is a key of the table, `local`, or None for the device that the capture names."""

    device: str | None
    figures: dict[str, float]

    def amend(self, peak: Peak | None) -> Peak | None:
        if not self.figures:
            return peak
        figures = ({**peak.flops, "bandwidth": peak.bandwidth} if peak else {}) | self.figures
        flops: dict[str, float] = {name: rate for name in PRECISIONS if (rate := figures.get(name))}
        return Peak(f"{peak.name}, amended" if peak else "given figures", "given", flops, figures.get("bandwidth"))


def parse(text: str | None) -> Override:
    if text is None:
        return Override(None, {})
    if not isinstance(text, str):
        raise StepscopeError(f"--peak: expected text such as 'h100-sxm' or {_EXAMPLE!r}, not {text!r}")
    device, figures = None, dict[str, float]()
    for part in (part.strip().lower() for part in text.split(",")):
        name, is_figure, value = (piece.strip() for piece in part.partition("="))
        if not is_figure:
            named = _device(name)
            if device:
                raise StepscopeError(f"--peak: names both {device} and {named}; name one device")
            device = named
        elif name not in _FIGURES:
            raise StepscopeError(f"--peak: there is no figure {name!r}; use {', '.join(_FIGURES)}")
        elif name in figures:
            raise StepscopeError(f"--peak: {name} is given twice")
        else:
            figures[name] = _rate(name, value)
    return Override(device, figures)


def _device(name: str) -> str:
    key = re.sub(r"[\s_]+", "-", name)
    if key == LOCAL or key in MODELS:
        return key
    if variants := [each for each in MODELS if each.startswith(f"{key}-") or each in (f"{key}a", f"{key}x")]:
        raise StepscopeError(f"--peak: {name!r} does not say which variant; use {' or '.join(variants)}")
    raise StepscopeError(
        f"--peak: {name!r} is not a device; use {LOCAL}, figures such as {_EXAMPLE}, or one of {', '.join(MODELS)}"
    )


def _rate(name: str, value: str) -> float:
    found = _NUMBER.fullmatch(value)
    rate = float(found[1]) * 10 ** _EXPONENTS[found[2]] if found else math.nan
    if not _LEAST <= rate <= _MOST:
        unit, example = ("bytes", "3.35T") if name == "bandwidth" else ("FLOPs", "989T")
        raise StepscopeError(
            f"--peak: {value!r} is not a likely {name}; give {unit} a second with M, G, T or P, as in {name}={example}"
        )
    return float(round(rate))
