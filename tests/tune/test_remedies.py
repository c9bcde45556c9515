"""Each remedy finds its place in a program that runs, and both its edit and its override make the change."""

import sys

import pytest

from stepscope.diagnose.remedies import Switch
from stepscope.tune.measuring.entry import Entry
from stepscope.tune.measuring.process import Version
from stepscope.tune.measuring.schedule import schedule_for
from tuning import surveyed

# It reports its own state after every step, so a test sees whether a change took effect.
CARELESS = """
    import gc
    import json
    import time

    import torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader

    torch.set_num_threads(1)
    torch.autograd.set_detect_anomaly(True)
    gc.freeze()
    seen = {"stems": 0, "collections": 0}
    gc.callbacks.append(lambda phase, info: seen.update(collections=seen["collections"] + (info["generation"] == 2)))

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, number):
            time.sleep(0.01)
            return torch.full((3, 6, 6), float(number)) + torch.randn(3, 6, 6), number

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Conv2d(3, 4, 3)
            self.stem = nn.Linear(16, 8)
            self.attention = nn.MultiheadAttention(8, 2)
            self.table = nn.Embedding(70_000, 8)
            self.stem.register_forward_pre_hook(lambda *_: seen.update(stems=seen["stems"] + 1))

        def forward(self, images, numbers):
            hidden = checkpoint(self.stem, self.backbone(images).flatten(2), use_reentrant=False)
            hidden, _ = self.attention(hidden, hidden, hidden)
            return hidden.mean(1) + self.table(numbers)

    def build():
        return Net()

    model, judge = build().train(), nn.Linear(8, 1).eval()
    optimizer = torch.optim.SGD([*model.stem.parameters(), *model.attention.parameters(), model.table.weight], 0.01)
    loader = DataLoader(Photos(), batch_size=2, shuffle=True)
    for epoch in range(3):
        for images, numbers in loader:
            seen.update(stems=0, collections=0)
            output = model(images, numbers)
            loss = nn.functional.cross_entropy(output, numbers)
            optimizer.zero_grad()
            loss.backward()
            for row in output.detach().float():
                score = judge(row)
            gc.collect()
            print(json.dumps({
                "workers": loader.num_workers, "anomaly": torch.is_anomaly_enabled(),
                "collects": seen["collections"] > 0,
                "recomputes": seen["stems"] > 1, "frozen": not model.backbone.weight.requires_grad,
                "graph": score.requires_grad, "sparse": model.table.weight.grad.is_sparse,
                "channels_last": not model.backbone.weight.is_contiguous(), "threads": torch.get_num_threads(),
                "denormals": (torch.tensor(1e-39) * 1).item() > 0,
            }), flush=True)
            optimizer.step()
"""
AS_WRITTEN = {
    "workers": 0,
    "anomaly": True,
    "collects": True,
    "recomputes": True,
    "frozen": False,
    "graph": True,
    "sparse": False,
    "channels_last": False,
    "threads": 1,
    "denormals": True,
}
MENDED = {key: 2 if key in ("workers", "threads") else not value for key, value in AS_WRITTEN.items()}
EDITS = {
    "anomaly mode off": ["- torch.autograd.set_detect_anomaly(True)"],
    "no gc.collect()": ["- gc.collect()"],
    "requires_grad_(False)": ["+ model.backbone.requires_grad_(False)"],
    "channels_last": ["+ model.to(memory_format=torch.channels_last)"],
    "set_num_threads(2)": ["- torch.set_num_threads(1)", "+ torch.set_num_threads(2)"],
    "flush denormals": ["+ torch.set_flush_denormal(True)"],
    "sparse=True": ["- self.table = nn.Embedding(70_000, 8)", "+ self.table = nn.Embedding(70_000, 8, sparse=True)"],
    "num_workers=2, persistent": [
        "- loader = DataLoader(Photos(), batch_size=2, shuffle=True)",
        "+ loader = DataLoader(Photos(), batch_size=2, shuffle=True, num_workers=2, persistent_workers=True)",
    ],
    "checkpointing off": [
        "- hidden = checkpoint(self.stem, self.backbone(images).flatten(2), use_reentrant=False)",
        "+ hidden = self.stem(self.backbone(images).flatten(2))",
    ],
    "torch.no_grad()": [
        "- score = judge(row)",
        "+ with torch.no_grad():",
        "+ score = judge(row)",
    ],
}
OTHER_EDITS = {
    "need_weights=False": [
        "- hidden, _ = self.attention(hidden, hidden, hidden)",
        "+ hidden, _ = self.attention(hidden, hidden, hidden, need_weights=False)",
    ],
    "gc.freeze()": ["+ gc.freeze()", "+ gc.set_threshold(100_000)"],
    "bf16 autocast": [
        "- output = model(images, numbers)",
        "- loss = nn.functional.cross_entropy(output, numbers)",
        '+ with torch.autocast("cpu", torch.bfloat16):',
        "+ output = model(images, numbers)",
        "+ loss = nn.functional.cross_entropy(output, numbers)",
    ],
}


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    folder, findings = tmp_path_factory.mktemp("careless"), [(Switch.FREEZE_HEAP, 0.1)]
    with surveyed(folder, CARELESS, [sys.executable], findings, cores=2, has_bfloat16=True) as program:
        yield program


