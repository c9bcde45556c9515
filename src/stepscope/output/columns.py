"""The title and unit of each figure of operators, modules and kernels, for both the terminal and the report."""

from typing import Literal, NamedTuple

# These can be selected in the report, so a cell with such a unit is a link.
Selectable = Literal["line", "module", "class", "operator", "kernel", "step", "rank"]
# `detail` is shown only when its row is opened or selected. `bytes` is a size, and `traffic` is quoted as peaks are.
Unit = Selectable | Literal[
    "text", "code", "detail", "phase", "category", "yes",
    "ns", "bytes", "traffic", "count", "rate", "flops", "flops/s", "bytes/s", "share", "ratio", "+ns", "+bytes",
]  # fmt: skip


class ColumnSpec(NamedTuple):
    """How one key of a table's rows is shown."""

    key: str
    title: str
    unit: Unit
    help: str = ""
    has_bar: bool = False
    short_title: str = ""  # The terminal has this in place of `title`, if it is given.


# Each figure below can be found here by its key, so that the terminal can show the one that `--sort` names.
FIGURES: dict[str, ColumnSpec] = {}


def _figure(key: str, title: str, unit: Unit, help: str = "", has_bar: bool = False, short: str = "") -> ColumnSpec:
    FIGURES[key] = ColumnSpec(key, title, unit, help, has_bar, short)
    return FIGURES[key]


_OWN = "Without the operators that it calls"

INDEX = _figure("index", "#", "count")
CALLS = _figure("calls", "Calls", "count")
TIME = _figure("duration_ns", "Time", "ns", has_bar=True)
MEAN = _figure("mean_ns", "Mean", "ns")
SHARE = _figure("share", "Share", "share")
SELF_CPU = _figure("self_cpu_ns", "Own CPU", "ns", _OWN, has_bar=True, short="Self CPU")
SELF_DEVICE = _figure("self_device_ns", "Own GPU", "ns", _OWN, has_bar=True, short="Self dev.")
TOTAL_CPU = _figure("total_cpu_ns", "Total CPU", "ns")
TOTAL_DEVICE = _figure("total_device_ns", "Total GPU", "ns", short="Total dev.")
FORWARD_CPU = _figure("forward_ns", "Forward CPU", "ns", has_bar=True, short="Forward")
BACKWARD_CPU = _figure("backward_ns", "Backward CPU", "ns", has_bar=True, short="Backward")
FORWARD_DEVICE = _figure("forward_device_ns", "Forward GPU", "ns", has_bar=True, short="Dev. fwd")
BACKWARD_DEVICE = _figure("backward_device_ns", "Backward GPU", "ns", has_bar=True, short="Dev. bwd")
SELF_TIME = _figure("self_ns", "Own CPU", "ns", "Without the modules that it holds", short="Self")
FLOPS = _figure("flops", "FLOPs", "flops", "From formulas; a multiply-add is 2")
BYTES = _figure("bytes", "Bytes moved", "traffic", "Each input read once, and each result written once", short="Bytes")
FLOP_RATE = _figure("flops_per_second", "FLOP/s", "flops/s")
BYTE_RATE = _figure("bytes_per_second", "Bytes/s", "bytes/s")
BOUND = _figure("bound", "Bound by", "text", "Which of the device's limits this work would reach first", short="Bound")
EFFICIENCY = _figure("efficiency", "Of peak", "share", "The fastest possible time, as a share of the time rated")
LOST = _figure("lost_ns", "Lost", "ns", "The time rated, less the fastest possible")
RATED = _figure(
    "rated_ns",
    "Rated",
    "ns",
    "The time of the calls whose FLOPs or bytes are known. The next columns cover only those calls",
)
TENSOR_CORES = _figure("tensor_cores", "Tensor Cores", "yes", "As far as its name tells", short="TC")

RATES = (FLOP_RATE, BYTE_RATE, BOUND, RATED, EFFICIENCY, LOST)


def shapes_text(shapes: object) -> str:
    """Write the shapes of an operator's arguments as in "8x64, 64x10"."""
    if not isinstance(shapes, list):
        return ""
    if shapes and all(isinstance(size, int) for size in shapes):
        return "x".join(map(str, shapes))
    return ", ".join(text for shape in shapes if (text := shapes_text(shape)))
