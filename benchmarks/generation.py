"""Are the time to the first token and the time per token those that a streamer sees? It downloads DistilGPT2.

It needs transformers. The streamer takes its timestamps in the same run, on one thread. The first call is slow, and is
left out.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import stepscope

_PROMPT_TOKENS, _NEW_TOKENS = 61, 12


class Streamer:
    """It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[int] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter_ns())

    def end(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=6)
    options = parser.parse_args()
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt, streamers = torch.randint(50_000, (1, _PROMPT_TOKENS)), [Streamer() for _ in range(options.calls)]
    with tempfile.TemporaryDirectory() as folder:
        with stepscope.profile(folder, collectors=[]) as profile:
            for streamer in streamers:
                model.generate(prompt, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, streamer=streamer)
        ours = profile.load().summary().generation
    gaps = [[later - earlier for earlier, later in pairwise(each.times)] for each in streamers[1:]]
    first, later = median(each[0] for each in gaps), median(gap for each in gaps for gap in each[1:])
    print(f"first token: {ours['time_to_first_token_ns'] / 1e6:.1f} ms, by the streamer {first / 1e6:.1f}")
    print(f"per token: {ours['time_per_token_ns'] / 1e6:.1f} ms, by the streamer {later / 1e6:.1f}")


if __name__ == "__main__":
    main()
