"""Whether a replayed kernel can be the one that an operator launched, going by their names."""

import re
from functools import lru_cache

from stepscope.costs import kernel_names
from stepscope.costs.cost import Family
from stepscope.costs.evaluation import formula_for
from stepscope.ingest.recording import DeviceKind

CONTRADICTS, UNKNOWN, CONFIRMS = -1, 0, 1

# Drivers replay some copies and fills as kernels of their own.
_REPLAYED_AS = {
    DeviceKind.COPY: re.compile(r"memcpy\d+(_post)?$|MEMORY_COPY_|__amd_rocclr_copyBuffer"),
    DeviceKind.MEMSET: re.compile(r"memset\d+$|__amd_rocclr_fillBuffer"),
}
_GENERATED = re.compile(r"triton_(?:poi|red|per|tem|for)_")
_WITHOUT_PRODUCTS = (Family.POINTWISE, Family.COPY, Family.REDUCTION, Family.NORMALISATION)
_WORD = re.compile(r"[a-z]{3,}")
_SAYS_NOTHING = {"native", "forward", "backward", "out", "with", "and", "kernel", "cuda", "impl"}


def kind_in_disguise(kernel: str) -> DeviceKind:
    return next((kind for kind, pattern in _REPLAYED_AS.items() if pattern.match(kernel)), DeviceKind.KERNEL)


@lru_cache(1 << 14)
def evidence(launched: int, named: str | None, operator: str | None, replayed: int, name: str) -> int:
    """`launched` and `replayed` are kinds of device work, and `named` is the kernel that the launch call names."""
    if launched != replayed:
        return CONTRADICTS
    if launched != DeviceKind.KERNEL:
        return CONFIRMS
    if named:
        return CONFIRMS if named == name else CONTRADICTS
    if not operator:
        return UNKNOWN
    if _GENERATED.match(operator):  # torch.compile names the operator after its kernel
        return CONFIRMS if name.startswith(operator) else CONTRADICTS
    if formula := formula_for(operator):
        is_product = kernel_names.multiplies_matrices(name) and kernel_names.uses_tensor_cores(name) is not None
        if is_product and formula.family.is_matrix_work:
            return CONFIRMS
        if _GENERATED.match(name) or (is_product and formula.family in _WITHOUT_PRODUCTS):
            return CONTRADICTS
        if formula.family is Family.MATMUL and "at::native::" in name and "elementwise_kernel" in name:
            return CONTRADICTS
    words = set(_WORD.findall(operator.rpartition("::")[2].lower())) - _SAYS_NOTHING
    return CONFIRMS if any(word in name.lower() for word in words) else UNKNOWN
