"""Prefill and decode, from `generate()` and from loops of the program's own."""

import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import framework_jobs as jobs
import programs
import stepscope
import support

PROMPTS = torch.arange(24).reshape(2, 12)


def watched(job):
    with stepscope.profile(collectors=[]) as profile, torch.no_grad():
        job()
    return profile.load()


def kinds(profile):
    return "".join(row["kind"][0] for row in profile.steps().rows)


@pytest.fixture
def model():
    return jobs.tiny_gpt().eval()


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 3}, {"use_cache": False}], ids=str)
@pytest.mark.slow(keep=1)
def test_a_step_for_each_token(model, options):
    def generate():
        torch.manual_seed(0)
        texts.append(model.generate(PROMPTS, max_new_tokens=5, **options))

    texts = []
    profile = watched(lambda: (generate(), generate()))
    generate()
    assert kinds(profile) == ("p" + "d" * (texts[0].shape[1] - PROMPTS.shape[1] - 1)) * 2
    assert {row["samples"] for row in profile.steps().rows} == {2}
    assert torch.equal(texts[0], texts[2])


def test_the_first_token_counts_neither_the_loader_nor_the_time_between_calls(model):
    def job():
        for prompts in DataLoader(range(3), collate_fn=lambda _: jobs.plant("load", 0.01) or PROMPTS):
            began = time.perf_counter_ns()
            model.generate(prompts, max_new_tokens=4)
            calls.append(time.perf_counter_ns() - began)
            jobs.plant("between", 0.01)

    def sleep(_, __, inputs):
        jobs.plant(*(("prompt", 0.02) if inputs["input_ids"].shape[1] > 1 else ("token", 0.003)))

    calls = []
    model.register_forward_pre_hook(sleep, with_kwargs=True)
    profile = watched(job)
    query = "SELECT DISTINCT name, steps.kind, phase FROM annotations LEFT JOIN steps USING (process, step)"
    assert {tuple(row.values()) for row in profile.sql(query).rows} == {
        ("load", "prefill", "input"),
        ("prompt", "prefill", "forward"),
        ("token", "decode", "forward"),
        ("between", None, "other"),
    }
    generation = profile.summary()["generation"]
    assert (generation["prefill_steps"], generation["decode_steps"]) == (3, 9)
    later = [row["duration_ns"] - row["input_ns"] for row in profile.steps().rows if row["kind"] == "prefill"][1:]
    assert generation["time_to_first_token_ns"] == pytest.approx(sum(later) / 2, abs=1)
    assert generation["time_to_first_token_ns"] >= 20 * programs.MS
    assert 3 * programs.MS <= generation["time_per_token_ns"] < max(calls)
    assert generation["between_ns"] >= 20 * programs.MS
    assert not generation["first_token_is_cold"]


def test_every_returned_sequence_counts_as_tokens(model):
    profile = watched(lambda: model.generate(PROMPTS, max_new_tokens=3, do_sample=True, num_return_sequences=4))
    assert {row["samples"] for row in profile.steps().rows} == {8}


def test_a_generation_that_overlaps_another_is_left_out_whole_and_noted(model):
    def meet(*_):
        if threading.current_thread() is second:
            has_begun.set()
            first.join()
        elif not has_begun.is_set():
            second.start()
            has_begun.wait()

    has_begun = threading.Event()
    first, second = (threading.Thread(target=lambda: model.generate(PROMPTS, max_new_tokens=4)) for _ in range(2))
    model.transformer.register_forward_pre_hook(meet)
    profile = watched(lambda: (first.start(), first.join(), second.join()))
    assert kinds(profile) == "pddd"
    assert "concurrent_generation" in support.warning_counts(profile.summary())


def test_an_encoder_is_part_of_prefill():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    profile = watched(lambda: [model.generate(PROMPTS, min_new_tokens=4, max_new_tokens=4) for _ in range(2)])
    assert kinds(profile) == "pddd" * 2


def test_steps_of_several_tokens_are_counted_and_noted(model):
    profile = watched(lambda: model.generate(PROMPTS[:1], max_new_tokens=12, assistant_model=jobs.tiny_gpt().eval()))
    assert kinds(profile).count("p") == 1
    assert max(row["samples"] for row in profile.steps().rows) > 1
    assert "several_tokens_a_step" in support.warning_counts(profile.summary())


def test_a_model_that_scores_the_text_keeps_its_step(model):
    scorer = nn.Embedding(32, 1)
    assert kinds(watched(lambda: [scorer(model.generate(PROMPTS, max_new_tokens=3)) for _ in range(2)])) == "pddi" * 2


def test_generation_for_a_training_step_stays_in_it(model):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    with stepscope.profile(collectors=[]) as profile:
        for _ in range(3):
            text = model.generate(PROMPTS, max_new_tokens=3)
            model(text, labels=text).loss.backward()
            optimizer.step()
        model.eval().generate(PROMPTS, max_new_tokens=3)
    assert kinds(profile.load()) == "tttpdd"


def test_a_failed_generation_does_not_hide_the_next(model):
    def job():
        with pytest.raises(IndexError):
            model.generate(PROMPTS + 100, max_new_tokens=3)
        model.generate(PROMPTS, max_new_tokens=3)

    assert kinds(watched(job)) == "pdd"


LOOPS = {
    "with a cache": ([9, 1, 1, 1, 5, 1, 1], "pdddpdd"),
    "after a trial call": ([9, 9, 1, 1], "ipdd"),
    "with no cache, up to a full context": ([*range(3, 12), 11, 11], "p" + "d" * 10),
    "sentences of any length": ([4, 5, 6, 1, 9, 9, 2], "i" * 7),
    "single tokens alone": ([1] * 4, "i" * 4),
}


@pytest.mark.parametrize(("lengths", "expected"), LOOPS.values(), ids=LOOPS)
def test_own_loops_are_told_by_their_inputs(lengths, expected):
    embed, head = nn.Embedding(4, 4), nn.Linear(4, 4)
    profile = watched(lambda: [head(embed(torch.zeros(1, length, dtype=int))[:, -1:]) for length in lengths])
    assert kinds(profile) == expected


def test_marked_steps_keep_their_bounds(model):
    def job():
        for length in (9, 1, 1):
            model(PROMPTS[:, :length])
            stepscope.step()
        model.generate(PROMPTS, max_new_tokens=3)
        stepscope.step()

    assert kinds(watched(job)) == "pddi"


@pytest.mark.slow
def test_a_long_input_and_twenty_single_tokens(tmp_path):
    body = """
        model = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        with torch.no_grad():
            for length in [256] + [1] * 20:
                model(torch.ones(1, length, 16))
    """
    run = programs.record(tmp_path, body, report=True)
    assert run.kinds == "p" + "d" * 20
    summary = run.profile.summary()
    assert [(row["kind"], row["steps"]) for row in summary["kinds"]] == [("decode", 20), ("prefill", 1)]
    assert summary["generation"]["time_to_first_token_ns"] == run.steps[0]["duration_ns"]
    assert run.sql("SELECT DISTINCT shapes LIKE '[[1, 1, 16]%' FROM events WHERE name = 'aten::linear'") == [(True,)]
    assert "Time to first token" in run.process.stderr
    assert "the model's first call" in " ".join(run.process.stderr.split())
