"""Suggests commit subjects for tokenised diffs with a GPT-NeoX model read from a saved checkpoint.

https://github.com/databrickslabs/dolly/issues/126
"""

import tempfile

import torch
from stopwatch import FIXED, tick
from transformers import AutoModelForCausalLM, GPTNeoXConfig, GPTNeoXForCausalLM

VOCAB = 2048
CONTEXT = 40
NEW_TOKENS = 8
BATCH_SIZE = 2
STEPS = 42


def export_checkpoint(folder):
    config = GPTNeoXConfig(
        vocab_size=VOCAB,
        hidden_size=192,
        intermediate_size=768,
        num_hidden_layers=3,
        num_attention_heads=4,
        max_position_embeddings=128,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
        use_cache=FIXED,  # planted: kv_cache_off
    )
    GPTNeoXForCausalLM(config).save_pretrained(folder)


class SubjectWriter:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder).eval()  # planted: kv_cache_off
        self.words = [f"tok{i}" for i in range(VOCAB)]

    def __call__(self, diffs):
        ids = torch.stack([diff[-CONTEXT:] for diff in diffs])
        options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": NEW_TOKENS, "do_sample": False}
        output = self.model.generate(ids, **options)  # planted: kv_cache_off
        return [" ".join(self.words[i] for i in row if i > 2) for row in output[:, CONTEXT:].tolist()]


def pending_diffs():
    for _ in range(STEPS):
        sizes = torch.randint(CONTEXT, 400, (BATCH_SIZE,)).tolist()
        yield [torch.randint(3, VOCAB, (size,)) for size in sizes]


def main():
    torch.set_num_threads(1)
    torch.manual_seed(17)
    subjects = []
    with tempfile.TemporaryDirectory() as folder:
        export_checkpoint(folder)
        writer = SubjectWriter(folder)
        for diffs in pending_diffs():
            subjects += writer(diffs)
            tick()
    print(len(subjects), "subjects; the last is:", subjects[-1])


if __name__ == "__main__":
    main()
