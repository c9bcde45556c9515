"""Scores a small Qwen2 language model on four-way multiple-choice questions.

https://github.com/karpathy/nanoGPT/issues/42
"""

import torch
from stopwatch import FIXED, tick
from transformers import Qwen2Config, Qwen2ForCausalLM

VOCAB = 24000
CHOICE_TOKENS = [32, 33, 34, 35]
BATCH_SIZE = 4
STEPS = 56

torch.set_num_threads(1)
torch.manual_seed(6)

config = Qwen2Config(
    vocab_size=VOCAB,
    hidden_size=192,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=6,
    num_key_value_heads=2,
    max_position_embeddings=256,
    tie_word_embeddings=True,
    pad_token_id=0,
    use_cache=False,
)
model = Qwen2ForCausalLM(config).eval()

questions = [
    {
        "tokens": torch.randint(100, VOCAB, (length,)),
        "answer": int(torch.randint(4, ())),
        "subject": ("history", "biology", "law")[number % 3],
    }
    for number, length in enumerate(torch.randint(44, 64, (STEPS * BATCH_SIZE,)).tolist())
]
questions.sort(key=lambda question: len(question["tokens"]), reverse=True)


def encode(batch):
    rows = [question["tokens"] for question in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left")
    mask = (ids != 0).long()
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


marks = {}
with torch.inference_mode():
    for start in range(0, len(questions), BATCH_SIZE):
        batch = questions[start : start + BATCH_SIZE]
        inputs = encode(batch)
        output = model(**inputs, logits_to_keep=1) if FIXED else model(**inputs)  # planted: unread_result
        choices = output.logits[:, -1, CHOICE_TOKENS]  # planted: unread_result
        for question, guess in zip(batch, choices.argmax(1).tolist(), strict=True):
            marks.setdefault(question["subject"], []).append(guess == question["answer"])
        tick()

for subject, results in sorted(marks.items()):
    print(f"{subject}: {sum(results) / len(results):.1%}")
