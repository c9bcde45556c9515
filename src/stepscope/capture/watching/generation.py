"""Logs what splits text generation into steps: each token of `generate()`, and how long a model's input is."""

from collections.abc import Callable
from typing import Any

from stepscope.capture.process.log import Log, now
from stepscope.capture.torch_internals import batches
from stepscope.contract.warnings import CONCURRENT_GENERATION, SEVERAL_TOKENS_A_STEP


class Generation:
    def __init__(self, log: Log) -> None:
        self.depth = 0  # an assistant model generates inside the main one's call
        self.has_run_model = False  # since the last token
        self.is_decoding = False  # the last token was not a generation's first
        self.passed_over: set[int] = set()  # the threads whose generations are ignored
        self._log = log
        self._since = 0
        self._sequences = self._written = self._input_length = -1

    def begin(self, inputs: object, texts_per_prompt: int, moment: int) -> None:
        self._since, self._sequences, self._written = moment, batches.batch_size(inputs) * texts_per_prompt, -1
        self.has_run_model = False

    def end(self, *_: object) -> None:
        self.depth -= 1

    def pass_over(self, thread: int) -> Callable[..., None] | None:
        """Ignore a thread's whole generation, whose second half alone would look like other steps. Return its end."""
        if thread in self.passed_over:
            return None
        message = "generate() ran on several threads at once. Only one call at a time is counted in steps and rates."
        self._log.notice(CONCURRENT_GENERATION, message)
        self.passed_over.add(thread)
        return lambda *_: self.passed_over.discard(thread)

    def add_token(self, text_so_far: object, moment: int) -> None:
        written, is_first = max(batches.sequence_length(text_so_far, {}), 0), self._written < 0
        tokens = 1 if is_first else max(written - self._written, 1)
        if tokens > 1:
            message = "Some decode steps made several tokens, so the time per token is that of such a step."
            self._log.notice(SEVERAL_TOKENS_A_STEP, message)
        self._log.add(("tokens", (self._since, moment, int(is_first), max(tokens * self._sequences, -1))))
        self._since, self._written = moment, written
        self.has_run_model, self.is_decoding = False, not is_first

    def model_called(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note a call. A program's own loop shows only in its inputs: a long one, and then a token at a time."""
        if self.depth:
            self.has_run_model = True
        elif (length := batches.sequence_length(args, kwargs)) != self._input_length:
            self._input_length = length
            self._log.add(("input_lengths", (now(), length)))
