"""The table, which GPU is which row, and `--peak`."""

import csv
import io
import json
import re

import pytest

from reading import made_traces
from stepscope.cli.main import main
from stepscope.contract.errors import StepscopeError
from stepscope.ingest.building import tables_of
from stepscope.peaks.override import parse
from stepscope.peaks.peak import PRECISIONS, Hardware, NoPeak
from stepscope.peaks.published import MODELS, published_peak, tensor_core_precisions
from stepscope.peaks.selection import peaks_of
from stepscope.store.database import Database
from support import ROOT, TRACES, needs_traces

H100 = {"name": "NVIDIA H100 80GB HBM3", "totalGlobalMem": 85018279936, "numSms": 132}
T4 = {"name": "Tesla T4", "totalGlobalMem": 15835660288, "numSms": 40}
UNLISTED = {"name": "NVIDIA GeForce RTX 2080 Ti", "totalGlobalMem": 11554586624, "numSms": 68}


def gpu(name, mib=None, multiprocessors=None):
    return Hardware("gpu", name, None, mib and mib << 20, multiprocessors)


def peaks(source, given=None, rank=None):
    return peaks_of(source, Database(tables_of(source), rank), given)


def trace(folder, listed, used=(0,), name="trace.json", **metadata):
    events = [made_traces.op("aten::mm", 0, 50), *(made_traces.kernel(10, 5, device=number) for number in used)]
    properties = [{"id": number, **device} for number, device in enumerate(listed)]
    return made_traces.write(folder / name, events, deviceProperties=properties, **metadata)


