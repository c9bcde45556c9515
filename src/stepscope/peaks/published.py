"""The table of GPUs' published peaks without sparsity, and the finding of a GPU in it.

docs/peaks.md says where each row was read.
"""

import re
from typing import NamedTuple

from stepscope.peaks.peak import PRECISIONS, Hardware, NoPeak, Peak


class GpuModel(NamedTuple):
    key: str
    name: str
    reported_as: str  # a pattern for the driver's whole name, in lower case, less the brand, with spaces for dashes
    multiprocessors: int
    memory_gib: tuple[int, ...]  # empty where it varies
    bandwidth_gb: float
    teraflops: dict[str, float]
    source: str

    @property
    def peak(self) -> Peak:
        flops: dict[str, float] = {
            name: float(round(self.teraflops[name] * 1e12)) for name in PRECISIONS if name in self.teraflops
        }
        return Peak(self.name, "published", flops, self.bandwidth_gb * 1e9)


def _rates(*, half: float, **others: float) -> dict[str, float]:
    return {"fp16": half, "bf16": half, **others}


# fp64 is the rate of the matrix units where there are any, since that is what a product reaches.
_P100_SXM = {"fp64": 5.3, "fp32": 10.6, "fp16": 21.2}
_P100_PCIE = {"fp64": 4.7, "fp32": 9.3, "fp16": 18.7}
_V100_SXM = {"fp64": 7.8, "fp32": 15.7, "fp16": 125}
_V100_PCIE = {"fp64": 7.0, "fp32": 14, "fp16": 112}
_V100S = {"fp64": 8.2, "fp32": 16.4, "fp16": 130}
_T4 = {"fp64": 0.254, "fp32": 8.1, "fp16": 65, "int8": 130}
_A100 = _rates(fp64=19.5, fp32=19.5, tf32=156, half=312, int8=624)
_A30 = _rates(fp64=10.3, fp32=10.3, tf32=82, half=165, int8=330)
_A10 = _rates(fp64=0.488, fp32=31.2, tf32=62.5, half=125, int8=250)
_A10G = _rates(fp32=35, tf32=35, half=70, int8=140)
_A40 = _rates(fp64=0.585, fp32=37.4, tf32=74.8, half=149.7, int8=299.3)
_RTX_A6000 = _rates(fp64=0.605, fp32=38.7, tf32=77.4, half=154.8, int8=309.7)
_L4 = _rates(fp64=0.473, fp32=30.3, tf32=60, half=121, fp8=242, int8=242)
_L40 = _rates(fp64=1.41, fp32=90.5, tf32=90.5, half=181, fp8=362, int8=362)
_L40S = _rates(fp64=1.43, fp32=91.6, tf32=183, half=362, fp8=733, int8=733)
# These are the rates with fp32 accumulation, which torch uses and which halves a GeForce's speed.
_RTX_3090 = _rates(fp64=0.556, fp32=35.6, tf32=35.6, half=71.2, int8=284)
_RTX_4090 = _rates(fp64=1.29, fp32=82.6, tf32=82.6, half=165.2, fp8=330.3, int8=660.6)
_RTX_5090 = _rates(fp64=1.64, fp32=104.8, tf32=104.8, half=209.5, fp8=419, fp4=1676, int8=838)
_HOPPER_SXM = _rates(fp64=67, fp32=67, tf32=494.5, half=989, fp8=1979, int8=1979)
_HOPPER_PCIE = _rates(fp64=51, fp32=51, tf32=378, half=756, fp8=1513, int8=1513)
_HOPPER_NVL = _rates(fp64=60, fp32=60, tf32=417.5, half=835.5, fp8=1670.5, int8=1670.5)
_H800_SXM = _HOPPER_SXM | {"fp64": 1}
_H800_PCIE = _HOPPER_PCIE | {"fp64": 0.8}
# The 44 often quoted for fp32 is more than its cores can do at their highest clock.
_H20 = _rates(fp64=1, fp32=39.5, tf32=74, half=148, fp8=296, int8=296)
_B200 = _rates(fp64=37, fp32=75, tf32=1100, half=2250, fp8=4500, fp4=9000, int8=4500)
_GB200 = _rates(fp64=40, fp32=80, tf32=1250, half=2500, fp8=5000, fp4=10000, int8=5000)
# Blackwell Ultra gives up most of its fp64 and int8 for more fp4.
_B300 = _B200 | {"fp64": 1.2, "fp4": 14000, "int8": 153.5}
_GB300 = _GB200 | {"fp64": 1.3, "fp4": 15000, "int8": 165}
# Each of an MI250's two dies is a device of its own, and an MI210 is one such die.
_MI250_DIE = _rates(fp64=45.3, fp32=45.3, half=181, int8=181)
_MI250X_DIE = _rates(fp64=47.9, fp32=47.9, half=191.5, int8=191.5)
_MI300A = _rates(fp64=122.6, fp32=122.6, tf32=490.3, half=980.6, fp8=1961.2, int8=1961.2)
_MI300X = _rates(fp64=163.4, fp32=163.4, tf32=653.7, half=1307.4, fp8=2614.9, int8=2614.9)
# These two have no TF32 units.
_MI350X = _rates(fp64=72.1, fp32=144.2, half=2309.6, fp8=4614, fp4=9227.5, int8=4614)
_MI355X = _rates(fp64=78.6, fp32=157.3, half=2516.6, fp8=5033.2, fp4=10066.3, int8=5033.2)

