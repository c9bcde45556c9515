"""What `stepscope tune` and the processes of its trials say to each other.

The launcher puts a `TrialPlan` into the manifest. A recording answers with a `Survey`, in a file. A timed trial
connects to the plan's socket and sends a `Lap`. Each line that it is sent then is a number of steps to run before the
next `Lap`, or 0 to ask for its `Evidence`. None of this is stored, so the format can change freely.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

SURVEY = "survey.json"
REACHED = "reached.txt"
# The keywords that `torch.utils.checkpoint.checkpoint` takes for itself.
CHECKPOINT_OPTIONS = ("use_reentrant", "preserve_rng_state", "context_fn", "determinism_check", "debug", "early_stop")

Scalar = bool | int | float | str | None


@dataclass(frozen=True)
class Override:
    """A change that is made inside the running program, because its source has no place for it.

    - `keywords` passes `values` to the calls named `target`, and `skip` leaves those calls out.
    - `call` calls the function at `target` with `arguments`, and `assign` gives that attribute their one value.
    - `method` calls the method `target` of a model's part, and `around` runs the model inside the context `target`.
    """

    kind: Literal["keywords", "skip", "call", "assign", "method", "around"]
    target: str
    arguments: tuple[Scalar, ...] = ()
    values: dict[str, Scalar] = field(default_factory=dict)  # A text such as "torch.bfloat16" stands for that object.
    number: int | None = None  # Of the model, or of the place that makes the call. None stands for all.
    path: str = ""  # Of the part within its model.


@dataclass(frozen=True)
class TrialPlan:
    socket: str = ""  # It is empty for the recording.
    enough: list[tuple[float, int]] = field(default_factory=list)  # Any of these seconds and steps ends the recording.
    most_stretch: float = 1  # After a slow start those seconds are longer, by at most this factor.
    step_source: tuple[int, int] = (0, 0)
    warmup_steps: int = 0
    steps_between_outputs: int = 1
    equalises_draws: bool = False  # It cancels the ways in which a change can make torch draw other random numbers.
    samples_variables: bool = False
    samples_rows: bool = False
    result_names: list[str] = field(default_factory=list)  # Of the variables in which the loop gathers its results.
    counted: tuple[int, int] | None = None  # A model, and how many of its samples count as a step.
    wanted_lines: dict[str, list[int]] = field(default_factory=dict)  # Those of them that run are noted in `REACHED`.
    nudge: float = 0  # The relative noise that a control's weights get.
    changed_files: list[str] = field(default_factory=list)  # Their names, without folders.
    overrides: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    """An expression in the user's code. No two calls end at the same place."""

    file: str
    line: int
    end_line: int
    end_byte: int  # Within the line, as UTF-8.


@dataclass
class SeenCall:
    """The calls of one kind that one place made."""

    name: str
    number: int  # Among the places that make such calls.
    site: Site | None
    is_direct: bool  # The site itself makes the call, and not a library below it.
    is_torchs: bool = False  # torch's compiler makes it, for its own ends.
    settings: dict[str, Scalar] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)  # Of a constructor, in order.
    calls_in_loop: int = 0
    most_items: int = 0  # In the list of inputs that one call was given.


@dataclass(frozen=True)
class Padding:
    """The last columns of a batch, in which each tensor holds one value throughout."""

    values: list[tuple[str | int, int]]  # With each tensor's key or place in the batch.
    share: float  # Of the columns.


@dataclass
class SeenLoader:
    made: SeenCall
    is_iterable: bool
    fetched_at: Site | None = None
    starts: int = 0
    batches: int = 0
    padding: list[Padding] = field(default_factory=list)  # Of its first batches.
    wait_share: float = 0  # Of the loop's time, with the starts.
    start_share: float = 0
    cpu_share: float = 0  # Of the wait.

    @property
    def is_reused(self) -> bool:
        """Whether one loader serves several epochs."""
        return self.starts > 1 and not self.made.calls_in_loop


@dataclass
class SeenOptimizer:
    made: SeenCall
    kind: str
    accepts: list[str]  # Those of `fused` and `foreach` that its class takes.
    share: float = 0


@dataclass
class ModelPart:
    path: str
    made: list[Site]  # The user's calls that led to it, innermost first, but for those that made others like it.
    is_torchs: bool = False  # Its class is one of torch's own.


@dataclass
class ModelCall:
    site: Site | None
    is_direct: bool  # The site itself calls the model, and not a library below it.
    with_graph: int = 0
    differentiated: int = 0
    in_training: int = 0
    in_inference_mode: int = 0
    in_a_row: int = 0  # With no backward since the last call from here, as in an evaluation.
    returns_a_tensor: bool = False
    returns_a_loss: bool = False
    logit_positions: int = 0  # The most for which a Hugging Face model has returned logits.


