"""What is alive at the peak of a plain `stepscope run`, against sizes worked by hand and torch's own total."""

import gc
import json
from collections import Counter
from itertools import accumulate

import pytest
import torch

import programs
import support
from memory.saved_tensors import needs_saved_tensors

FLOAT = 4
FIRST, SECOND = (256 * 512 + 512) * FLOAT, (512 * 128 + 128) * FLOAT  # the two layers' weights and biases
MODEL = "model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 128))"


def loop(model=MODEL, optimizer="SGD", batch=1024, forward="model(x)", steps=4, before=""):
    return f"""
import contextlib
from torch.utils.checkpoint import checkpoint
{model}
optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01)
x, y = torch.randn({batch}, 256), torch.randint(128, ({batch},))
{before}
for step in range({steps}):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy({forward}, y)  # forward
    loss.backward()
    optimizer.step()  # update
"""


def bytes_by(result, key, **only):
    sizes = Counter()
    for row in result["rows"]:
        if only.items() <= row.items():
            sizes[row[key]] += row["bytes"]
    return sizes


def torchs_peak(folder, body):
    """A profile that begins before the program has any tensor sees every block, so its running sum is exact."""
    gc.collect()
    threads = torch.get_num_threads()
    with torch.profiler.profile(profile_memory=True) as profile:
        exec(programs.PRELUDE + body, {})
    torch.set_num_threads(threads)
    profile.export_chrome_trace(str(folder / "oracle.json"))
    events = json.loads((folder / "oracle.json").read_text())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]")
    return max(accumulate(size for _, size in changes))


@pytest.fixture(scope="module")
def sgd(tmp_path_factory):
    return programs.record(tmp_path_factory.mktemp("sgd"), loop(steps=10, before="table = torch.zeros(1000)  # table"))


@needs_saved_tensors
def test_an_mlp_under_sgd_peaks_in_the_backward_of_its_relu(sgd):
    result, hidden = support.stepscope_json("memory", sgd.folder), 1024 * 512 * FLOAT
    assert bytes_by(result, "category") == {
        "parameters": FIRST + SECOND,
        "gradients": SECOND,  # the first layer's are still to come
        "activations": hidden + 2 * FLOAT,  # the ReLU's result, the loss, and the 1 that backward starts from
        "inputs": 1024 * 256 * FLOAT + 1024 * 8,
        "temporary": 2 * hidden,  # the gradients into and out of the ReLU
        "unknown": 1000 * FLOAT,
    }
    assert sum(row["bytes"] for row in result["rows"]) == result["peak_bytes"] == sum(result["categories"].values())
    assert (result["reached"]["phase"], result["reached"]["module"], result["reached"]["step"]) == ("backward", "1", 2)
    assert result["warnings"] == []


@needs_saved_tensors
def test_rows_name_the_module_the_line_and_the_variable(sgd):
    result = sgd.profile.memory()
    assert bytes_by(result, "module", category="parameters") == {"0": FIRST, "2": SECOND}
    assert bytes_by(result, "module", category="gradients") == {"2": SECOND}
    assert bytes_by(result, "module", category="activations")["1"] == 1024 * 512 * FLOAT
    placed = [row for row in result.rows if row["module"] is not None]
    assert {(row["file"], row["line"]) for row in placed} == {(str(sgd.script), sgd.line("forward"))}
    (stray,) = [row for row in result.rows if row["category"] == "unknown"]
    assert (stray["name"], stray["line"]) == ("table", sgd.line("table"))


def test_the_memory_window_leaves_no_mark_on_timing_or_stderr(sgd):
    ((recorded,),) = sgd.sql(
        "SELECT list(step ORDER BY step) FROM steps WHERE recorded > 0 AND NOT steady AND step > 0"
    )
    assert recorded in ([2, 5, 6, 7, 8, 9], [5, 6, 7, 8, 9, 10])  # it comes last where malloc gives pages back
    assert sgd.sql("SELECT DISTINCT step FROM events WHERE step NOT NULL ORDER BY 1") == [(5,), (6,), (7,)]
    assert sgd.programs_stderr == ""


