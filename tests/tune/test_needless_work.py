"""The remedies that change shapes: dynamic padding, larger batches and the last logits."""

import sys

import pytest
import torch

from stepscope.capture.trial.samples import RowSamples, padding_of, sample_of_results
from stepscope.contract.trials import Evidence, Padding, Precision
from stepscope.tune.editing.edits import applied
from stepscope.tune.measuring.checking import check, check_results
from tuning import surveyed

# Its model has the outside of one of Hugging Face's, which take seconds to import.
SCORING = """
    import torch
    from torch.utils.data import DataLoader

    class Model(torch.nn.Embedding):
        config = None

        def forward(self, input_ids, attention_mask, logits_to_keep=0):
            hidden = (super().forward(input_ids) * attention_mask[..., None]).cumsum(1)
            return {"logits": hidden[:, -logits_to_keep:]}

    texts = [torch.tensor([2 + n % 7] * (1 + n % 4) + [1] * (11 - n % 4)) for n in range(100)]
    samples = [{"input_ids": each, "attention_mask": (each != 1).long()} for each in texts]
    model, scores = Model(9, 5), []
    loader = DataLoader(samples, batch_size=1)
    with torch.no_grad():
        for batch in loader:
            last = model(**batch)["logits"][:, -1]
            scores.extend(last.tolist())
"""
TOKENIZER = """
    import json, tokenizers, torch, transformers
    words = {word: number for number, word in enumerate(["[UNK]", "[PAD]", *"abcdefgh"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]")
    texts = [" ".join("abcdefgh"[n * k % 8] for k in range(1, 3 + n % 5)) for n in range(100)]
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=10, initializer_range=0.5, **sizes)
    settings = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
"""


@pytest.fixture(scope="module")
def scoring(tmp_path_factory):
    with surveyed(tmp_path_factory.mktemp("scoring"), SCORING, [sys.executable]) as program:
        yield program


def measured(program, *entries):
    program.bench.baseline.needs_the_machine = True  # Turns this short would be thrown away.
    program.bench.measure(entries)
    for each in entries:
        program.bench.check_with_equal_draws(each)
    assert [each.failure for each in entries] == [None] * len(entries)
    return [each.verdict.results for each in entries]


def altered(entry, old, new):
    ((path, content),) = entry.version.files.items()
    assert old.encode() in content
    entry.version.files[path] = content.replace(old.encode(), new.encode())
    return entry


@pytest.mark.slow
def test_each_remedy_has_its_edit(scoring):
    assert scoring.lines("batch_size=16")[1:] == ["+ loader = DataLoader(samples, batch_size=16)"]
    assert scoring.lines("logits_to_keep=1")[1:] == [
        '+ last = model(**{**batch, "logits_to_keep": 1})["logits"][:, -1]'
    ]
    cutter = 'CutPadding({"input_ids": 1, "attention_mask": 0})'
    assert scoring.lines("dynamic padding")[-1] == f"+ loader = DataLoader(samples, batch_size=1, collate_fn={cutter})"
    assert scoring.contender("batch_size=16").change.reshaping.results == ("scores",)


def test_laps_end_where_the_larger_batches_do(scoring):
    """Of 100 samples, the last whole batch of 16 is left to show that the one before it has ended."""
    schedule = scoring.bench.schedule
    assert (schedule.plan.warmup_steps, schedule.laps, schedule.plan.counted) == (16, [16] * 4, (0, 1))


