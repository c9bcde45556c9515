"""Every hand-set figure that stands for a fact about machines, torch or fixes, and where it came from.

A name ends in its unit: `_NS` for nanoseconds and `_BYTES` for bytes. The others are shares or ratios, unless their
comment says what they count. Each section names the origin of its figures. The threshold at which one rule speaks is
no fact, and stands at the top of that rule.
"""

from typing import NamedTuple

# The host. `replay/host_costs.py` takes the last two costs from each capture where it can, and scales the others.
# Origin, unless another is given: judgements, not measured on any host. benchmarks/findings.py exercises them on a CPU.


class HostCosts(NamedTuple):
    """What the host pays for calling torch, however little the call computes."""

    call_ns: float  # Python and binding code around an operator that the program calls, which no event covers.
    dispatch_ns: float  # Dispatching one operator, whether the program or another operator calls it.
    small_operator_ns: float  # The same with the least that an operator adds to set its computation up.
    autograd_node_ns: float  # Recording one node of autograd's graph.
    runtime_call_ns: float  # A call of CUDA's or HIP's runtime that does not block.
    profiler_event_ns: float  # What the profiler adds by recording one event with its shapes.


USUAL_HOST = HostCosts(
    call_ns=2_500,
    dispatch_ns=1_500,
    small_operator_ns=3_000,
    autograd_node_ns=3_000,
    runtime_call_ns=3_000,
    profiler_event_ns=1_400,
)
# The recorded time of `aten::as_strided` on the host for which those figures are taken to hold. Origin: the median of
# what `replay/host_costs.py` measured in 12 runs, mostly of benchmarks/faults, on an AMD EPYC with torch 2.13.
USUAL_AS_STRIDED_NS = 650
# The profiler's part of a view's self time. Origin: benchmarks/host_costs.py gave from 0.42 to 0.84 on the same machine
# while it was busy. A half was chosen after 0.65 had missed a known saving: for the public trace `sum-synced`, whose
# fixed twin saves 90 ms, 0.65 gives 84 ms and a half gives 90. So it is fitted to that one trace, which is no check.
PROFILER_SHARE_OF_A_VIEW = 0.5
# A host is taken to be at most this many times quicker or slower than usual. Beyond that, the profiler is what differs.
MOST_HOST_DIFFERENCE = 2
SLOWEST_RUNTIME_CALL_NS = 20_000  # If even the quicker launches take longer, something blocks them.
# Handing over a batch takes this long even if its samples are ready.
HANDOVER_PER_BATCH_NS = 300_000
HANDOVER_PER_SAMPLE_NS = 12_000

# The profiler's effect on recorded steps. Origin: judgements, not measured.

MOST_PROFILER_EVENT_NS = 4_000  # No more than this is taken out for each event, unless `as_strided` takes longer.
LEAST_LEFT_OF_AN_EVENT = 0.25  # At least this much of a recorded length is the program's own.
LEAST_LEFT_OF_TRACED_PYTHON = 0.05  # Tracing lines can slow a tight loop twentyfold.
LEFT_BETWEEN_OPERATORS_WITH_STACKS = 0.5  # with_stack=True about doubles the time between operators.
PHASE_NOISE = 1.1  # A phase can take this many times its usual length by chance.

# The GPU's driver. Origin: judgements, checked only as a whole, by benchmarks/replay.py on public traces.

PROMPT_NS = 30_000  # Device work that starts this soon after other work ends was waiting for it.
HOST_WAKING_NS = 120_000  # The host can take this long to notice that the work it waits for is done.
BACKLOG_SLACK_NS = 100_000  # A step's first kernel can follow the backlog that it waited for by this much.
CLOCK_SKEW_NS = 1_000_000  # The device's clock can be this far ahead of the host's.
BLOCKED_COPY_CALL_NS = 100_000  # A call that takes longer than this to queue a copy was blocked.
STAGED_COPY_BYTES = 65_536  # A pageable copy to the device of up to this size is queued with its data.
FULL_LAUNCH_QUEUE = 256  # With this many launches pending, the driver may block the next.

# Operators. Origin: judgements, checked on CPUs only by benchmarks/findings.py, and not checked on a GPU.

