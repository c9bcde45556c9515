"""Samples continuations of short melodies from a GPT-2 over note events."""

from collections import Counter

import torch
from stopwatch import tick
from transformers import GPT2Config, GPT2LMHeadModel

EVENTS = 160
OPENING = 4
NEW_EVENTS = 8
BATCH_SIZE = 36
STEPS = 42


class Composer:
    def __init__(self):
        config = GPT2Config(
            vocab_size=EVENTS, n_positions=64, n_embd=256, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0
        )
        self.model = GPT2LMHeadModel(config).eval()

    @torch.inference_mode()
    def extend(self, openings, temperature=0.9):
        melody, latest, past = openings, openings, None
        for _ in range(NEW_EVENTS):
            output = self.model(input_ids=latest, cache=past, use_cache=True, logits_to_keep=1)
            past = output.cache
            top = (output.logits[:, -1] / temperature).topk(16)
            latest = top.indices.gather(1, torch.multinomial(top.values.softmax(-1), 1))
            melody = torch.cat([melody, latest], dim=1)
        return melody


def requests():
    for _ in range(STEPS):
        tonic = torch.randint(48, 72, (BATCH_SIZE, 1))
        yield tonic + torch.randint(-4, 5, (BATCH_SIZE, OPENING)).cumsum(1)


def main():
    torch.set_num_threads(1)
    torch.manual_seed(21)
    composer = Composer()
    songbook, intervals = [], Counter()
    for openings in requests():
        melodies = composer.extend(openings)
        songbook += melodies.tolist()
        intervals.update((melodies.diff(dim=1) % 12).flatten().tolist())
        tick()
    print(len(songbook), "melodies; commonest intervals:", intervals.most_common(3))


if __name__ == "__main__":
    main()
