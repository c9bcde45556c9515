"""How near to the roofline healthy operators come, which is what a fixed one can be expected to reach."""

from stepscope.costs.cost import MATRIX_FAMILIES
from stepscope.diagnose.pieces import Operation

_OF_PEAK_FLOPS = {"matmul": 0.6, "convolution": 0.45}
_OF_OTHER_FLOPS = 0.3
_OF_BANDWIDTH = 0.6


def is_matrix_work(operation: Operation) -> bool:
    return operation.family in MATRIX_FAMILIES


def usual_ns(operation: Operation, faster: float = 1, smaller: float = 1) -> float | None:
    """In a type that is so many times faster and smaller. None without a formula or a peak."""
    if operation.compute_ns is None or operation.memory_ns is None:
        return None
    computing = operation.compute_ns / faster / _OF_PEAK_FLOPS.get(operation.family or "", _OF_OTHER_FLOPS)
    return max(computing, operation.memory_ns / smaller / _OF_BANDWIDTH)