_A100_SXM = r"a100 (sxm4( \d+gb)?|pg509 2\d0)"
_A100_PCIE = r"a100 (pcie( \d+gb)?|\d+gb pcie)"
_MI250_OR_X = "mi250x ?/ ?mi250"  # ROCm gives both this one name.

MODELS = {
    model.key: model
    for model in (
        GpuModel("p100-sxm", "P100 SXM", "p100 sxm2( 16gb)?", 56, (16,), 732, _P100_SXM, "xformers"),
        GpuModel("p100-pcie-16gb", "P100 PCIe 16 GB", "p100 pcie 16gb", 56, (16,), 732, _P100_PCIE, "Tom's Hardware"),
        GpuModel("p100-pcie-12gb", "P100 PCIe 12 GB", "p100 pcie 12gb", 56, (12,), 549, _P100_PCIE, "Tom's Hardware"),
        GpuModel("v100-sxm", "V100 SXM", r"v100 (sxm2|dgxs)( \d+gb)?", 80, (16, 32), 900, _V100_SXM, "gpu-specs"),
        GpuModel("v100-pcie", "V100 PCIe", r"v100 pcie( \d+gb)?", 80, (16, 32), 900, _V100_PCIE, "Composer, gpu-specs"),
        GpuModel("v100s", "V100S PCIe", "v100s( pcie)?( 32gb)?", 80, (32,), 1134, _V100S, "gpu-specs"),
        GpuModel("t4", "T4", "t4", 40, (16,), 300, _T4, "xformers, arithmetic"),
        GpuModel("a100-sxm-40gb", "A100 SXM 40 GB", _A100_SXM, 108, (40,), 1555, _A100, "gpu-specs"),
        GpuModel("a100-sxm-80gb", "A100 SXM 80 GB", _A100_SXM, 108, (80,), 2039, _A100, "gpu-specs"),
        GpuModel("a100-pcie-40gb", "A100 PCIe 40 GB", _A100_PCIE, 108, (40,), 1555, _A100, "gpu-specs"),
        GpuModel("a100-pcie-80gb", "A100 PCIe 80 GB", _A100_PCIE, 108, (80,), 1935, _A100, "gpu-specs"),
        GpuModel("a800-sxm-40gb", "A800 SXM 40 GB", "a800 sxm4 40gb", 108, (40,), 1555, _A100, "comparisons"),
        GpuModel("a800-sxm-80gb", "A800 SXM 80 GB", "a800 sxm4 80gb", 108, (80,), 2039, _A100, "comparisons"),
        GpuModel("a800-pcie-40gb", "A800 40 GB Active", "a800 40gb active", 108, (40,), 1555, _A100, "gpumap"),
        GpuModel("a800-pcie-80gb", "A800 PCIe 80 GB", "a800 80gb pcie( lc)?", 108, (80,), 1935, _A100, "comparisons"),
        GpuModel("a30", "A30", "a30", 56, (24,), 933, _A30, "xformers, arithmetic"),
        GpuModel("a10", "A10", "a10", 72, (24,), 600, _A10, "gpu-specs, Composer, gpumap"),
        GpuModel("a10g", "A10G", "a10g", 80, (24,), 600, _A10G, "arithmetic, Baseten"),
        GpuModel("a40", "A40", "a40", 84, (48,), 696, _A40, "Lightning, gpumap"),
        GpuModel("rtx-a6000", "RTX A6000", "rtx a6000", 84, (48,), 768, _RTX_A6000, "gpumap, torchtitan"),
        GpuModel("l4", "L4", "l4", 58, (24,), 300, _L4, "gpu-specs, gpumap"),
        GpuModel("l40", "L40", "l40", 142, (48,), 864, _L40, "Lightning, gpumap"),
        GpuModel("l40s", "L40S", "l40s", 142, (48,), 864, _L40S, "gpu-specs, arithmetic"),
        GpuModel("rtx-3090", "RTX 3090", "rtx 3090", 82, (24,), 936, _RTX_3090, "Lightning, comparisons, arithmetic"),
        GpuModel("rtx-4090", "RTX 4090", "rtx 4090", 128, (24,), 1008, _RTX_4090, "quotations, Lightning, gpumap"),
        GpuModel("rtx-5090", "RTX 5090", "rtx 5090", 170, (32,), 1792, _RTX_5090, "quotations, gpumap"),
        GpuModel(
            "h100-sxm", "H100 SXM", "h100 (80gb hbm3|sxm5 80gb)", 132, (80,), 3350, _HOPPER_SXM, "Bekman, Composer"
        ),
        GpuModel("h100-pcie", "H100 PCIe", "h100 pcie", 114, (80,), 2000, _HOPPER_PCIE, "Bekman, Composer"),
        GpuModel("h100-nvl", "H100 NVL", "h100 nvl", 132, (94,), 3900, _HOPPER_NVL, "quotations"),
        GpuModel("h200-sxm", "H200 SXM", "h200", 132, (141,), 4800, _HOPPER_SXM, "Bekman, Composer"),
        GpuModel("h200-nvl", "H200 NVL", "h200 nvl", 132, (141,), 4800, _HOPPER_NVL, "quotations"),
        GpuModel("gh200-96gb", "GH200 96 GB", "gh200 (120|480)gb", 132, (96,), 4000, _HOPPER_SXM, "quotations, Bekman"),
        GpuModel("gh200-144gb", "GH200 144 GB", "gh200 144g hbm3e", 132, (144,), 4900, _HOPPER_SXM, "quotations"),
        GpuModel("h800-sxm", "H800 SXM", "h800", 132, (80,), 3350, _H800_SXM, "comparisons"),
        GpuModel("h800-pcie", "H800 PCIe", "h800 pcie", 114, (80,), 2000, _H800_PCIE, "comparisons"),
        GpuModel("h20", "H20", "h20", 78, (96,), 4000, _H20, "comparisons, torchtitan, arithmetic"),
        GpuModel("h20-3e", "H20-3e", "h20 3e", 78, (141,), 4800, _H20, "comparisons, arithmetic"),
        GpuModel("b200", "B200", "b200", 148, (180,), 7700, _B200, "quotations, Bekman"),
        GpuModel("gb200", "GB200, one GPU", "gb200", 152, (186,), 8000, _GB200, "aiconfigurator, Bekman, quotations"),
        GpuModel("b300", "B300", "b300 sxm6 [ap]c", 148, (270,), 7700, _B300, "aiconfigurator, Verda, quotations"),
        GpuModel("gb300", "GB300, one GPU", "gb300", 152, (279,), 8000, _GB300, "aiconfigurator, Verda, quotations"),
        GpuModel("mi210", "MI210", "mi210", 104, (64,), 1600, _MI250_DIE, "PyTorch"),
        GpuModel("mi250", "MI250, one die", f"mi250|{_MI250_OR_X}", 104, (64,), 1600, _MI250_DIE, "ROCm"),
        GpuModel(
            "mi250x", "MI250X, one die", f"mi250x|{_MI250_OR_X}", 110, (64,), 1600, _MI250X_DIE, "ROCm, arithmetic"
        ),
        GpuModel("mi300a", "MI300A", "mi300a", 228, (), 5300, _MI300A, "PyTorch"),
        GpuModel("mi300x", "MI300X", "mi300x( vf| oam)?", 304, (192,), 5300, _MI300X, "ROCm"),
        GpuModel("mi325x", "MI325X", "mi325x( vf)?", 304, (256,), 6000, _MI300X, "Bekman, quotations"),
        GpuModel("mi350x", "MI350X", "mi350x( vf)?", 256, (288,), 8000, _MI350X, "PyTorch, quotations"),
        GpuModel("mi355x", "MI355X", "mi355x( vf)?|mi355 oam", 256, (288,), 8000, _MI355X, "quotations, Bekman"),
    )
}