def test_net_and_peak_bytes_of_operators_modules_and_annotations(sgd):
    def flows(by, key):
        rows = sgd.profile.memory(by=by).rows
        return {row[key]: (row["calls"], row["allocated_bytes"], row["net_bytes"], row["peak_bytes"]) for row in rows}

    hidden, out = 1024 * 512 * FLOAT, 1024 * 128 * FLOAT
    assert flows("operator", "name")["aten::linear"] == (2, hidden + out, hidden + out, hidden)
    assert flows("module", "module")[""] == (1, 2 * hidden + out, out + hidden, 2 * hidden)
    # torch's profiler never reports these frees, of blocks from before it started.
    assert flows("annotation", "name")["Optimizer.zero_grad#SGD.zero_grad"] == (1, 0, -FIRST - SECOND, 0)
    held = {row["module"]: row["at_peak_bytes"] for row in sgd.profile.memory(by="module").rows}
    assert held["0"] == FIRST and held[""] == held["0"] + held["1"] + held["2"]


def test_the_timeline_adds_up_and_holds_the_peak(sgd):
    result = sgd.profile.memory(by="time")
    parts = [f"{name}_bytes" for name in result.categories]
    assert all(sum(row[part] for part in parts) == row["allocated_bytes"] for row in result.rows)
    assert max(row["allocated_bytes"] for row in result.rows) == result.peak_bytes
    gradients = [row["gradients_bytes"] for row in result.rows]
    assert (gradients[0], min(gradients), gradients[-1]) == (FIRST + SECOND, 0, FIRST + SECOND)


def test_text_csv_and_the_summary(sgd):
    text = support.stepscope("memory", sgd.folder).stdout
    assert text.startswith("Peak: 8.01 MiB on the host, in backward of step 2")
    assert max(map(len, text.splitlines())) <= 80
    assert f"program.py:{sgd.line('forward')}" in text
    assert "In step 2, tensors reach 8.01 MiB on the host: temporary 50%, activations 25%" in sgd.process.stderr
    csv = support.stepscope("memory", sgd.folder, "--by", "category", "--format", "csv").stdout.splitlines()
    assert csv[:2] == ["category,bytes,blocks", f"temporary,{2 * 1024 * 512 * FLOAT},2"]
    refused = support.stepscope("memory", sgd.folder, "--device", "3")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert refused.stderr == "stepscope: no memory was recorded on device '3'; there is some on: cpu\n"


def test_adams_state_is_optimizer_and_its_scratch_is_temporary(tmp_path):
    body = loop(optimizer="Adam", batch=2)
    run = programs.record(tmp_path, body)
    result = run.profile.memory()
    sizes = result.categories
    assert sizes["parameters"] == sizes["gradients"] == FIRST + SECOND
    assert sizes["optimizer"] == 2 * (FIRST + SECOND) + 4 * FLOAT  # two moments, and a counter for each tensor
    assert sizes["temporary"] == pytest.approx(2 * 256 * 512 * FLOAT, abs=16)  # a root, and that divided by a scalar
    assert bytes_by(result, "line", category="temporary").keys() == {run.line("update")}
    assert result.peak_bytes == torchs_peak(tmp_path, body)


@needs_saved_tensors
def test_tied_weights_and_views_are_counted_once(tmp_path):
    model = """
head = nn.Linear(256, 256, bias=False)  # the older object, but the later in its model
model = nn.Sequential(nn.Linear(256, 256, bias=False), nn.ReLU(), head)
model[2].weight = model[0].weight
views = [model[0].weight.detach()[:10], model[0].weight.t()]
array = torch.zeros(5000).numpy().copy()
wrappers = torch.from_numpy(array), torch.from_numpy(array[100:200])
original = torch.zeros(700)
copies_on_write = [original._lazy_clone() for _ in range(3)]
sparse = torch.sparse_csr_tensor(torch.tensor([0, 2]), torch.tensor([0, 1]), torch.ones(2), (1, 9))
"""
    result, weight = programs.record(tmp_path, loop(model, "Adam", batch=2)).profile.memory(), 256 * 256 * FLOAT
    assert bytes_by(result, "module", category="parameters") == {"0": weight}
    assert bytes_by(result, "module", category="gradients") == {"0": weight}
    assert bytes_by(result, "module", category="optimizer") == {"0": 2 * weight + FLOAT}
    assert result.categories["unknown"] == (5000 + 700) * FLOAT + 2 * (8 + 8 + FLOAT)


