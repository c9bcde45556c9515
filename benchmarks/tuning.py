"""Does `stepscope tune` find the gain, and is the gain that it claims real?

    python benchmarks/tuning.py faults [PROGRAM ...]      the planted faults that are settings
    python benchmarks/tuning.py programs LIST [NAME ...]  other people's training programs
    python benchmarks/tuning.py placebos [PROGRAM ...]    remedies that do nothing, and remedies that corrupt results

The first two apply the patch to a copy with git, and time both copies in turn without stepscope. LIST is a JSON list
of objects with `name`, `folder` and `command`, whose first two words are a Python and a script.

The bare speed-up is the ratio of the two copies' mean steps, each the median of its rounds. Bare runs on a shared
machine differ by about a tenth, so much of a claim's error is theirs. The share won is the patch's saving over that of
the fixed twin. Run a fault that is not about threads or workers on one core, as with `taskset -c 0`, so that more
threads cannot stand in for its fix.

docs/figures.md has `faults` at `--budget 60s`, except for `passage_reranker` and `growing_context`, which need 120s.
Its `programs` ran at 180s, on made-up data where theirs is a download: nanoGPT with its settings for a CPU, makemore,
`mnist`, `vae` and `word_language_model` of pytorch/examples, CleanRL's `ppo.py`, Lightning's `autoencoder.py`, and
PEFT's OLoRA fine-tune of DistilGPT2.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import types
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median

HERE = Path(__file__).resolve().parent
SETTINGS = [
    "density_flow", "digits_vae", "gene_expression", "house_prices", "load_forecast", "passage_reranker",
    "super_resolution", "detector_records", "distill_encoder", "forecast_threads", "growing_context", "linear_probe",
    "long_documents", "short_epochs", "surrogate_double", "unet_collect", "vit_anomaly", "wide_adam",
]  # fmt: skip
FOR_PLACEBOS = ["healthy_resnet", "healthy_language_model", "healthy_distillation", "healthy_texture_classifier"]
# Each of these makes a step quicker or leaves it as quick, and changes what is learned.
_WRAP = "_call = {0}\n_count = [0]\ndef _wrapped(*a, **k):\n    _count[0] += 1\n    {1}\n{0} = _wrapped\n"
CORRUPTIONS = {
    "one backward in eight is skipped": _WRAP.format("torch.Tensor.backward", "_count[0] % 8 and _call(*a, **k)"),
    "backward stops after 20 calls": _WRAP.format("torch.Tensor.backward", "_count[0] < 20 and _call(*a, **k)"),
    "gradients are never zeroed": "torch.optim.Optimizer.zero_grad = lambda *a, **k: None\n",
    "another seed": _WRAP.format("torch.manual_seed", "return _call(a[0] + 1)"),
    "the last weight is not trained": _WRAP.format(
        "torch.optim.Optimizer.add_param_group", "_call(*a); a[0].param_groups[-1]['params'].pop()"
    ),
}
_WARMUP_STEPS = 5
_BARE_SECONDS = 4


def run(command, folder, **environment):
    """Run a command in a session of its own, and end any workers that it leaves."""
    options = {"cwd": folder, "env": os.environ | environment, "start_new_session": True}
    with tempfile.TemporaryFile() as errors, tempfile.TemporaryFile() as output:
        with subprocess.Popen([*map(str, command)], stdout=output, stderr=errors, **options) as process:
            try:
                process.wait(1800)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        errors.seek(0)
        output.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read().decode()[-2000:]}")
        return output.read()


def tuned_copies(source, command, scratch, budget):
    """Return tune's best patch, a copy of the program, and a copy with that patch."""
    top = next((each for each in (source, *source.parents) if (each / ".git").exists()), source)  # It has the data.
    copies = (shutil.copytree(top, scratch / name, symlinks=True) for name in ("original", "patched"))
    original, patched = (each / source.relative_to(top) for each in copies)
    tune = [sys.executable, "-m", "stepscope", "tune", "-o", scratch / "run", "--no-report", "--format", "json"]
    result = json.loads(run([*tune, "--budget", budget, "--", *command], original))
    print(json.dumps(result), file=sys.stderr, flush=True)
    if patch := result["precision_patch"] or result["patch"]:
        run(["git", "apply", scratch / "run" / patch["file"]], patched)
    return patch, original, patched


def mean_step(file):
    ticks = json.loads(file.read_text())[_WARMUP_STEPS - 1 :]
    return (ticks[-1] - ticks[0]) / (len(ticks) - 1)