def test_the_cut_keeps_every_column_that_any_tensor_uses(scoring):
    (content,), names = applied(scoring.contender("dynamic padding").way.edits).values(), {}
    exec(content.decode().partition("class Model")[0], names)
    cut = names["CutPadding"]({"input_ids": 1, "labels": -100, "absent": 0})
    rows = [([5, 1, 1, 1], [7, -100, 7, -100]), ([5, 5, 1, 1], [7, -100, -100, -100])]
    batch = cut([{"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)} for ids, labels in rows])
    assert (batch["input_ids"].tolist(), batch["labels"][0].tolist()) == ([[5, 1, 1], [5, 5, 1]], [7, -100, 7])


def test_a_loader_that_may_also_feed_training_is_not_edited(scoring):
    with scoring.with_source(lambda text: f"{text}for batch in loader:\n    model(**batch).backward()\n") as changed:
        assert not changed.contender("batch_size=16").way.edits


@pytest.mark.parametrize(("flag", "is_edited"), [("size", False), ("eval_size", True)])
def test_a_flag_that_training_may_share_keeps_its_default(scoring, flag, is_edited):
    def with_flag(text):
        given = text.replace("batch_size=1", f"a.{flag}".ljust(12))  # The call must end where it did.
        return f"{given}parser.add_argument('--{flag}', default=1)\nother(a.{flag})\n"

    with scoring.with_source(with_flag) as changed:
        assert bool(changed.contender("batch_size=16").way.edits) is is_edited


def test_padding_is_found_by_its_value_in_each_tensor():
    ids, mask = torch.tensor([[4, 5, 9, 9], [4, 9, 9, 9]]), torch.tensor([[1.0, 1, 0, 0], [1, 0, 0, 0]])
    assert padding_of([ids, mask, torch.tensor([0, 1])]) == Padding([(0, 9), (1, 0)], 0.5)
    assert padding_of({"ids": ids, "positions": torch.arange(4).expand(2, 4)}).share == 0
    assert padding_of(torch.ones(2, 4)) is padding_of({"features": mask}) is None


def evidence(outputs=(), **results):
    rows = RowSamples()
    for output, mask in outputs:
        rows.call_begins("model", (None,), {"attention_mask": mask})
        rows.call_ended((mask, output))
    results = {"4": {name: sample_of_results(value) for name, value in results.items()}}
    return Evidence([], {}, {}, {}, {}, False, Precision(), [], 0, 0, [], rows.rows, rows.has_padding, results)


@pytest.mark.parametrize(
    ("alter", "results"),
    [
        (lambda output, mask: (output, mask), "same"),
        (lambda output, mask: (output * mask[..., None], mask), "same"),
        (lambda output, mask: (output.flip(1), mask), "different"),
        (lambda output, mask: (output * torch.tensor([1, 1, 1.1])[:, None, None], mask), "different"),
        (lambda output, mask: (output.diagonal(0, 0, 1).T[:, None], mask), "same"),
        (lambda output, mask: (output[:, -1:], mask), "different"),
        (lambda output, mask: (output[:2], mask[:2]), "unverified"),
        (lambda output, mask: (None, mask), "unverified"),
    ],
)
def test_a_padded_batch_is_compared_with_single_samples_at_their_real_tokens(alter, results):
    output, mask = torch.arange(1.0, 19).view(3, 3, 2), torch.ones(3, 3).tril()
    singly = evidence((output[n : n + 1, : n + 1], mask[n : n + 1, : n + 1]) for n in range(3))
    assert check(singly, singly, evidence([alter(output, mask)]), True, by_sample=True).results == results


def test_inputs_that_a_model_hands_back_are_no_evidence():
    echo = evidence([(None, torch.ones(2, 3))])
    assert check(echo, echo, echo, True, by_sample=True).results == "unverified"


@pytest.mark.parametrize(
    ("old", "new", "results"),
    [
        ([[1.0], [2.0], [3.0], [4.0]], [[1.0, 2.0, 3.0, 4.0]], "same"),
        ({"a": ["x", 0.5]}, {"a": ["x", 0.5]}, "same"),
        ({"a": ["x", 0.5]}, {"a": ["y", 0.5]}, "unverified"),
        ([1.0, 2.0, 3.0, 4.0], [1.0], "unverified"),
        ([1e6, 0.5, 0.5, 0.5], [1e6, 0.5, 0.5, 0.6], "unverified"),
        (0, 0, "unverified"),
        ([], [], "unverified"),
        (object(), object(), "unverified"),
    ],
)
def test_what_a_loop_has_gathered_must_agree_in_whatever_pieces(old, new, results):
    assert (
        check_results(evidence(kept=old), evidence(kept=old), evidence(kept=new), ["kept"], "same").results == results
    )


@pytest.mark.slow
def test_they_keep_the_results_unless_the_loop_takes_one_sample_of_each_batch(scoring):
    together = scoring.entry("batch_size=16", "dynamic padding", "logits_to_keep=1")
    first_only = altered(scoring.entry("batch_size=16"), "last.tolist()", "last[:1].tolist()")
    assert measured(scoring, together, first_only) == ["same", "unverified"]
    assert "scores has other values" in first_only.verdict.remark


@pytest.mark.slow
def test_speed_is_compared_by_samples_where_batches_end_unevenly(tmp_path):
    source = """
        import time, torch
        model, total = torch.nn.Linear(4, 1), 0
        loader = torch.utils.data.DataLoader(torch.randn(13, 4))
        for epoch in range(5):
            for rows in loader:
                total += model(rows).sum().item()
                slept = time.sleep(0.02 * len(rows))
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert measured(program, entry := program.entry("batch_size=8")) == ["same"]
        assert entry.evidence.results.keys() >= {"8"}
        # Each lap is of 8 samples, though its batches had 5 or 13 in all, and a sleep is never short.
        assert all(min(each.changed) >= 8 * 0.02e9 for each in entry.rounds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pooling", "results"),
    [("(hidden * batch['attention_mask'][..., None]).sum(1)", "same"), ("hidden.mean(1)", "unverified")],
)
def test_a_tokenizer_pads_to_the_longest_unless_the_program_reads_the_padding(tmp_path, pooling, results):
    source = f"""{TOKENIZER}
    model, vectors = transformers.BertModel(config).eval().requires_grad_(False), []
    for start in range(0, 100, 4):
        batch = tokenizer(texts[start : start + 4], padding="max_length", max_length=16, return_tensors="pt")
        hidden = model(**batch).last_hidden_state
        vectors.append({pooling})
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert 'padding="longest", max_length=16' in program.lines("dynamic padding")[1]
        assert measured(program, program.entry("dynamic padding")) == [results]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ahead", "collator", "edit"),
    [
        ("padding='max_length', max_length=32", "None", "trainer.data_collator = CutPadding("),
        ("", "transformers.DataCollatorWithPadding(tokenizer, padding='max_length', max_length=32)", '"longest"'),
    ],
)
def test_trainer_gets_shorter_batches_and_trains_alike_but_for_dropouts_draws(tmp_path, ahead, collator, edit):
    source = f"""{TOKENIZER}
    rows = [{{**tokenizer(each, {ahead}), "labels": len(each) % 3 % 2}} for each in texts]
    def tell(_, args, kwargs):
        print(json.dumps({{"is_cut": kwargs["input_ids"].shape[1] <= 6}}), flush=True)
    transformers.set_seed(0)
    model = transformers.BertForSequenceClassification(config)
    model.bert.embeddings.register_forward_pre_hook(tell, with_kwargs=True)
    arguments = transformers.TrainingArguments("out", max_steps=12, learning_rate=1e-3, **settings)
    trainer = transformers.Trainer(model, arguments, {collator}, rows)
    trainer.train()
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert edit in program.lines("dynamic padding")[-1]
        assert not any(each.remedy == "larger_batches" for each in program.contenders)
        assert program.printed(entry := program.entry("dynamic padding")) == {"is_cut": True}
        assert measured(program, entry) == ["close"] and "as another seed would" in entry.verdict.remark


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "label"),
    [
        ("transformers.pipeline('text-classification', model, tokenizer=tokenizer)(texts)", "batch_size=16"),
        (
            "transformers.Trainer(model, transformers.TrainingArguments('out', per_device_eval_batch_size=1, "
            "**settings), processing_class=tokenizer).predict([tokenizer(each) for each in texts])",
            "per_device_eval_batch_size=16",
        ),
    ],
)
def test_a_library_gets_larger_batches_and_gives_each_sample_the_same_result(tmp_path, call, label):
    source = f"""{TOKENIZER}
    model = transformers.BertForSequenceClassification(config).eval()
    {call}
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert label in program.lines(label)[1]
        assert measured(program, *(program.entry(label, by_hand=each) for each in (False, True))) == ["same", "same"]


@pytest.mark.slow
def test_a_language_model_keeps_its_last_logits(tmp_path):
    source = """
        import torch, transformers
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=8, n_layer=1, n_head=2))
        for prompt in torch.randint(64, (12, 2, 6)):
            output = model.eval()(prompt)
            choice = output.logits[:, -1].argmax(1)
    """
    with surveyed(tmp_path, source, [sys.executable]) as program:
        assert measured(program, entry := program.entry("logits_to_keep=1")) == ["same"]
        assert entry.evidence.outputs["0 0 0"].shape == [2, 1, 64]