@pytest.mark.slow
def test_autocast_keeps_half_size_activations_and_copies_of_the_weights(tmp_path):
    autocast = """
def low(x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x).float()
"""
    body = loop(forward="low(x)", before=autocast)
    run = programs.record(tmp_path, body)
    result = run.profile.memory()
    assert result.categories["parameters"] == FIRST + SECOND
    assert result.peak_bytes == torchs_peak(tmp_path, body)
    ((backward,),) = run.sql("SELECT min(start_ns) FROM phases WHERE step = 2 AND phase = 'backward'")
    saved = f"category = 'activations' AND start_ns < {backward} AND end_ns > {backward} AND path NOT NULL"
    # The first layer keeps its input, and the second its weight. The ReLU keeps its result.
    assert run.sql(f"SELECT path, sum(bytes) FROM blocks WHERE {saved} GROUP BY 1 ORDER BY 1") == [
        ("0", 1024 * 256 * 2),
        ("1", 1024 * 512 * 2),
        ("2", 512 * 128 * 2),
    ]


@pytest.mark.slow
def test_checkpointing_shows_the_smaller_peak(tmp_path):
    model = """
def block():
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.ReLU())))
model = nn.ModuleList(block() for _ in range(4))
def through(x, run):
    for each in model:
        x = run(each, x)
    return x
"""
    results, layer = {}, 1024 * 256 * FLOAT
    for name, run in (("plain", "each(x)"), ("saving", "checkpoint(each, x, use_reentrant=False)")):
        (folder := tmp_path / name).mkdir()
        body = loop(model, forward=f"through(x, lambda each, x: {run})")
        results[name] = programs.record(folder, body).profile.memory()
    assert results["saving"].peak_bytes == torchs_peak(tmp_path, body)

    def layers_held(result):
        return (
            sum(size for module, size in bytes_by(result, "module", category="activations").items() if module) / layer
        )

    assert layers_held(results["plain"]) == 16
    assert layers_held(results["saving"]) == 3 + 5  # three blocks' results, and the last block as its ReLU runs again
    assert results["saving"].peak_bytes < results["plain"].peak_bytes - 8 * layer
    assert results["saving"].reached["phase"] == "backward"


@pytest.mark.slow
def test_a_transformer_and_a_convolutional_network_leave_nearly_nothing_unknown(tmp_path):
    body = """
class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.pixels = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        self.words = nn.Embedding(500, 32)
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)
        self.head = nn.Linear(32, 500)
    def forward(self, batch):
        return self.head(self.layers(self.words(batch["words"]))) + self.pixels(batch["pixels"]).mean()
def main():
    model = Both()
    optimizer = torch.optim.AdamW(model.parameters())
    data = TensorDataset(torch.randint(500, (32, 24)), torch.randn(32, 3, 32, 32))
    for words, pixels in DataLoader(data, batch_size=8):
        loss = nn.functional.cross_entropy(model({"words": words, "pixels": pixels}).flatten(0, 1), words.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
main()
"""
    result = programs.record(tmp_path, body).profile.memory()
    assert result.peak_bytes == torchs_peak(tmp_path, body)
    assert result.categories["unknown"] == 0
    assert result.categories["inputs"] == (32 + 8) * (24 * 8 + 3 * 32 * 32 * FLOAT)  # the dataset, and one batch


def test_a_program_of_one_step_has_its_peak_from_the_opening_window(tmp_path):
    run = programs.record(tmp_path, loop(steps=1))
    result = run.profile.memory()
    assert result.peak_bytes == torchs_peak(tmp_path, loop(steps=1))
    assert bytes_by(result, "module", category="parameters") == {"0": FIRST, "2": SECOND}
    assert list(support.warning_counts(result)) == ["window_in_warmup"]


def test_inference_on_a_mapped_dataset(tmp_path):
    body = f"""
import numpy
{MODEL}
data = torch.from_numpy(numpy.lib.format.open_memmap(sys.argv[0] + ".npy", "w+", "float32", (1 << 20, 256)))
with torch.inference_mode():
    for step in range(5):
        model(data[:64].clone())
"""
    result = programs.record(tmp_path, body).profile.memory()
    assert bytes_by(result, "category") == {
        "parameters": FIRST + SECOND,
        "inputs": 64 * 256 * FLOAT,
        "activations": 2 * 64 * 512 * FLOAT,
    }


def test_without_a_memory_window_it_says_so(tmp_path):
    result = programs.record(tmp_path, loop(), "--memory-steps", "0").profile.memory()
    assert (result.peak_bytes, result.rows, list(support.warning_counts(result))) == (None, [], ["no_memory"])