USUAL_SHARE_OF_PEAK_FLOPS = {"matmul": 0.6, "convolution": 0.45}
USUAL_SHARE_OF_PEAK_FLOPS_OTHERWISE = 0.3
USUAL_SHARE_OF_BANDWIDTH = 0.6
FIXED_PRODUCT_SHARE_OF_PEAK = 0.5  # A product reaches this on a CPU once it is batched, or computed in float32.
BACKWARD_PER_FORWARD = 2  # Backward does about twice the work of its forward.
FLOAT32_SPEEDUP = 2  # Over float64, at the least and where the peaks are unknown.
CASTING_SLOWDOWN = 1.5  # Autocast's casts take back a part of what Tensor Cores gain.
TENSOR_CORE_SHORTFALL = 3  # Small problems do not fill Tensor Cores, and gain this many times less than the peaks say.
MOST_TENSOR_CORE_SPEEDUP = 5
ROWS_PER_READ_OF_WEIGHTS = 16  # A product of fewer rows than this takes as long as reading its weights.
OPERATORS_PER_FUSED_PASS = 4  # A long chain is often several side by side, as for queries and keys.
KEEPING_ACTIVATIONS = 0.08  # Saved activations keep the allocator from reusing memory that is still in the cache.
KEEPING_ACTIVATIONS_IN_EVALUATION = 0.16  # The same with the nodes' own cost, where no window counted the nodes.
BATCHED_SHARE_OF_PEAK = 0.7  # A model's products reach this with a batch of 16 or more.
COMPUTING_PER_READING = (
    8  # A product that computes for less than this many times as long as it reads is slowed by that.
)
NORMAL_COMPILATIONS = 3  # A second compilation makes sizes dynamic, and a third is often for evaluation.

# Fixes. Origin: judgements, adjusted on the `open` programs of benchmarks/findings.py; docs/figures.md has the scores.
# Those programs run in one process on a CPU, so they check nothing here that needs a GPU or several ranks.


class Spread(NamedTuple):
    """The least and the most that a fix of one kind saves, as multiples of the estimate, apart from `COMMON_ERROR`."""

    low: float
    high: float


class Gain(NamedTuple):
    """The share of its cause that a fix removes, and how much real fixes differ from that."""

    share: float
    spread: Spread

    @property
    def left(self) -> float:
        return 1 - self.share


# The error that all estimates share, whatever the fix: the machine's speed drifts, and one part of a step changes the
# speed of the others through caches and the allocator. It is the only fitted figure in a range. Origin: the least that
# puts 80% of the `open` programs' true savings within their ranges was 0.38.
COMMON_ERROR = 0.4

# machine
QUIET_MACHINE = Spread(0.5, 1.0)  # The steps may also have had more to do at those times.

# straggler
STRAGGLER_TIMED_IN_STEPS = Spread(0.8, 1.1)
STRAGGLER_WITH_A_PHASE = Spread(0.5, 1.2)
STRAGGLER_UNEXPLAINED = Spread(0, 1.2)

# communication
SENDING_LESS = Gain(0.5, Spread(0.4, 1.8))  # As by halving the bytes.
REDUCING_ONCE = Spread(0.6, 1.2)
LOW_WITH_MISSING_RANKS = 0.1  # What looks like transfer may be waiting for a rank that was not recorded.

# growth
NO_GROWTH = Gain(0.95, Spread(0.7, 1.2))

# unchanging
COMPUTED_ONCE = Gain(0.98, Spread(0.85, 1.15))

# input_wait
CHEAPER_LOADING = Gain(0.95, Spread(0.6, 1.05))
PERSISTENT_WORKERS = Gain(0.7, Spread(0.7, 1.2))  # Of the wait for a first batch. Starting the workers goes entirely.

# recompile
STABLE_SHAPES = Gain(1, Spread(0.7, 1.15))
MOST_GAIN_OF_COMPILING = 3  # times faster than eager

# graph_break
MENDED_GRAPH_BREAKS = Spread(0.4, 2.5)

# debug
ANOMALY_MODE_OFF = Gain(1, Spread(0.85, 1.5))
FEWER_NAN_CHECKS = Gain(0.98, Spread(0.8, 1.2))
TRACER_OFF = Gain(0.7, Spread(0.3, 1.4))  # Of the time in Python. Tracers do not slow operators.
LAUNCH_BLOCKING_OFF = Spread(0.8, 1.3)

# gc
NO_CALLED_COLLECTIONS = Gain(0.98, Spread(0.9, 1.2))
FEWER_AUTOMATIC_COLLECTIONS = Gain(0.95, Spread(0.7, 1.3))

# io
LESS_IO = Gain(0.92, Spread(0.65, 1.15))
NO_SLEEP = Gain(0.98, Spread(0.65, 1.15))

# python
LESS_PYTHON = Gain(0.92, Spread(0.6, 1.1))
FASTER_ENVIRONMENTS = Gain(0.6, Spread(0.2, 1.5))  # The program needs every one of their steps.
LESS_TRACED_PYTHON = Gain(0.6, Spread(0.3, 1.6))  # torch's tracing of stacks slows Python by an unknown amount.