@pytest.mark.parametrize(
    ("key", "device"),
    [
        ("p100-sxm", gpu("Tesla P100-SXM2-16GB", 16276, 56)),
        ("p100-pcie-12gb", gpu("Tesla P100-PCIE-12GB")),
        ("v100-sxm", gpu("Tesla V100-SXM2-32GB", 32501, 80)),
        ("v100-pcie", gpu("Tesla V100-PCIE-16GB", 16160, 80)),
        ("v100s", gpu("Tesla V100S-PCIE-32GB", 32501, 80)),
        ("t4", gpu("Tesla T4", 14931, 40)),
        ("a100-sxm-40gb", gpu("A100-SXM4-40GB")),
        ("a100-sxm-80gb", gpu("NVIDIA A100-SXM4-80GB")),
        ("a100-sxm-40gb", gpu("NVIDIA A100-PG509-200", 40338, 108)),
        ("a100-pcie-40gb", gpu("NVIDIA A100-PCIE-40GB", 40338, 108)),
        ("a100-pcie-80gb", gpu("NVIDIA A100 80GB PCIe", 81050, 108)),
        ("a30", gpu("NVIDIA A30", 24060, 56)),
        ("a10", gpu("NVIDIA A10", 22516, 72)),
        ("a10g", gpu("NVIDIA A10G", 22516, 80)),
        ("l4", gpu("NVIDIA L4", 22478, 58)),
        ("l40s", gpu("NVIDIA L40S", 45372, 142)),
        ("rtx-4090", gpu("NVIDIA GeForce RTX 4090", 24210, 128)),
        ("h100-sxm", gpu("NVIDIA H100 80GB HBM3")),
        ("h100-pcie", gpu("NVIDIA H100 PCIe", 81008, 114)),
        ("h100-nvl", gpu("NVIDIA H100 NVL", 95331, 132)),
        ("h200-sxm", gpu("NVIDIA H200", 143156, 132)),
        ("h200-nvl", gpu("NVIDIA H200 NVL", 143156, 132)),
        ("b200", gpu("NVIDIA B200", 182631, 148)),
        ("mi250", gpu("AMD Instinct MI250X/MI250", 65520, 104)),
        ("mi250x", gpu("AMD Instinct MI250X / MI250", 65520, 110)),
        ("mi300a", gpu("AMD Instinct MI300A", 96000, 228)),
        ("mi300x", gpu("AMD Instinct MI300X VF", 196048, 304)),
        ("a800-sxm-40gb", gpu("NVIDIA A800-SXM4-40GB")),
        ("a800-sxm-80gb", gpu("NVIDIA A800-SXM4-80GB", 81050, 108)),
        ("a800-pcie-40gb", gpu("NVIDIA A800 40GB Active", 40338, 108)),
        ("a800-pcie-80gb", gpu("NVIDIA A800 80GB PCIe", 81050, 108)),
        ("a800-pcie-80gb", gpu("NVIDIA A800 80GB PCIe LC")),
        ("a40", gpu("NVIDIA A40", 45416, 84)),
        ("rtx-a6000", gpu("NVIDIA RTX A6000", 48676, 84)),
        ("l40", gpu("NVIDIA L40", 45372, 142)),
        ("rtx-3090", gpu("NVIDIA GeForce RTX 3090", 24259, 82)),
        ("rtx-5090", gpu("NVIDIA GeForce RTX 5090", 32109, 170)),
        ("gh200-96gb", gpu("NVIDIA GH200 480GB", 96768, 132)),
        ("gh200-96gb", gpu("NVIDIA GH200 120GB")),
        ("gh200-144gb", gpu("NVIDIA GH200 144G HBM3e", 146000, 132)),
        ("h800-sxm", gpu("NVIDIA H800", 81559, 132)),
        ("h800-pcie", gpu("NVIDIA H800 PCIe", 81008, 114)),
        ("h20", gpu("NVIDIA H20", 97285, 78)),
        ("h20-3e", gpu("NVIDIA H20-3e", 143156, 78)),
        ("gb200", gpu("NVIDIA GB200", 189471, 152)),
        ("b300", gpu("NVIDIA B300 SXM6 AC", 275040, 148)),
        ("b300", gpu("NVIDIA B300 SXM6 PC")),
        ("gb300", gpu("NVIDIA GB300", 284208, 152)),
        ("mi325x", gpu("AMD Instinct MI325X", 262128, 304)),
        ("mi325x", gpu("AMD Instinct Mi325X VF")),
        ("mi350x", gpu("AMD Instinct MI350X")),
        ("mi350x", gpu("AMD Instinct MI350X VF", 294480, 256)),
        ("mi355x", gpu("AMD Instinct MI355X", 294896, 256)),
        ("mi355x", gpu("AMD Instinct MI355X VF")),
        ("mi355x", gpu("AMD Instinct MI355 OAM")),
    ],
)
def test_a_gpu_is_recognised(key, device):
    assert published_peak(device) == MODELS[key].peak


def test_a_name_alone_tells_near_names_apart():
    keys = ["h20", "h20-3e", "b200", "gb200", "gb300", "l4", "l40", "l40s", "a10", "a10g", "a40", "rtx-a6000"]
    assert [published_peak(gpu(f"NVIDIA {key.upper()}")) for key in keys] == [MODELS[key].peak for key in keys]


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H20 NVL16",
        "NVIDIA H800 NVL",
        "NVIDIA GB10",
        "NVIDIA GB300 WS",
        "NVIDIA L20",
        "NVIDIA L40-48Q",
        "NVIDIA A40-48Q",
        "NVIDIA RTX A400",
        "NVIDIA RTX A4000",
        "NVIDIA RTX 6000 Ada Generation",
        "Quadro RTX 6000",
        "NVIDIA GeForce RTX 3090 Ti",
        "NVIDIA GeForce RTX 5090 D",
        "NVIDIA GeForce RTX 5090 D v2",
        "NVIDIA GeForce RTX 5090 Laptop GPU",
        "AMD Instinct MI350P",
    ],
)
def test_a_relative_of_a_listed_gpu_is_unknown(name):
    with pytest.raises(NoPeak, match="not in the table"):
        published_peak(gpu(name))


