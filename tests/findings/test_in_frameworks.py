"""Programs whose one line holds the whole step, or whose code torch generated, still get a telling answer."""

import os

import pytest

from programs import record

pytestmark = pytest.mark.slow

TINY_GPT = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=8000, n_embd=256, n_layer=2, n_head=2))
"""


def test_trainers_checkpoints_are_named_with_its_own_setting(tmp_path):
    run = record(
        tmp_path,
        TINY_GPT
        + """
texts = [dict.fromkeys(("input_ids", "labels"), [1, 2])] * 30
settings = TrainingArguments("out", per_device_train_batch_size=1, num_train_epochs=1, save_steps=1, save_total_limit=1)
Trainer(model, settings, train_dataset=texts).train()  # train
""",
        cwd=tmp_path,
    )
    summary = run.profile.summary()
    (finding,) = [each for each in summary.findings if each["kind"] == "io"]
    assert finding["line"] == run.line("train") and "save_steps" in finding["fix"]
    assert "Trainer._save_optimizer_and_scheduler" in [row["function"] for row in summary.library_calls]
    in_other = [row["amount_ns"] for row in summary.library_calls if row["phase"] == "other"]
    assert 0 < sum(in_other) <= summary.phases["other_ns"]


def test_a_generation_loop_without_a_cache_is_found_and_one_with_it_is_not(tmp_path):
    def findings(use_cache):
        (folder := tmp_path / str(use_cache)).mkdir()
        call = f"model.eval().generate(torch.ones(1, 60, dtype=int), max_new_tokens=30, use_cache={use_cache})  # call"
        run = record(folder, TINY_GPT + call)
        return [
            each["line"] == run.line("call") for each in run.profile.summary().findings if each["kind"] == "kv_cache"
        ]

    assert (findings(False), findings(True)) == ([True], [])


def test_generated_code_is_not_the_users_wherever_inductor_keeps_it(tmp_path):
    run = record(
        tmp_path,
        """
        double = torch.compile(lambda rows: rows.sin() * 2)
        for step in range(10):
            double(torch.ones(1 << 20))
            import stepscope; stepscope.step()
        """,
        env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")},
    )
    assert any(file.startswith(str(tmp_path / "cache")) for (file,) in run.sql("SELECT file FROM stacks"))
    assert {row["file"] for row in run.profile.lines(whole_run=True).rows} == {str(run.script)}


def test_a_core_that_is_shared_with_another_process_is_noted_and_no_operator_is_blamed(tmp_path):
    run = record(
        tmp_path,
        f"""
        import subprocess
        os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
        rivals = [subprocess.Popen(["timeout", "60", "sh", "-c", "while :; do :; done"]) for _ in range(3)]
        model, batch = nn.Linear(1024, 1024), torch.randn(512, 1024)
        for step in range(25):
            model(batch).sum().backward()
        for rival in rivals:
            rival.terminate()
        """,
    )
    assert "busy_machine" in run.warnings
    assert "slow_op" not in [each["kind"] for each in run.profile.summary().findings]