@pytest.mark.slow
def test_each_remedy_has_its_edit(careless):
    expected = EDITS | OTHER_EDITS
    assert {label: careless.lines(label) for label in expected} == expected
    # The program mentions checkpoints, whose keys the wrapper around `judge` could rename.
    assert not careless.contender("torch.compile").way.edits


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.slow
def test_the_changes_take_effect_together(careless, by_hand):
    assert careless.printed(careless.entry(*EDITS, by_hand=by_hand)) == MENDED


@pytest.mark.slow
def test_they_keep_the_results_of_an_unseeded_program_with_random_data(careless):
    assert careless.printed(careless.bench.baseline) == AS_WRITTEN
    same, lower = careless.entry(*EDITS, "need_weights=False"), careless.entry("bf16 autocast")
    careless.bench.measure([same, lower])
    assert same.verdict.results == "different"  # Workers augment with generators of their own.
    careless.bench.check_with_equal_draws(same)
    assert (same.failure, same.verdict.results, lower.failure, lower.verdict.results) == (None, "same", None, "close")


@pytest.mark.parametrize(
    ("later", "label"),
    [
        ("optimizer.add_param_group({'params': model.backbone.parameters()})", "requires_grad_(False)"),
        ("optimizer = torch.optim.AdamW(model.parameters())", "requires_grad_(False)"),
        ("from safetensors.torch import save_file", "channels_last"),
    ],
)
def test_no_edit_is_made_that_would_harm_the_job_after_a_trial_has_ended(careless, later, label):
    assert careless.contender(label).way.edits
    with careless.with_source(lambda text: f"{text}{later}\n", [careless.contender(label).remedy]) as changed:
        assert not changed.contender(label).way.edits and changed.contender(label).change.caution


def test_every_call_that_turns_checkpointing_on_in_a_library_is_undone(careless):
    later = "unet.enable_gradient_checkpointing()\nvit.set_grad_checkpointing()\nprepare_model_for_kbit_training(lm)\n"
    with careless.with_source(lambda text: text + later, [careless.contender("checkpointing off").remedy]) as changed:
        assert changed.lines("checkpointing off")[2:] == [
            *(f"- {line}" for line in later.splitlines()),
            "+ prepare_model_for_kbit_training(lm, use_gradient_checkpointing=False)",
        ]


