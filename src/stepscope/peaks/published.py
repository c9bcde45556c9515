"""The table of GPUs' published peaks without sparsity, and the finding of a GPU in it.

Only AMD's MI250 and MI300X figures were read in the vendor's own document. The rest were read in secondary sources that
repeat the data sheets. A test also works out `fp32` and `fp16` from the number of units and the boost clock, for all
but Hopper and the Blackwell GPUs of data centres. The A800, H800 and H20 are the least certain, since no data sheet of
theirs was read, even in quotation.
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
    source: str  # names in `SOURCES`, separated by commas

    @property
    def peak(self) -> Peak:
        flops: dict[str, float] = {
            name: float(round(self.teraflops[name] * 1e12)) for name in PRECISIONS if name in self.teraflops
        }
        return Peak(self.name, "published", flops, self.bandwidth_gb * 1e9)


def _rates(*, half: float, **others: float) -> dict[str, float]:
    return {"fp16": half, "bf16": half, **others}


# These are TFLOP/s. `REMARKS` explains the figures that differ from those that are often quoted.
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
_RTX_3090 = _rates(fp64=0.556, fp32=35.6, tf32=35.6, half=71.2, int8=284)
_RTX_4090 = _rates(fp64=1.29, fp32=82.6, tf32=82.6, half=165.2, fp8=330.3, int8=660.6)
_RTX_5090 = _rates(fp64=1.64, fp32=104.8, tf32=104.8, half=209.5, fp8=419, fp4=1676, int8=838)
_HOPPER_SXM = _rates(fp64=67, fp32=67, tf32=494.5, half=989, fp8=1979, int8=1979)
_HOPPER_PCIE = _rates(fp64=51, fp32=51, tf32=378, half=756, fp8=1513, int8=1513)
_HOPPER_NVL = _rates(fp64=60, fp32=60, tf32=417.5, half=835.5, fp8=1670.5, int8=1670.5)
_H800_SXM = _HOPPER_SXM | {"fp64": 1}
_H800_PCIE = _HOPPER_PCIE | {"fp64": 0.8}
_H20 = _rates(fp64=1, fp32=39.5, tf32=74, half=148, fp8=296, int8=296)
_B200 = _rates(fp64=37, fp32=75, tf32=1100, half=2250, fp8=4500, fp4=9000, int8=4500)
_GB200 = _rates(fp64=40, fp32=80, tf32=1250, half=2500, fp8=5000, fp4=10000, int8=5000)
_B300 = _B200 | {"fp64": 1.2, "fp4": 14000, "int8": 153.5}
_GB300 = _GB200 | {"fp64": 1.3, "fp4": 15000, "int8": 165}
_MI250_DIE = _rates(fp64=45.3, fp32=45.3, half=181, int8=181)
_MI250X_DIE = _rates(fp64=47.9, fp32=47.9, half=191.5, int8=191.5)
_MI300A = _rates(fp64=122.6, fp32=122.6, tf32=490.3, half=980.6, fp8=1961.2, int8=1961.2)
_MI300X = _rates(fp64=163.4, fp32=163.4, tf32=653.7, half=1307.4, fp8=2614.9, int8=2614.9)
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

REMARKS = (
    "`fp32` is the rate without Tensor Cores, and `tf32` the rate with them. On AMD's GPUs, `fp32` is the packed or "
    "matrix rate.",
    "`fp64` is the rate of the matrix units where there are any, since that is what a product reaches. Vector code "
    "gets half of it on the A30, A100, A800, H100, H200, GH200 and AMD's MI200 and MI300 series.",
    "The rates of the RTX 3090, 4090 and 5090 are with fp32 accumulation, which is torch's default. With fp16 "
    "accumulation, `fp16` and `fp8` double. The RTX 5090's `fp4` is not slowed by fp32 accumulation.",
    "An A800 has the rates of the A100 of the same form. An H800 has those of the H100, except in `fp64`.",
    'The size in a GH200\'s key is its GPU\'s memory. The names "GH200 480GB" and "GH200 120GB" give the CPU\'s '
    "memory, and both are `gh200-96gb`.",
    "The H20's `fp32` is often given as 44, which its cores cannot reach at their highest clock.",
    "`b200` is the GPU of the HGX board, with 180 GB. Some sources round its bandwidth to 8 TB/s.",
    "`gb200` and `gb300` are one GPU of a superchip, which has two.",
    "The B300 and GB300 have about a thirtieth of the `fp64` and `int8` of the B200 and GB200. Some tables miss that "
    "for `int8`.",
    "An MI250 or MI250X appears as two devices, so its row is for one die and has half of AMD's figures. An MI210 is "
    "one such die.",
    "The MI350X and MI355X have no TF32 units.",
)

SOURCES = {
    "ROCm": (
        "AMD's [ROCm documentation](https://github.com/ROCm/ROCm), `docs/conceptual/gpu-arch/mi250.md` and `mi300.md`"
    ),
    "PyTorch": "`torch/_inductor/analysis/device_info.py` in torch 2.13, which cites AMD's data sheets",
    "xformers": (
        "[xformers](https://github.com/facebookresearch/xformers), `xformers/profiler/device_limits.py`, with its "
        "bandwidths taken as powers of ten"
    ),
    "Composer": "[Composer](https://github.com/mosaicml/composer), `composer/callbacks/speed_monitor.py`",
    "Lightning": (
        "[PyTorch Lightning](https://github.com/Lightning-AI/pytorch-lightning), "
        "`src/lightning/fabric/utilities/throughput.py`, for `fp32`, `tf32` and `int8`"
    ),
    "gpu-specs": "[gpu-specs](https://github.com/winston-zhang-orz/gpu-specs), `specs.md`",
    "Bekman": (
        "Stas Bekman's [Machine Learning Engineering](https://github.com/stas00/ml-engineering), "
        "`compute/accelerator/README.md`"
    ),
    "torchtitan": "[torchtitan](https://github.com/pytorch/torchtitan), `get_peak_flops`, for `bf16`",
    "aiconfigurator": (
        "[aiconfigurator](https://github.com/ai-dynamo/aiconfigurator), the files in `systems`, which cite NVIDIA's "
        "data sheets, for the rates from `bf16` to `int8`"
    ),
    "gpumap": "[gpumap](https://github.com/lamonoai/gpumap), `nvidia/GPU.md`",
    "Verda": (
        "[Its description of the GB300 NVL72](https://verda.com/blog/gb300-nvl72-architecture), for `fp32`, `tf32` "
        "and the bandwidth"
    ),
    "Tom's Hardware": (
        "[Its report of the PCIe P100](https://www.tomshardware.com/news/nvidia-tesla-p100-pcie-gpu,32119.html), for "
        "the rates. It gives 720 and 540 GB/s; the table has the 732 and 549 of a quotation of the data sheet"
    ),
    "Baseten": (
        "[NVIDIA A10 vs A10G](https://www.baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference/), for the "
        "bandwidth"
    ),
    "quotations": (
        "NVIDIA's tables as several public repositories quote them: appendix A of the Ada and RTX Blackwell white "
        "papers, and the H100, H200, GH200, Blackwell and Blackwell Ultra specifications. Figures with sparsity were "
        "halved. AMD's MI325X, MI350X and MI355X data sheets were read in the same way"
    ),
    "comparisons": "Tables in public repositories that set GPUs side by side and name no data sheet",
    "arithmetic": (
        "The number of units times the clock. The A30's `fp32` is from 56 SMs at 1.44 GHz, the RTX 3090's `fp16` from "
        "82 SMs at 1.695 GHz, and the H20's `fp32` from 78 SMs at 1.98 GHz. The MI250X has ROCm's rates per clock for "
        "110 CUs at 1.7 GHz, and twice its `fp16` is Bekman's 383. The `fp64` of the T4, L40S and RTX 3090 is from "
        "the two units in each SM that NVIDIA's white papers describe. The A10G has 80 SMs at 1.71 GHz, which no "
        "source that was read confirms, though [gpu_benchmark](https://github.com/mag-/gpu_benchmark) measured 69.7 "
        "TFLOP/s on one"
    ),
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

    The whole name that the driver reports must be one that the row is known by. NVIDIA lists its names in the README of
    its [kernel modules](https://github.com/NVIDIA/open-gpu-kernel-modules). A V100 in a DGX Station counts as SXM, as
    does an A100 named `PG509`.

    The size of the memory and the number of multiprocessors must fit the row too, where the source has them. They tell
    a 40 GB A100 from an 80 GB one, and an MI250 from an MI250X, which ROCm names alike.

    These get no published peak, since a near match would be wrong without anyone noticing:

    - A generic or empty name, such as "AMD Radeon Graphics" or a bare "H100". The warning names the rows that would
      fit.
    - A MIG slice, a virtual GPU or a partition of an AMD Instinct.
    - A relative of a listed device: V100 SXM3, H800 NVL, H20 NVL16, MI350P, RTX 6000 Ada, RTX 3090 Ti, or the D or
      Laptop version of an RTX 4090 or 5090.
    - A variant under a listed name, such as the GB300 of a DGX Station, whose 252 GB are slower than a rack's 279 GB.
    - A device whose number matches no entry in the source's list of devices, unless all the entries are alike.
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
