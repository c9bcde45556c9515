"""Samples continuations of melodies from a GPT-2 over note tokens and reports their pitch statistics.

https://github.com/lm-sys/FastChat/issues/1890
"""

import argparse
from collections import Counter

import torch
from stopwatch import FIXED, tick
from transformers import GPT2Config, GPT2LMHeadModel

NOTE_NAMES = ["C", "C#", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B"]
NUM_PITCHES = 128


def build_parser():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-primers", type=int, default=96)
    parser.add_argument("--primer-length", type=int, default=32)
    parser.add_argument("--new-notes", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--temperature", type=float, default=0.9)
    parser.add_argument("--top-k", type=int, default=20)
    return parser


def load_model():
    config = GPT2Config(
        vocab_size=NUM_PITCHES, n_positions=128, n_embd=160, n_layer=3, n_head=4, bos_token_id=0, eos_token_id=0
    )
    return GPT2LMHeadModel(config).eval()


def make_primers(count, length):
    intervals = torch.randint(-3, 4, (count, length))
    return (60 + intervals.cumsum(1)).clamp(1, NUM_PITCHES - 1)


def sample_top_k(logits, k, temperature):
    values, indices = logits.topk(k)
    return indices.gather(1, torch.multinomial((values / temperature).softmax(-1), 1))


@torch.inference_mode()
def continue_melodies(model, primers, args):
    notes, past = primers, None
    for _ in range(args.new_notes):
        if FIXED:
            fresh = notes if past is None else notes[:, -1:]
            output = model(fresh, past_key_values=past, use_cache=True, logits_to_keep=1)
            past = output.past_key_values
        else:
            output = model(notes, use_cache=False, logits_to_keep=1)  # planted: kv_cache_off
        chosen = sample_top_k(output.logits[:, -1], args.top_k, args.temperature)
        notes = torch.cat([notes, chosen], 1)
    return notes[:, primers.size(1) :]


def pitch_classes(melodies):
    return Counter(NOTE_NAMES[pitch % 12] for pitch in melodies.flatten().tolist())


def main():
    args, _ = build_parser().parse_known_args()
    torch.set_num_threads(1)
    torch.manual_seed(17)
    model = load_model()
    histogram = Counter()
    for primers in make_primers(args.num_primers, args.primer_length).split(args.batch_size):
        histogram += pitch_classes(continue_melodies(model, primers, args))
        tick()
    print("most common pitch classes:", histogram.most_common(5))


if __name__ == "__main__":
    main()
