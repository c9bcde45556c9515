"""Reads what a kernel's name tells about it. Libraries promise nothing here, so an unfamiliar name tells nothing."""

import re
from functools import lru_cache

# NVIDIA's instruction shapes and library families, then AMD's matrix cores.
_NVIDIA_MATRIX = re.compile(
    r"[hsidc]884|[hsic]1688|16816|16832|i8816|i8832|[hiwd]mma|gmma|umma|tcgen05|tensorop|tensor\d+x\d+x\d+|^nvjet_|"
    r"xmma_(?!.*ffma)\w*(?:f16|tf32|i8|e4m3|e5m2)|warpgroupsize|cutlass3x|flash_(?:fwd|bwd)_(?:kernel|splitkv_kernel|dq_dk_dv)|"
    r"FlashAttn(?:Fwd|Bwd)Sm|fmha_cutlass[FB]_(?:b?f16|f32\w*sm[89])|fmhaSm\d|cudnn_generated\w*sdpa|^bmm_\w*sm100"
)
_AMD_MATRIX = re.compile(r"^Cijk_.*_MI\d|xdl|mfma|^igemm_\w+_gtcx|ck_tile.*Fmha|^(?:attn_fwd|bwd_kernel_d(?:k_dv|q))$")
_PLAIN_MATRIX = re.compile(
    r"simt|ffma|[sdhc]gemm|[sh]cudnn|gemv|gemmk1|gemmSN|dot_kernel|[dw]grad\w*_(?:engine|alg)|conv_depthwise|naive_conv|"
    r"^Cijk_\w+_MT"
)
_NOT_MATRIX = re.compile(
    r"at::native::|_ZN2at6native|elementwise_kernel|reduce_kernel|Reduce_kernel|splitKreduce|ReduceSplitK|[nr]ccl|"
    r"n[ch]{2}wToN|nhwcToN|[tT]ranspose|compute\w*Offsets|winograd\w*(?:Data|Filter|Output|Delta)|fft\dd|im2col|"
    r"cudnn::bn_|BatchNorm|[sS]oft[mM]ax|multi_tensor_apply|cub::|^triton_(?:poi|red|per|for)_|SubTensorOp|scal_kernel|"
    r"^_?(?:combined_)?routing|^_?topk|^_sum_bitmatrix|^_?finalize(?:Kernel|_matmul)|^quantize_with|^moe_(?:align|sum)|"
    r"^count_and_sort|act_and_mul|_quant_kernel|^prepare_varlen"
)
_ELEMENT_TYPES = {
    "bfloat16": re.compile(r"bf16|[bB][fF]loat16|^nvjet_(?:sm\d+_)?t|^Cijk_\w{9}_BB"),
    "float16": re.compile(r"(?<!b)fp?16|\bHalf\b|__half|half_t|h884|h1688|h16816|hgemm|hcudnn|^nvjet_(?:sm\d+_)?h"),
    "float64": re.compile(r"\bdouble\b|dgemm|d884|f64"),
}
_SINGLE = re.compile(r"\bfloat\b|sgemm|scudnn|tf32|f32f32|s1688")
_NARROWER = re.compile(r"e4m3|e5m2|e2m1|[fF]loat8|fp8|int8|i8i8|direct_copy|copy_kernel")
_TF32_ON_AMD = re.compile(r"xf32|_MX_")
_BETWEEN_DEVICES = re.compile(r"HtoD|DtoH|PtoP|Host_?To_?Device|Device_?To_?Host", re.IGNORECASE)
_ANONYMOUS = "(anonymous namespace)::"
_INNERMOST_TEMPLATE = re.compile(r"<[^<>]*>")
_CUTLASS = re.compile(r"cutlass\w*::Kernel\d?<(cutlass\w+)>")


@lru_cache(1 << 12)
def uses_tensor_cores(name: str) -> bool | None:
    if _NOT_MATRIX.search(short_name(name)):
        return False
    if _NVIDIA_MATRIX.search(name) or _AMD_MATRIX.search(name):
        return True
    return False if _PLAIN_MATRIX.search(name) or _NOT_MATRIX.search(name) else None


def multiplies_matrices(name: str) -> bool:
    """Tell a product from the transposes, reductions and fills that a library launches around it."""
    used = uses_tensor_cores(name)
    return used is not False or bool(_PLAIN_MATRIX.search(name) and not _NOT_MATRIX.search(short_name(name)))


def rounds_to_tf32(name: str) -> bool:
    """Say whether a kernel that is given float32 computes in TF32. Only AMD's matrix cores can keep the full type."""
    return bool(uses_tensor_cores(name) and (not _AMD_MATRIX.search(name) or _TF32_ON_AMD.search(name)))


def crosses_devices(name: str) -> bool:
    return name.startswith(("Mem", "Copy", "MEMORY_COPY")) and bool(_BETWEEN_DEVICES.search(name))


def element_type(name: str) -> str | None:
    """Return the floating type that a kernel works on. One for 16-bit data also names float32, in which it sums."""
    found = [dtype for dtype, pattern in _ELEMENT_TYPES.items() if pattern.search(name)]
    if _NARROWER.search(name) or len(found) > 1:
        return None
    if found:
        return found[0]
    return "float32" if _SINGLE.search(name) else None


@lru_cache(1 << 12)
def short_name(name: str) -> str:
    """Strip a kernel's name of its return type, namespaces, template arguments and parameters."""
    if named_by_its_template := _CUTLASS.search(name):
        return named_by_its_template[1]
    bare = name.replace(_ANONYMOUS, "")
    while (shorter := _INNERMOST_TEMPLATE.sub("", bare)) != bare:
        bare = shorter
    words = re.split(r"[<(]", bare)[0].split()
    return words[-1].rpartition("::")[2] if words and ("(" in name or "::" in name) else name
