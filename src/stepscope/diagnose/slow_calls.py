"""Names the library call in which sampled time lies, with the advice for those that are known to be slow."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from stepscope.analyses.common.stacks import Line, StackFrame, below_user_code
from stepscope.diagnose.activities import place_of
from stepscope.diagnose.candidates import heaviest_line

_MUCH_OF_THE_TIME = 0.4
# These run the loop or the loader, and are not what is slow in it.
_CALLERS = ("torch", "lightning", "pytorch_lightning", "accelerate", "transformers", "tqdm", "contextlib")


class Stack(NamedTuple):
    frames: Sequence[StackFrame]
    callee: str | None
    ns: float


class SlowCall(NamedTuple):
    name: str
    advice: str | None
    share: float
    place: Line | None


class _Known(NamedTuple):
    """`pattern` is sought in each of a stack's frames, as `file:function`, and in its callee, as `:callee`."""

    pattern: re.Pattern[str]
    name: str | None  # None names it by the library's function, or by the callee.
    advice: str


_ARRAYS_ONCE = "Turn the columns into arrays once, with to_numpy(), and index those, a batch at a time if you can."
_DECODE_ONCE = "Decode and resize each file once and keep the arrays, or store the files at the size that is used."
_KNOWN = [
    _Known(re.compile(pattern), name, advice)
    for pattern, name, advice in (
        (r"pandas/.*:_iLocIndexer", "DataFrame.iloc", _ARRAYS_ONCE),
        (r"pandas/.*:_LocIndexer", "DataFrame.loc", _ARRAYS_ONCE),
        (r"pandas/io/", None, "Read the file once, and keep its columns as arrays."),
        (r"pandas/core/(indexing|frame|series|generic|base)\.py", None, _ARRAYS_ONCE),
        (
            r"^:(torch\.)?(cuda\.)?((as_)?tensor|\w*Tensor)$",
            "{callee}, which copies a list one number at a time",
            "Join the parts with np.stack or np.asarray, and pass that to torch.from_numpy. Or keep them in one array.",
        ),
        (r"PIL/(ImageFile|\w+ImagePlugin)\.py|PIL/Image\.py:open", "PIL's image decoder", _DECODE_ONCE),
        (r"torchvision/io/image\.py", "torchvision's image decoder", _DECODE_ONCE),
        (r"^:(cv2?\.)?im(read|decode)$|/imageio/|skimage/io/", "{callee}, an image decoder", _DECODE_ONCE),
        (
            r"/soundfile\.py|librosa/core/audio\.py|torchaudio/_backend|/torchcodec/",
            None,
            "Decode and resample each file once, and keep the arrays.",
        ),
        (
            r"sklearn/metrics/|/torchmetrics/|/(sacrebleu|jiwer|rouge_score)/",
            None,
            "Compute the metric once an epoch, or in every hundredth step.",
        ),
        (
            r"transformers/tokenization_",
            "the tokenizer",
            "Tokenize the texts once ahead, or a whole batch in one call.",
        ),
    )
]


def slow_call(stacks: Iterable[Stack]) -> SlowCall | None:
    """Return the call that takes much of these stacks' time, if one does. Those with one fix count together."""
    by_cause: dict[str, list[tuple[str, str | None, Stack]]] = defaultdict(list)
    in_all = 0.0
    for stack in stacks:
        in_all += stack.ns
        if named := _named(stack):
            by_cause[named[1] or named[0]].append((*named, stack))
    calls = max(by_cause.values(), key=lambda own: sum(stack.ns for *_, stack in own), default=[])
    if (ns := sum(stack.ns for *_, stack in calls)) <= _MUCH_OF_THE_TIME * in_all:
        return None
    names: Counter[str] = Counter()
    for name, _, stack in calls:
        names[name] += round(stack.ns)
    place = heaviest_line((place_of(stack.frames), stack.ns) for *_, stack in calls)
    return SlowCall(names.most_common(1)[0][0], calls[0][1], ns / in_all, place)


def _named(stack: Stack) -> tuple[str, str | None] | None:
    inner = [frame for frame in below_user_code(stack.frames) if frame.file]
    texts = [f"{frame.file}:{frame.function}" for frame in inner] or [f":{stack.callee}"]
    called = next(
        (frame.in_words for frame in inner if frame.library not in _CALLERS and "<" not in frame.function), None
    )
    for pattern, name, advice in _KNOWN:
        if any(map(pattern.search, texts)):
            return (name or "{callee}").format(callee=called or stack.callee), advice
    is_a_librarys = not inner and (stack.callee or "").partition(".")[0] in ("np", "numpy", "cv2")
    plain = stack.callee if is_a_librarys else called if inner and inner[0].library not in _CALLERS else None
    return (plain, None) if plain else None