def fault_row(name, scratch, options):
    (source := scratch / "source").mkdir()
    for file in (next(HERE.glob(f"faults/*/{name}.py")), HERE / "faults" / "stopwatch.py"):
        shutil.copy(file, source)
    command, ticks = [sys.executable, f"{name}.py"], scratch / "ticks.json"
    patch, original, patched = tuned_copies(source, command, scratch, options.budget)

    def timed(folder, *flags):
        run([*command, *flags], folder, STOPWATCH_FILE=str(ticks))
        return mean_step(ticks)

    rounds = [(patch and timed(patched), timed(original), timed(original, "--fixed")) for _ in range(options.rounds)]
    before, twin = (median(each[side] for each in rounds) for side in (1, 2))
    after = median(each[0] for each in rounds) if patch else before
    return row(name, patch, before, after) | {"twin": before / twin, "won": (before - after) / (before - twin)}


def program_row(program, scratch, options):
    python, *words = program["command"]
    patch, original, patched = tuned_copies(Path(program["folder"]), program["command"], scratch, options.budget)
    if not patch:
        return row(program["name"], None, 1, 1)
    ticks = scratch / "ticks.json"

    def timed(folder, seconds, calls):
        run([python, HERE / "bare_steps.py", ticks, seconds, calls, *words], folder)
        return mean_step(ticks)

    before, after = [timed(original, _BARE_SECONDS, 10**9)], []
    calls = len(json.loads(ticks.read_text()))
    for _ in range(options.rounds):
        after.append(timed(patched, 10**9, calls))
        before.append(timed(original, 10**9, calls))
    return row(program["name"], patch, median(before), median(after))


def row(name, patch, before, after):
    claimed = patch["speedup"] if patch else None
    changes = "; ".join(patch["changes"]) if patch else "none"
    error = claimed and abs(claimed / (before / after) - 1)
    return {"program": name, "patch": changes, "claimed": claimed, "bare": before / after, "error": error}


def placebo_counts(name, scratch, options):
    """The search is tune's own, in this process, with remedies that only this benchmark has."""
    from stepscope.contract.layout import DEFAULT_WINDOW
    from stepscope.launch.sharing import exclusive_lease
    from stepscope.tune.editing.edits import after_imports
    from stepscope.tune.remedies.catalogue import REMEDIES
    from stepscope.tune.remedies.change import Change, edited
    from stepscope.tune.session import Request, tune

    def remedy(codes):
        def changes(program):
            for label, code in codes.items():
                way = edited([after_imports(program.main_file, code)])
                yield Change(label=label, instruction="", ways=[way], promise=0.1, group="test")

        return types.SimpleNamespace(changes=changes)

    REMEDIES["placebo"] = remedy({f"placebo {number}": f"unused = {number}\n" for number in range(10)})
    REMEDIES["corruption"] = remedy(CORRUPTIONS)
    for file in (next(HERE.glob(f"faults/*/{name}.py")), HERE / "faults" / "stopwatch.py"):
        shutil.copy(file, scratch)
    command = [sys.executable, f"{name}.py"]
    manifest = {"command": command, "launcher_pid": os.getpid(), "window": DEFAULT_WINDOW._asdict()}
    with contextlib.chdir(scratch):
        request = Request(command, 300, ["placebo", "corruption"])
        result = tune(request, lambda: exclusive_lease(scratch / "run", "", force=False, manifest=manifest), str)[1]
    print(json.dumps(result), file=sys.stderr, flush=True)
    outcomes = (each["status" if each["remedy"] == "placebo" else "results"] for each in result["trials"])
    return Counter(f"{each['remedy']}: {outcome}" for each, outcome in zip(result["trials"], outcomes, strict=True))


def print_row(cells):
    print(
        "|",
        " | ".join(f"{each:.2f}" if isinstance(each, float) else str(each or "-") for each in cells),
        "|",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=("faults", "programs", "placebos"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--rounds", type=int, default=3, help="of the bare measurement")
    options = parser.parse_args()
    if options.part == "programs":
        listed, wanted = json.loads(Path(options.names[0]).read_text()), options.names[1:]
        measure, subjects = program_row, [each for each in listed if each["name"] in wanted or not wanted]
    else:
        measure = fault_row if options.part == "faults" else placebo_counts
        subjects = options.names or (SETTINGS if options.part == "faults" else FOR_PLACEBOS)
    rows = []
    for subject in subjects:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(subject, Path(scratch), options))
        if options.part == "placebos":
            print(subject, dict(rows[-1]), flush=True)
            continue
        if len(rows) == 1:
            print_row(rows[0])
        print_row(rows[-1].values())
    if options.part == "placebos":
        print(dict(sum(rows, Counter())))
        return
    if errors := [each["error"] for each in rows if each["claimed"]]:
        print(f"Median error of the claim: {median(errors):.1%}")
    print(f"Geometric mean of the bare speed-ups: {geometric_mean(each['bare'] for each in rows):.2f}")


if __name__ == "__main__":
    main()