# threads
FEWER_THREADS = Spread(0, 1.15)  # While the stepping thread is off the CPU, the others may be doing its work.
LEFT_ON_THE_CPU = 0.75  # Waking and spinning threads also costs the stepping thread some of its time on the CPU.
LEAST_ON_THE_CPU = 0.05

# kv_cache
CACHED_KEYS_AND_VALUES = Spread(0.75, 1.15)

# padding
SHORTER_BATCHES = Gain(0.95, Spread(0.75, 1.15))  # Of the work on positions that go. Smaller products run less well.
POSITIONS_WITH_BUCKETS = 1.25  # times the real ones

# unread
NOT_COMPUTED = Gain(0.95, Spread(0.8, 1.2))

# checkpointing
NO_RECOMPUTATION = Gain(1, Spread(0.7, 1.3))  # Keeping activations costs a little, and so did checkpointing's hooks.

# dense_grad
SPARSE_GRADIENTS = Gain(0.95, Spread(0.65, 1.15))
SPARSE_ROW_SLOWDOWN = 5  # A sparse update takes this many times as long for a row, since it sorts and gathers.

# unbatched
ITEMS_IN_A_BATCH = 16
BATCHED_ITEMS = Spread(0.6, 1.15)  # Items of unlike lengths need padding.
LARGER_EVALUATION_BATCHES = Spread(0.65, 1.12)

# empty_cache
KEPT_CACHE = Spread(0.8, 1.6)  # Freeing also waits for the GPU, after which the host has to catch up.

# autotuning
NO_AUTOTUNING = Gain(0.9, Spread(0.8, 1.1))

# layout
CHANNELS_LAST = Spread(0.4, 1.4)
PASSES_TO_REORDER = 10  # Reordering a convolution's tensors on a CPU takes as long as this many passes over them.
MOST_SAVED_OF_A_CONVOLUTION = 0.6
SAVED_OF_POOLING_BY_CHANNELS_LAST = 0.8

# needless_grad
FROZEN_WEIGHTS = Gain(1, Spread(0.85, 1.15))
ONE_OF_TWO_GRADIENTS = 0.5
INFERENCE_MODE = Spread(0.2, 2.5)

# dtype
FLOAT64_TO_FLOAT32 = Spread(0.75, 1.3)
HALF_TO_FLOAT32 = Spread(0.75, 1.15)
AUTOCAST = Spread(0.6, 1.25)
PADDED_SIZES = Gain(0.75, Spread(0.5, 1.2))  # At most.

# copy
JOINED_COPIES = Gain(0.85, Spread(0.5, 1.15))
PINNED_COPIES = Gain(0.6, Spread(0.6, 1.3))  # Pinned memory about doubles the rate, and the host no longer waits.

# sync
RARER_READS = Gain(0.99, Spread(0.6, 1.15))

# host_op
MOVED_TO_THE_GPU = Gain(0.95, Spread(0.6, 1.05))

# slow_op
NO_WASTED_DATA = Gain(0.9, Spread(0.65, 1.15))
JOINED_ONCE = Gain(0.93, Spread(0.65, 1.15))
MENDED_OPERATOR = Spread(0.4, 1.2)
MENDED_OPERATOR_SLOWDOWN = 2  # It still takes this many times as long as a healthy one.

# optimizer
FASTER_OPTIMIZER = Spread(0.6, 1.2)
SAVED_BY_FUSING = {"Adam": 0.72, "AdamW": 0.72, "Adagrad": 0.6, "SGD": 0.5}
SAVED_BY_FUSING_TINY_UPDATES = 0.8
LEFT_TO_FUSE_AFTER_FOREACH = 0.5  # On a GPU, foreach has already made the rest of that gain.
SAVED_BY_FOREACH_ON_A_CPU = 0.4
SAVED_BY_FOREACH_ON_A_GPU = 0.75

# tiny_ops
BATCHED_LOOP = Gain(0.97, Spread(0.65, 1.12))  # At most.
LEFT_OF_AN_UNKNOWN_OPERATOR = 0.5  # Batching leaves this much of an operator that has no formula.
SAVED_OF_A_RECURRENT_LOOP = 0.5  # The steps of a sequence still run one after another.
FEWER_LAUNCHES = Gain(0.85, Spread(0.5, 1.15))  # Of the host's time, by CUDA graphs or by batching.

# unfused
FUSED_CHAINS = Spread(0.6, 1.3)