@pytest.mark.slow
def test_volumes_get_the_layout_of_their_own_rank(tmp_path):
    source = """
        import torch
        model = torch.nn.Conv3d(2, 4, 3)
        for volumes in torch.randn(8, 1, 2, 4, 4, 4):
            model(volumes)
            print(f'{{"is_contiguous": {int(model.weight.is_contiguous())}}}', flush=True)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert program.lines("channels_last_3d") == ["+ model.to(memory_format=torch.channels_last_3d)"]
        assert program.printed(program.entry("channels_last_3d")) == {"is_contiguous": 0}


def test_workers_do_not_persist_where_the_dataset_changes_between_epochs(careless):
    with careless.with_source(lambda text: f"{text}    loader.dataset.size = epoch\n", ["workers"]) as changed:
        assert [each.change.label for each in changed.contenders if each.remedy == "workers"][:1] == ["num_workers=2"]


@pytest.mark.slow
def test_persistent_workers_keep_the_order_of_a_seeded_program(tmp_path):
    source = """
        import torch
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        loader = torch.utils.data.DataLoader(torch.randn(16, 4), 4, shuffle=True, num_workers=1)
        for epoch in range(5):
            for rows in loader:
                model(rows).square().mean().backward()
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        edited, by_hand = (program.entry("persistent_workers=True", by_hand=each) for each in (False, True))
        program.bench.measure([edited, by_hand])
        program.bench.check_with_equal_draws(by_hand)
        assert (edited.verdict.results, edited.is_checked_with_equal_draws) == ("same", False)
        assert (by_hand.verdict.results, by_hand.verdict.difference) == ("close", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "remark"),
    [
        ("argmax", "argmin", "the variable best has other values"),
        ("sum(best)", "sum(best) + 1", "never ran train.py:9"),
        ("best = None", "best = 0", None),
    ],
)
def test_what_a_patch_does_beyond_the_model_is_not_passed(tmp_path, old, new, remark):
    source = """
        import torch
        model, best = torch.nn.Linear(8, 8), []
        for rows in torch.randn(12, 4, 8):
            best += model(rows).argmax(1).tolist()
            if not best:
                best = None
        model(rows)
        total = sum(best)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        bench, file = program.bench, tmp_path / "train.py"
        bench.schedule = schedule_for(program.survey, is_for_a_patch=True)
        bench.measure(
            [entry := Entry("patch", Version({file: file.read_text().replace(old, new).encode()}), may_end_early=False)]
        )
        bench.check_reach(entry)
        assert entry.verdict.results == ("unverified" if remark else "same") and (remark or "") in entry.verdict.remark


@pytest.mark.slow
def test_batches_that_workers_made_during_a_slow_start_are_no_gain(tmp_path):
    source = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self):
                return 1000
            def __getitem__(self, number):
                time.sleep(0.2)
                return torch.ones(4)
        model = torch.nn.Linear(4, 4)
        for step, rows in enumerate(torch.utils.data.DataLoader(Slow(), num_workers=4)):
            model(rows).sum().backward()
            time.sleep(0 if step else 1.5)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        program.bench.measure([entry := program.entry("prefetch_factor=6")])
        assert not entry.rounds[0].took_turns
        assert program.bench.speedup(entry).estimate < 1.3  # The 24 batches in its queue would make it 2.


@pytest.mark.slow
def test_a_moving_average_that_is_never_called_is_checked_too(tmp_path):
    source = """
        import copy, torch
        model = torch.nn.Linear(8, 8)
        average = copy.deepcopy(model)
        for rows in torch.randn(12, 4, 8):
            model(rows).square().mean().backward()
            with torch.no_grad():
                model.weight -= 0.01 * model.weight.grad
                average.weight.lerp_(model.weight, 0.1)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        entry = program.entry("flush denormals")
        ((path, content),) = entry.version.files.items()
        entry.version.files[path] = content.replace(b"0.1)", b"0.2)")
        program.bench.measure([entry])
        assert entry.verdict[:2] == ("different", "weights")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer", "labels"),
    [
        ("AdamW(weights)", {"fused=True"}),
        ("AdamW(weights, fused=True)", set()),
        ("RMSprop(weights)", {"foreach=True"}),
        ("Muon(weights)", set()),
    ],
)
def test_an_optimizer_gets_only_options_that_its_class_takes(tmp_path, optimizer, labels):
    source = f"""
        import torch
        model = torch.nn.Linear(256, 256, bias=False)
        weights = model.parameters()
        optimizer = torch.optim.{optimizer}
        for _ in range(8):
            model(torch.ones(1, 256)).sum().backward()
            optimizer.step()
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert {each.change.label for each in program.contenders if each.change.group == "optimizer"} == labels


@pytest.mark.slow
def test_float64_that_has_no_one_source_is_converted_around_the_model(tmp_path):
    source = """
        import numpy, torch
        rows = torch.tensor(numpy.random.default_rng().normal(size=(8, 4, 16)))
        model = torch.nn.Linear(16, 4).to(rows.dtype)
        for row in rows:
            output = model(row)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert program.lines("float32") == ["+ model.float()", "- output = model(row)", "+ output = model(row.float())"]
        entries = [program.entry("float32", by_hand=each) for each in (False, True)]
        program.bench.measure(entries)
        assert [each.verdict.results for each in entries] == ["close", "close"]


@pytest.mark.slow
def test_dropout_that_draws_other_masks_is_checked_without_it_and_another_rate_is_not_hidden(tmp_path):
    source = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Dropout(0.5), nn.Flatten(), nn.Linear(128, 4))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for images in torch.randn(12, 4, 3, 6, 6):
            optimizer.zero_grad()
            model(images).square().mean().backward()
            optimizer.step()
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        entries = program.entry("channels_last"), program.entry("channels_last")
        ((path, content),) = entries[1].version.files.items()
        entries[1].version.files[path] = content.replace(b"0.5", b"0.4")
        program.bench.measure(entries)
        assert [each.verdict.results for each in entries] == ["different", "different"]
        for each in entries:
            program.bench.check_with_equal_draws(each)
        assert [each.verdict.results for each in entries] == ["same", "different"]