# These rates in the table are those of ordinary cores, as that of fp32 always is.
_WITHOUT_TENSOR_CORES = {
    "p100": ("fp64", "fp16"),
    **dict.fromkeys(("v100", "v100s", "t4", "a10", "a40", "l4", "l40", "l40s", "rtx"), ("fp64",)),
}


_BRAND = re.compile(r"^((nvidia|tesla|geforce|amd|radeon|instinct) )+")
# Error correction and the driver take up to a tenth of the nominal capacity.
_MEMORY_SHARE = (0.87, 1.05)
# A tenth of a large memory would let a DGX Station's slower GB300 pass for a rack's.
_MOST_RESERVED_GIB = 16


def published_peak(gpu: Hardware) -> Peak:
    """Look a GPU up, and raise `NoPeak` unless exactly one row fits all that is known of it.

    The whole name must match, since a near name is usually a different device.
    """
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


def tensor_core_precisions(peak: Peak) -> dict[str, bool]:
    """Say whether a device's Tensor Cores take each precision, as far as that is known."""
    model = next((each for each in MODELS.values() if each.name == peak.name.removesuffix(", amended")), None)
    if not model:  # Whatever has TF32 takes the 16-bit types too.
        return dict.fromkeys(("fp32", "tf32", "fp16", "bf16") if "tf32" in peak.flops else (), True)
    taken = model.teraflops.keys() - set(_WITHOUT_TENSOR_CORES.get(model.key.partition("-")[0], ()))
    return {precision: precision in taken for precision in PRECISIONS} | {"fp32": "tf32" in taken}


def _fits(model: GpuModel, gpu: Hardware) -> bool:
    if gpu.multiprocessors and gpu.multiprocessors != model.multiprocessors:
        return False
    if not gpu.memory_bytes or not model.memory_gib:
        return True
    least, most = _MEMORY_SHARE
    gib = gpu.memory_bytes / (1 << 30)
    return any(max(least * size, size - _MOST_RESERVED_GIB) <= gib <= most * size for size in model.memory_gib)


def _has_named_capacity(model: GpuModel, name: str) -> bool:
    if name.startswith("gh200"):  # The 480 GB or 120 GB of its name belong to the CPU.
        return True
    return all(int(size) in model.memory_gib for size in re.findall(r"(\d+)gb", name))