@dataclass
class SeenModel:
    """A module that the program calls from outside any other."""

    number: int
    parts: list[ModelPart]  # What runs when it is called: itself, or under Lightning its children.
    made: list[Site]
    calls: list[ModelCall]
    dtype: str
    kernel_ranks: list[int]  # 4 if it convolves images, and 5 if it convolves volumes.
    is_channels_last: bool
    is_data_parallel: bool
    attention: str | None  # Of a Hugging Face model.
    logits_option: str | None  # The keyword with which such a model keeps only the last logits.
    untrained: list[ModelPart]  # These get gradients that no optimizer uses.
    sparse_candidates: list[ModelPart]  # Large embeddings whose optimizer would treat sparse gradients alike.
    batch_size: int = 0  # The commonest.
    samples: int = 0  # In all its calls up to the end of the last step.


@dataclass(frozen=True)
class Batching:
    """A change of the number of samples in each call of a model."""

    model: int
    present: int
    wanted: int
    samples: int  # The program is known to have this many.


@dataclass(frozen=True)
class Precision:
    """The machine epsilon of each thing that can be made less precise."""

    weights: float = 0
    autocast: float = 0
    matmul: float = 0
    convolution: float = 0


@dataclass
class Survey:
    """What the program uses and leaves unused, as its recording saw it."""

    step_source: tuple[int, int]
    steps: int
    has_ended: bool
    setup_ns: int  # From the interpreter's start to the first call of a loader or a model.
    lead_ns: int  # From the interpreter's start to the end of the first step.
    loop_ns: int  # From there on.
    rank: int
    world_size: int  # It is 0 without a process group.
    cores: int
    threads: int
    device_type: str
    device_uuid: str
    has_bfloat16: bool
    has_tf32: bool
    tunes_cudnn: bool  # It does so already, or has asked for deterministic algorithms.
    precision: Precision
    host_bytes: int
    device_bytes: int
    device_free_bytes: int
    loop: list[Site]  # The user's stack as a step ends, outermost first.
    backward: Site | None
    backwards_per_step: float
    always_reduces: bool  # No data-parallel model was ever called under `no_sync`.
    page_faults: int  # In the loop.
    compiles: bool
    compile_ns: int
    recompilations: int
    is_seeded: bool  # By the program itself.
    model_draws: bool  # Random numbers, as dropout does.
    calls: list[SeenCall]
    loaders: list[SeenLoader]
    optimizers: list[SeenOptimizer]
    models: list[SeenModel]


@dataclass(frozen=True)
class LoaderQueue:
    """The batches that a lap took from a loader's workers, and those that lay ready as it began and ended."""

    fetched: int
    ready_before: int
    ready_after: int


@dataclass(frozen=True)
class Lap:
    """The steps since the launcher last said to go on. The first lap is the warm-up."""

    ns: int
    compile_ns: int
    thread_cpu_ns: int
    process_cpu_ns: int
    threads: int  # Of Python.
    queue: LoaderQueue | None  # It is None without workers, and near an epoch's end, when the queue runs dry anyway.


@dataclass(frozen=True)
class OutputSample:
    shape: list[int]
    norm: float
    values: list[float]
    last_position: list[float]  # Of a sequence, which is all that a decoder with a cache returns.


@dataclass(frozen=True)
class ValueSample:
    count: int  # Of all the values.
    values: list[float]


@dataclass(frozen=True)
class RowSample:
    """What a model has returned for one sample."""

    whole: ValueSample  # Without its padding.
    last_position: ValueSample | None


@dataclass(frozen=True)
class Evidence:
    """What a trial computed, and what it took."""

    losses: list[float]  # Summed for each update.
    outputs: dict[str, OutputSample]  # By step, call and tensor.
    variables: dict[str, list[float]]  # Samples of the loop's own arrays, by step and name.
    weights: dict[str, dict[str, list[float]]]  # Samples by moment ("first", "early", "last") and tensor.
    hyperparameters: dict[str, dict[str, float]]  # Of each weight's optimizer, by moment and tensor.
    has_optimizer: bool
    precision: Precision
    loader_workers: list[tuple[int, bool]]  # Their number and whether they persist.
    peak_bytes: int
    device_share: float  # Of the GPU's memory, at the peak.
    loaded_files: list[str]  # The digests of those that have a changed file's name.
    rows: dict[str, list[RowSample]] = field(default_factory=dict)  # Of warm-up's outputs, by model and tensor.
    has_padding: bool = False  # Those outputs hold values for the positions that are padding.
    results: dict[str, dict[str, ValueSample | None]] = field(default_factory=dict)  # By samples so far, and name.
