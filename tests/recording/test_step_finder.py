"""Odd loops, written as a word per call; real ones are in test_steps.py."""

import numpy as np
import pytest

from stepscope.contract.layout import Call, Mode
from stepscope.ingest.derive.steps.finder import find_steps
from stepscope.ingest.recording import Calls, Process, Recording

LEARNING = Mode.GRAD | Mode.TRAINING
WORDS = {
    "fetch": (Call.FETCH, 1, 0),
    "end": (Call.LOADER, 1, 0),
    "vfetch": (Call.FETCH, 2, 0),
    "vend": (Call.LOADER, 2, 0),
    "model": (Call.FORWARD, 3, LEARNING),
    "eval": (Call.FORWARD, 3, 0),
    "nograd": (Call.FORWARD, 3, Mode.TRAINING),
    "act": (Call.FORWARD, 3, 0),
    "frozen": (Call.FORWARD, 3, Mode.GRAD),
    "other": (Call.FORWARD, 4, 0),
    "back": (Call.BACKWARD, 0, 0),
    "opt": (Call.OPTIMIZER, 5, 0),
    "opt2": (Call.OPTIMIZER, 6, 0),
    "mark": (Call.STEP, 0, 0),
}
TRAIN = "fetch model back opt"

# Each case lists its steps; calls in brackets belong to none.
CASES = {
    "a second optimizer that steps once": ["model back opt", "model back opt model back opt2", "model back opt"],
    "a critic that steps more often": ["model back opt " * 3 + "model back opt2"] * 3 + ["model back opt"],
    "acting and learning by turns": ["act " * 8 + "model back opt model back opt"] * 3,
    "a few actions for each update, some of them random": ["model back opt"] + ["act act other model back opt"] * 3,
    "small evaluations from the start, beside a loader": (["act"] * 8 + [TRAIN] * 2) * 2,
    "small evaluations from the start to the end": ["act"] * 8 + (["model back opt"] * 3 + ["act"] * 8) * 2,
    "evaluation from the start, in full batches": (["eval"] * 8 + ["model back opt"] * 2) * 2,
    "evaluation in small batches, after training": (["model back opt"] * 2 + ["act"] * 8) * 2,
    "one optimizer replaces another": ["model back opt"] * 2 + ["model back opt2"] * 2,
    "two optimizers after one backward": ["model back opt opt2"] * 3,
    "accumulation left unfinished": ["fetch model back fetch model back opt"] * 2 + ["[fetch model back]"],
    "an epoch that ends amid accumulation": [
        *["fetch model back fetch model back opt"] * 3,
        "[fetch model back end]",
        "vend vfetch eval",
        "vfetch eval vend",
        "end fetch model back opt",
    ],
    "accumulated batches fetched together": ["end fetch fetch model back model back opt"] * 2,
    "a pass over the data before those": ["[end fetch fetch end]", "end fetch fetch model back model back opt"],
    "a pass over the data first": ["[end fetch fetch fetch end]", f"end {TRAIN}", TRAIN],
    "evaluation after every step": ["model back opt", "eval"] * 3,
    "evaluation without eval()": [TRAIN] * 3 + ["vfetch nograd", "vfetch nograd vend", TRAIN],
    "evaluation without no_grad": [TRAIN] * 3 + ["vfetch frozen", "vfetch frozen vend", TRAIN],
    "evaluation without either": [TRAIN] * 3 + ["vfetch model", "vfetch model vend", TRAIN],
    "a second loader in every step": ["vfetch model fetch model back opt"] * 3,
    "eval() never undone": [TRAIN] * 3 + ["vfetch eval", "vfetch eval vend", "fetch frozen back opt"],
    "a target network": ["other model back opt"] * 3,
    "an extra forward in some steps": [
        TRAIN,
        "fetch nograd model back opt",
        TRAIN,
        "fetch model back nograd opt",
        TRAIN,
    ],
    "two losses and no optimizer": ["model back back"] * 3,
    "generation for each batch": ["fetch eval eval eval"] * 3,
    "one batch reused": ["fetch eval", "eval", "eval"],
    "batches loaded beforehand": ["[fetch fetch fetch end]", "eval", "eval", "eval"],
    "an encoder that runs once": ["[other]", "eval", "eval"],
    "a loader alone": ["end fetch", "fetch", "fetch end"],
    "marks at the bottom": ["model back opt model back opt mark"] * 2 + ["[eval]"],
    "marks at the top": ["[fetch mark]", "model back opt fetch mark", "model back opt"],
}


@pytest.mark.parametrize("expected", CASES.values(), ids=CASES)
def test_steps_hold_the_calls_they_should(expected):
    words = " ".join(expected).replace("[", "").replace("]", "").split()
    call, key, mode = np.array([WORDS[word] for word in words]).T
    start = 10 * np.arange(len(words))
    steps = find_steps(
        Recording(Process("")),
        Calls(start, start + 5, call, key, mode, np.array([1 if word == "act" else 8 for word in words])),
        0,
    )
    found = [
        " ".join(word for word, at in zip(words, start, strict=True) if first <= at < last)
        for first, last in zip(steps.start, steps.end, strict=True)
    ]
    assert found == [step for step in expected if not step.startswith("[")]
