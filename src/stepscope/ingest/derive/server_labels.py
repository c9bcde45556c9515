"""What vLLM's and SGLang's labels say about a step, and about a graph that is being captured."""

import re
from typing import NamedTuple

_NUMBER = r"(\d{1,12})"
# The detailed form puts all tokens first, and `sq` before each group's.
_GROUP = rf"{_NUMBER}\((?:sq)?{_NUMBER}\w*\)"
_VLLM = re.compile(rf"execute_(?:\d+_)?context_{_GROUP}_generation_{_GROUP}.*")
_EARLY_VLLM = re.compile(rf"execute_new_{_NUMBER}_cached_{_NUMBER}")
_SGLANG = re.compile(rf"step\[([A-Z][A-Z_\d]*) bs={_NUMBER}(?: toks={_NUMBER})?(?: .*)?\]")
_SGLANG_MODES = {
    **dict.fromkeys(("EXTEND", "SPLIT_PREFILL"), "prefill"),
    **dict.fromkeys(("DECODE", "TARGET_VERIFY"), "decode"),
    "MIXED": "mixed",
}
_CAPTURE = re.compile(rf"capture_{_NUMBER}_[A-Z_]+")


class Batch(NamedTuple):
    """`size` is what the server chooses a graph by, if the label tells."""

    kind: str
    requests: int
    size: int | None


def served_batch(label: str) -> Batch | None:
    if found := _VLLM.fullmatch(label):
        prompts, prompt_tokens, running, running_tokens = map(int, found.groups())
        return Batch(_kind(prompts, running), prompts + running, prompt_tokens + running_tokens)
    if found := _EARLY_VLLM.fullmatch(label):
        prompts, running = map(int, found.groups())
        return Batch(_kind(prompts, running), prompts + running, None)
    if found := _SGLANG.fullmatch(label):
        mode, requests, tokens = found.groups()
        size = int(tokens) if tokens else int(requests) if mode == "DECODE" else None
        return Batch(_SGLANG_MODES.get(mode, "other"), int(requests), size)
    return None


def captured_size(label: str) -> int | None:
    found = _CAPTURE.fullmatch(label)
    return int(found[1]) if found else None


def _kind(prompts: int, running: int) -> str:
    return "mixed" if prompts and running else "prefill" if prompts else "decode" if running else "other"
