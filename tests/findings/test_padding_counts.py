"""Which tables of token ids are taken for padded."""

import torch

from stepscope.capture.inspection.padding import PaddingCounter


def real_positions(ids):
    counter = PaddingCounter()
    counter.look_at("input", ids, is_outermost=True)
    (batch,) = counter.result(with_devices=False)
    return batch.real


def test_a_run_of_one_character_in_a_text_is_no_padding():
    ids = torch.arange(16 * 64).flip(0).reshape(16, 64) + 1
    ids[-1, 8:40] = ids[-2, 8] = ids[3, 40:43] = 0  # Read down the columns, a line of dashes ends 32 sequences.
    assert real_positions(ids) == 16 * 64


def test_padding_may_be_a_token_that_also_ends_each_turn():
    ids = torch.arange(16 * 64).flip(0).reshape(16, 64) + 1
    ids[:, 10] = ids[:8, 40:] = ids[9:, 40:] = 0
    assert real_positions(ids) == 64 + 15 * 40
