"""What a finding asks the user to do.

A remedy holds the arguments that applying it would need, and its `sentence` is the finding's `fix`. A sentence may name
other things to try as well. `Advice` is for a change that only a person can make.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, Protocol


class Remedy(Protocol):
    @property
    def sentence(self) -> str: ...


class Switch(Enum):
    """The remedies that take no argument."""

    PINNED_MEMORY = "Pass pin_memory=True to the DataLoader, and non_blocking=True to .to()."
    INFERENCE_MODE = (
        "Run it under torch.no_grad(), or torch.inference_mode() if training uses none of its results. That also frees "
        "its activations at once."
    )
    ANOMALY_MODE_OFF = "Remove torch.autograd.set_detect_anomaly(True), or detect_anomaly()."
    CHANNELS_LAST = (
        "Call model.to(memory_format=torch.channels_last) before the optimizer is made. Where forward flattens with "
        "view(), use reshape()."
    )
    USE_CACHE = (
        "Pass the model only the new token and its cache of keys and values, or call generate() with use_cache=True."
    )
    DYNAMIC_PADDING = (
        'Pad each batch only to its own longest sequence, as padding="longest" or pad_sequence does, and put sequences '
        "of like length together."
    )
    LARGER_BATCHES = (
        "Give the model 16 or more items at a time, padded if their lengths differ, wherever that many are at hand."
    )
    LAST_LOGITS = (
        "Take the positions that are needed before the last layer, and apply it only to those. Hugging Face's models "
        "take logits_to_keep for that."
    )
    CHECKPOINTING_OFF = "Turn activation checkpointing off, or keep it for only some of the layers."
    FLUSH_DENORMALS = "Call torch.set_flush_denormal(True) before any other use of torch, so that every thread has it."
    KEEP_CACHED_MEMORY = (
        "Remove torch.cuda.empty_cache(). torch empties its cache by itself before it runs out of memory."
    )
    CUDNN_BENCHMARK_OFF = "Set torch.backends.cudnn.benchmark = False, or pad inputs to a few fixed sizes."
    SKIP_COLLECTIONS = "Remove gc.collect(), or call it once in hundreds of steps. Tensors are freed without it."
    FREEZE_HEAP = (
        "Call gc.freeze() after set-up, or raise gc.set_threshold(). Or keep fewer small objects: this line was "
        "allocating when collections began."
    )

    @property
    def sentence(self) -> str:
        return self.value


@dataclass(frozen=True)
class Advice:
    sentence: str


@dataclass(frozen=True)
class LoaderOption:
    name: str
    value: bool | int

    @property
    def sentence(self) -> str:
        return f"Pass {self.name}={self.value} to the DataLoader."


@dataclass(frozen=True)
class WorkerCount:
    """Change the number of a loader's workers. `current` is None if there are some but they were not sampled."""

    setting: str  # This is `num_workers`, or a framework's name for it.
    current: int | None
    wanted: int

    @property
    def sentence(self) -> str:
        if self.wanted == 0:
            prefix = self.setting.removesuffix("num_workers")
            return (
                f"Set {self.setting}=0, without {prefix}persistent_workers or {prefix}prefetch_factor, or return fewer "
                "and smaller tensors from the dataset."
            )
        if self.current == 0:
            return f"Do this work once and cache it, do it for a whole batch at a time, or set {self.setting}."
        return (
            f"The workers cannot keep up. Make this work cheaper, or do it once and cache it, or raise {self.setting}."
        )


@dataclass(frozen=True)
class OptimizerOption:
    """Set an option to True where the optimizer of this class in torch.optim is made."""

    optimizer: str
    name: Literal["fused", "foreach"]

    @property
    def sentence(self) -> str:
        instead = ", in place of any foreach=True" if self.name == "fused" else ""  # The two together are refused.
        return f"Pass {self.name}=True to torch.optim.{self.optimizer}{instead}."


@dataclass(frozen=True)
class SparseGradients:
    table: tuple[int, ...]  # The shape of the embedding's weight.

    sentence = (
        "Pass sparse=True to the embedding, and give its weight an optimizer of its own: SparseAdam, or SGD without "
        "weight_decay or fused. Leave it out of clip_grad_norm_."
    )


@dataclass(frozen=True)
class FreezeWeights:
    within: str | None  # The module that holds all the weights that are in no optimizer.

    sentence = (
        "Call requires_grad_(False) on the weights that are not trained, or run that part under torch.no_grad() if no "
        "trained layer comes before it."
    )


@dataclass(frozen=True)
class Autocast:
    device_type: str
    dtype: str
    has_tf32: bool

    @property
    def sentence(self) -> str:
        otherwise = ', or call torch.set_float32_matmul_precision("high")' if self.has_tf32 else ""
        scaling = " Training in float16 needs a torch.amp.GradScaler." if self.dtype == "float16" else ""
        return (
            f'Run forward under torch.autocast("{self.device_type}", torch.{self.dtype}){otherwise}.{scaling} '
            "Check that the results hold up."
        )


@dataclass(frozen=True)
class Float32:
    instead_of: str

    @property
    def sentence(self) -> str:
        if self.instead_of == "float64":
            return "Convert the data and the model with .float(). NumPy makes float64 arrays unless told otherwise."
        if self.instead_of == "complex128":  # float() would drop the imaginary parts.
            return "Convert complex tensors with .cfloat(), and the others with .float()."
        return "Compute in float32 here."


@dataclass(frozen=True)
class Compile:
    """Call torch.compile with these arguments."""

    mode: Literal["default", "reduce-overhead"] = "default"
    dynamic: bool | None = None
    is_on: bool = True

    @property
    def sentence(self) -> str:
        if not self.is_on:
            return "Leave torch.compile off for a run this short. In a longer one, pad inputs to fewer shapes."
        if self.dynamic:
            return "Pad inputs to a few fixed shapes, or give torch.compile dynamic=True."
        if self.mode == "reduce-overhead":
            return f'Use torch.compile(mode="{self.mode}") or CUDA graphs, or a larger batch.'
        return "Fuse them with torch.compile, or call a fused operator such as F.rms_norm."


@dataclass(frozen=True)
class ThreadCount:
    threads: int

    @property
    def sentence(self) -> str:
        return (
            f"Call torch.set_num_threads({self.threads}), or set OMP_NUM_THREADS={self.threads} if the program sets no "
            "number itself."
        )


@dataclass(frozen=True)
class UnsetVariable:
    name: str

    @property
    def sentence(self) -> str:
        return f"Unset {self.name}."


@dataclass(frozen=True)
class NoSync:
    batches: int  # The number whose gradients are accumulated in a step.

    sentence = (
        "While accumulating, run forward and backward of all but the last batch under model.no_sync(). With "
        "fully_shard, call model.set_requires_gradient_sync(is_last_batch) before each."
    )