@pytest.mark.slow
def test_ranks_under_torchrun_reduce_once_a_step(tmp_path):
    source = """
        import json, torch
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer, reductions = torch.optim.SGD(model.parameters(), 0.1), []
        model.register_comm_hook(None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket))
        for step in range(10):
            reductions.clear()
            for batch in range(4):
                model(torch.randn(2, 8)).square().mean().backward()
            if torch.distributed.get_rank() == 0:
                print(json.dumps({"reductions": len(reductions)}), flush=True)
            optimizer.step()
            optimizer.zero_grad()
        torch.distributed.barrier()
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    with surveyed(tmp_path, source, torchrun) as program:
        assert "+ with contextlib.nullcontext() if batch == 4 - 1 else model.no_sync():" in program.lines("no_sync()")
        edited, by_hand = (program.entry("no_sync()", "larger DDP buckets", by_hand=each) for each in (False, True))
        assert [program.printed(each) for each in (edited, by_hand)] == [{"reductions": 1}] * 2
        program.bench.measure([edited])
        assert edited.verdict.results == "same"


@pytest.mark.slow
def test_generation_gets_its_cache_and_fused_attention(tmp_path):
    source = """
        import torch, transformers
        config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, eos_token_id=None)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        model.generate(torch.randint(64, (1, 8)), max_new_tokens=16, use_cache=False)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        labels = "use_cache=True", 'attn_implementation="sdpa"'
        assert all(label in program.lines(label)[1] for label in labels)
        entries = [program.entry(*labels, by_hand=each) for each in (False, True)]
        program.bench.measure(entries)
        assert [each.verdict.results for each in entries] == ["same", "same"]


@pytest.mark.slow
def test_under_trainer_its_own_settings_are_edited(tmp_path):
    source = """
        import json, torch, transformers
        config = transformers.GPT2Config(vocab_size=20_000, n_embd=64, n_layer=1, n_head=2)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (12, 2))]
        settings = transformers.TrainingArguments(
            "out", max_steps=12, per_device_train_batch_size=1, report_to=[], disable_tqdm=True, logging_strategy="no",
            optim="adamw_torch",
            gradient_checkpointing=True,
        )
        class Teller(transformers.TrainerCallback):
            def on_step_begin(self, *_, model, optimizer, **__):
                state = {"fused": optimizer.defaults["fused"], "recomputes": model.is_gradient_checkpointing}
                print(json.dumps(state | {"bf16": settings.bf16}), flush=True)
        model = transformers.GPT2LMHeadModel(config)
        transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Teller]).train()
    """
    with surveyed(tmp_path, source, [sys.executable], has_bfloat16=True) as program:
        labels = 'optim="adamw_torch_fused"', "gradient_checkpointing=False", "bf16=True, use_cpu=True"
        assert [program.lines(label)[-1] for label in labels] == [f"+ {label.split()[-1]}," for label in labels]
        for by_hand in (False, True):
            assert program.printed(program.entry(*labels, by_hand=by_hand)) == {
                "fused": True,
                "recomputes": False,
                "bf16": True,
            }


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "is_fused"), [("32-true", True), ("bf16-mixed", False)])
def test_under_lightning_its_own_settings_are_edited(tmp_path, precision, is_fused):
    source = f"""
        import lightning, torch
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = torch.nn.Linear(1024, 1024)
            def training_step(self, batch):
                return self.net(batch).square().mean()
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        trainer = lightning.Trainer(max_epochs=1, precision="{precision}", gradient_clip_val=1, detect_anomaly=True)
        trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(12, 1024)))
    """
    with surveyed(tmp_path, source, [sys.executable], has_bfloat16=True) as program:
        assert "detect_anomaly=False" in program.lines("anomaly mode off")[1]
        assert any(each.remedy == "fused" for each in program.contenders) == is_fused
        if is_fused:
            assert 'precision="bf16-mixed"' in program.lines("bf16 autocast")[1]
        entry = program.entry("anomaly mode off", "fused=True" if is_fused else "foreach=True")
        program.bench.measure([entry])
        assert entry.verdict.results == "same"
