"""The columns of `prof`, and what a kernel shows in each."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from stepscope.compat.pyprof.kernel_lines import KernelLine, KernelWork
from stepscope.costs.kernel_names import multiplies_matrices, uses_tensor_cores
from stepscope.costs.model import Family

UNKNOWN, NONE = "na", "-"
_ADDITIONS = ("add", "add_", "__add__", "__iadd__")


class _Column(NamedTuple):
    header: str
    width: int  # with `-w`, where the columns that have none share what is left
    is_number: bool = False


COLUMNS = {
    "idx": _Column("Idx", 7, is_number=True),
    "seq": _Column("SeqId", 7),
    "altseq": _Column("AltSeqId", 7),
    "tid": _Column("TId", 12, is_number=True),
    "layer": _Column("Layer", 10),
    "trace": _Column("Trace", 25),
    "dir": _Column("Direction", 5),
    "sub": _Column("Sub", 3, is_number=True),
    "mod": _Column("Module", 15),
    "op": _Column("Op", 15),
    "kernel": _Column("Kernel", 0),
    "params": _Column("Params", 0),
    "sil": _Column("Sil(ns)", 10, is_number=True),
    "tc": _Column("TC", 2),
    "device": _Column("Device", 3, is_number=True),
    "stream": _Column("Stream", 3, is_number=True),
    "grid": _Column("Grid", 12),
    "block": _Column("Block", 12),
    "flops": _Column("FLOPs", 12, is_number=True),
    "bytes": _Column("Bytes", 12, is_number=True),
    "rank": _Column("Rank", 4, is_number=True),
}
Cells = dict[str, str | int | None]


class _Cause(NamedTuple):
    """The call that a kernel is shown under."""

    module: str
    operator: str
    layers: list[str]
    frames: list[str]
    is_marked: bool


def rows_of(kernels: Iterable[KernelLine], last_frame_only: bool) -> Iterator[Cells]:
    forward: dict[tuple[int | None, int], _Cause] = {}
    for index, kernel in enumerate(kernels, 1):
        module, operator = (next(iter(names), "") or UNKNOWN for names in (kernel.modules, kernel.operators))
        cause = _Cause(module, operator, kernel.layers, kernel.frames, bool(kernel.call_markers))
        if kernel.direction == "fprop":
            # `parse` has already named the backward of what has no marker.
            if cause.is_marked or kernel.rank is None:
                forward |= {(kernel.rank, number): cause for number in kernel.sequences + kernel.other_sequences}
            cause = cause._replace(operator="bias") if _adds_a_bias(kernel) else cause
        elif kernel.sequences and not cause.is_marked:
            cause = forward.get((kernel.rank, kernel.sequences[0]), cause)
        work = kernel.work or KernelWork(None, None, None, None)
        frames = [frame.rpartition("/")[2] for frame in cause.frames[-1:]] if last_frame_only else cause.frames
        yield {
            "idx": index,
            "seq": _listed(kernel.sequences) or NONE,
            "altseq": _listed(kernel.other_sequences) or NONE,
            "tid": kernel.tid,
            "layer": ":".join(cause.layers) or NONE,
            "trace": _listed(frames) or NONE,
            "dir": kernel.direction,
            "sub": kernel.sub,
            "mod": cause.module,
            "op": cause.operator,
            "kernel": kernel.short_name.replace(" ", "_"),
            "params": work.params or "na=na,",
            "sil": kernel.duration_ns,
            "tc": _tensor_cores(kernel.name, work.family, cause),
            "device": kernel.device,
            "stream": kernel.stream,
            "grid": _listed(kernel.grid) or None,
            "block": _listed(kernel.block) or None,
            "flops": work.flops,
            "bytes": work.bytes,
            "rank": kernel.rank,
        }


def _listed(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _adds_a_bias(kernel: KernelLine) -> bool:
    if kernel.operators[:1] != ["linear"] or multiplies_matrices(kernel.name):
        return False
    # `addmm` may first copy the bias into its result.
    return kernel.operators[-1] in _ADDITIONS or (
        kernel.operators[-1] in ("addmm", "linear") and "elementwise" in kernel.name
    )


def _tensor_cores(name: str, family: Family | None, cause: _Cause) -> str:
    uses = uses_tensor_cores(name)
    if uses is not None and multiplies_matrices(name):
        return str(int(uses))
    if family is None:
        return NONE if cause.is_marked or (uses is False and cause.module != UNKNOWN) else UNKNOWN
    return UNKNOWN if uses is None and (family.is_matrix_work or family in (Family.FUSED, Family.USER)) else NONE