@pytest.mark.parametrize(
    ("device", "reason", "likely"),
    [
        (gpu("AMD Radeon Graphics", 65520, 104), "does not name", ("mi210", "mi250")),
        (gpu("AMD Radeon Graphics"), "does not name", ()),
        (gpu(None, 196592, 304), "does not name", ("mi300x",)),
        (gpu("NVIDIA H100"), "which variant", ("h100-sxm", "h100-pcie", "h100-nvl")),
        (gpu("NVIDIA H100", 95331, 132), "which variant", ("h100-nvl",)),
        (gpu("AMD Instinct MI250X/MI250"), "variants differ", ("mi250", "mi250x")),
        (gpu("NVIDIA A100-PG509-200"), "variants differ", ("a100-sxm-40gb", "a100-sxm-80gb")),
        (gpu("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 19968, 42), "slice", ()),
        (gpu("NVIDIA A100-SXM4-40GB", 19968, 42), "whole device", ()),
        (gpu("AMD Instinct MI300X", 196592, 38), "whole device", ()),
        (gpu("AMD Instinct MI355X", 294896, 32), "whole device", ()),
        (gpu("NVIDIA GB300", 252 << 10, 152), "whole device", ()),
        (gpu("NVIDIA H800", 95331, 132), "whole device", ()),
        (gpu("NVIDIA GH200 480GB", 146000, 132), "whole device", ()),
        (gpu("NVIDIA GH200"), "which variant", ("gh200-96gb", "gh200-144gb")),
        (gpu("AMD Radeon Graphics", 294896, 256), "does not name", ("mi350x", "mi355x")),
        (gpu("NVIDIA A10-4Q"), "not in the table", ()),
        (gpu("NVIDIA RTX A1000"), "not in the table", ()),
        (gpu("NVIDIA T400"), "not in the table", ()),
        (gpu("Tesla V100-SXM3-32GB", 32501, 80), "not in the table", ()),
        (gpu("NVIDIA GeForce RTX 4090 Laptop GPU"), "not in the table", ()),
        (gpu("NVIDIA GeForce RTX 4090 D"), "not in the table", ()),
    ],
)
def test_a_doubtful_gpu_has_no_peak(device, reason, likely):
    with pytest.raises(NoPeak, match=reason) as failure:
        published_peak(device)
    assert failure.value.choices == likely


@pytest.mark.parametrize(
    ("keys", "megahertz", "fp32_a_clock", "fp16_a_clock"),
    [
        ("p100-sxm", 1480, 128, 256),
        ("p100-pcie-16gb p100-pcie-12gb", 1300, 128, 256),
        ("v100-sxm", 1530, 128, 1024),
        ("v100-pcie", 1380, 128, 1024),
        ("v100s", 1597, 128, 1024),
        ("t4", 1590, 128, 1024),
        ("a100-sxm-40gb a100-sxm-80gb a100-pcie-40gb a100-pcie-80gb", 1410, 128, 2048),
        ("a800-sxm-40gb a800-sxm-80gb a800-pcie-40gb a800-pcie-80gb", 1410, 128, 2048),
        ("a30", 1440, 128, 2048),
        ("a10", 1695, 256, 1024),
        ("a10g", 1710, 256, 512),
        ("a40", 1740, 256, 1024),
        ("rtx-a6000", 1800, 256, 1024),
        ("l4", 2040, 256, 1024),
        ("l40", 2490, 256, 512),
        ("l40s", 2520, 256, 1024),
        ("rtx-3090", 1695, 256, 512),
        ("rtx-4090", 2520, 256, 512),
        ("rtx-5090", 2407, 256, 512),
        ("mi210 mi250 mi250x", 1700, 256, 1024),
        ("mi300a mi300x mi325x", 2100, 256, 2048),
        ("mi350x", 2200, 256, 4096),
        ("mi355x", 2400, 256, 4096),
    ],
)
def test_rates_are_units_times_clock(keys, megahertz, fp32_a_clock, fp16_a_clock):
    """A figure with sparsity, or for both dies, would be twice this. Hopper and Blackwell have two clocks."""
    for model in map(MODELS.get, keys.split()):
        clocks = model.multiprocessors * megahertz * 1e6
        expected = (clocks * fp32_a_clock, clocks * fp16_a_clock)
        assert (model.peak.flops["fp32"], model.peak.flops["fp16"]) == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize(
    ("keys", "fp64", "fp32", "bf16", "fp4", "int8"),
    [
        ("gh200-96gb gh200-144gb", 67, 67, 989, None, 1979),
        ("h800-sxm", 1, 67, 989, None, 1979),
        ("h800-pcie", 0.8, 51, 756, None, 1513),
        ("h20 h20-3e", 1, 39.5, 148, None, 296),
        ("gb200", 40, 80, 2500, 10000, 5000),
        ("b300", 1.2, 75, 2250, 14000, 153.5),
        ("gb300", 1.3, 80, 2500, 15000, 165),
        ("rtx-5090", 1.64, 104.8, 209.5, 1676, 838),
    ],
)
def test_rates_that_no_one_clock_gives(keys, fp64, fp32, bf16, fp4, int8):
    for model in map(MODELS.get, keys.split()):
        assert [*map(model.teraflops.get, ("fp64", "fp32", "bf16", "fp4", "int8"))] == [fp64, fp32, bf16, fp4, int8]


@pytest.mark.parametrize(
    ("key", "fp32_units"),
    [
        ("t4", 64),
        *((key, 128) for key in ("a10", "a40", "rtx-a6000", "l4", "l40", "l40s", "rtx-3090", "rtx-4090", "rtx-5090")),
    ],
)
def test_a_graphics_chip_does_fp64_on_two_ordinary_units_a_multiprocessor(key, fp32_units):
    peak = MODELS[key].peak
    assert peak.flops["fp64"] == pytest.approx(peak.flops["fp32"] * 2 / fp32_units, rel=0.005)
    taken = tensor_core_precisions(peak)
    assert (taken["fp64"], taken["fp16"]) == (False, True)


def test_each_halving_of_the_width_doubles_a_tensor_cores_rate():
    with_more_fp4 = {("b300", "fp4"), ("gb300", "fp4"), ("rtx-5090", "fp4")}
    for model in MODELS.values():
        assert set(model.teraflops) <= set(PRECISIONS)
        for precision, factor in {"tf32": 0.5, "bf16": 1, "fp8": 2, "fp4": 4}.items():
            if (rate := model.teraflops.get(precision)) and (model.key, precision) not in with_more_fp4:
                assert rate == pytest.approx(factor * model.teraflops["fp16"], rel=0.025), (model.key, precision)


@needs_traces
@pytest.mark.parametrize(
    ("name", "device", "key"),
    [
        ("hta-event-sync.json.gz", 0, "a100-sxm-40gb"),
        ("tl-h100-bert.json.gz", 0, "h100-sxm"),
        ("tl-compile-triton.json.gz", 2, "mi300x"),
        ("tl-mi210-gpu-only.json.gz", 1, "mi210"),
    ],
)
def test_public_traces(name, device, key):
    found = peaks(TRACES / "kineto" / name)
    assert (found.of, found.warnings) == ({(0, device): MODELS[key].peak}, [])


def test_a_run_recorded_on_a_gpu():
    assert peaks(ROOT / "tests" / "fixtures" / "demo-on-h200").of == {(0, 0): MODELS["h200-sxm"].peak}


def test_only_devices_that_worked_have_a_peak_and_each_its_own(tmp_path):
    found = peaks(trace(tmp_path, [H100, UNLISTED, T4], used=(0, 2)))
    assert (found.of, found.warnings) == ({(0, 0): MODELS["h100-sxm"].peak, (0, 2): MODELS["t4"].peak}, [])
    assert (found.of[0, 0].flops["bf16"], found.of[0, 0].bandwidth) == (989e12, 3.35e12)


def test_a_number_outside_the_list_is_resolved_only_among_equals(tmp_path):
    assert peaks(trace(tmp_path, [T4, T4], used=(9,))).of == {(0, 9): MODELS["t4"].peak}
    mixed = peaks(trace(tmp_path, [T4, H100], used=(9,), name="mixed.json"))
    assert not mixed.of and "matches none" in mixed.warnings[0]["message"]


def test_multiprocessors_are_read_from_the_trace(tmp_path):
    both = {"name": "AMD Instinct MI250X/MI250", "totalGlobalMem": 68702699520}
    found = peaks(trace(tmp_path, [both | {"numSms": 110}, both | {"numSms": 104}], used=(0, 1)))
    assert [peak.flops["bf16"] for peak in found.of.values()] == [191.5e12, 181e12]


@pytest.mark.parametrize(
    ("listed", "used", "reason"),
    [([UNLISTED], (0,), "2080 Ti: it is not in the table"), ([], (0,), "does not describe"), ([H100], (), "machine")],
)
def test_ranks_without_a_peak_share_one_warning_that_names_the_flag(listed, used, reason, tmp_path):
    for rank in range(2):
        trace(tmp_path, listed, used, f"{rank}.json", distributedInfo={"rank": rank})
    found = peaks(tmp_path)
    (warning,) = found.warnings
    assert (found.of, warning["code"], warning["count"]) == ({}, "unknown_peak", 2)
    assert reason in warning["message"] and "--peak" in warning["message"]
    given = peaks(tmp_path, "t4", rank=1)
    assert (given.of, given.warnings) == ({(1, 0 if used else None): MODELS["t4"].peak}, [])


def test_figures_amend_the_device_or_stand_alone(tmp_path):
    source = trace(tmp_path, [H100, UNLISTED], used=(0, 1))
    found = peaks(source, "bf16=700T")
    amended, alone = found.of.values()
    assert amended.flops == {**MODELS["h100-sxm"].peak.flops, "bf16": 700e12} and amended.bandwidth == 3.35e12
    assert (alone.flops, alone.bandwidth) == ({"bf16": 700e12}, None)
    assert (amended.source, alone.source, found.warnings) == ("given", "given", [])
    keyed = peaks(source, "T4, bandwidth=250G").of[0, 0]
    assert (keyed.name, keyed.flops["fp16"], keyed.bandwidth) == ("T4, amended", 65e12, 250e9)


@pytest.mark.parametrize("text", ["2.25P", "2250T", "2250 TFLOP/s", "2250tflops", "2.25e15", "2250000G"])
def test_ways_to_write_a_rate(text):
    assert parse(f"bf16={text}").figures == {"bf16": 2.25e15}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a device; use local, figures such as .* h100-sxm"),
        ("tpu\nv5", "not a device"),
        ("h100", "use h100-sxm or h100-pcie or h100-nvl"),
        ("gh200", "use gh200-96gb or gh200-144gb"),
        ("mi300", "use mi300a or mi300x"),
        ("t4,l4", "both t4 and l4"),
        ("half=1T", "no figure 'half'; use fp64, .* bandwidth"),
        ("bf16=1T,bf16=2T", "twice"),
        *((f"bf16={rate}", "as in bf16=989T") for rate in ("989", "0T", "-1T", "nan", "inf", "1e999", "", "989e12T")),
        (989e12, "expected text"),
    ],
)
def test_bad_text_is_refused_in_one_line(text, message):
    with pytest.raises(StepscopeError, match=f"^--peak: .*{message}") as failure:
        parse(text)
    assert "\n" not in str(failure.value)


def test_the_command_lists_the_table(capsys):
    def printed(*flags):
        assert main(["peaks", *flags]) == 0
        return capsys.readouterr().out

    rows = {row["key"]: row for row in json.loads(printed("--format", "json"))["rows"]}
    assert list(rows) == [row["key"] for row in csv.DictReader(io.StringIO(printed("--format", "csv")))] == [*MODELS]
    assert (rows["t4"]["fp16"], rows["t4"]["bf16"], rows["t4"]["bandwidth"]) == (65e12, None, 300e9)
    assert re.search(r"^h100-pcie +51 +51 +378 +756 +756 +1513 +- +1513 +2000$", printed(), re.MULTILINE)
    assert main(["peaks", "--threads", "2"]) == main(["peaks", "--measure", "--threads", "0"]) == 2
