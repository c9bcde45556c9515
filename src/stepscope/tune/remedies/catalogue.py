"""Lists the remedies. A module's name is the remedy's, and its docstring is its row in docs/tune.md."""

from types import ModuleType

from stepscope.tune.remedies import (
    anomaly_mode, bf16_autocast, channels_last, checkpointing, collections, compile, cudnn_benchmark, ddp_buckets,
    debug_variables, empty_cache, float32, flush_denormals, foreach, freeze_weights, fused, fused_attention,
    inference_mode, malloc, no_sync, persistent_workers, pinned_memory, prefetch, sparse_gradients, tf32, threads,
    use_cache, workers,
)

_MODULES = (
    workers, persistent_workers, prefetch, pinned_memory, fused, foreach, sparse_gradients, anomaly_mode, inference_mode,
    freeze_weights, checkpointing, float32, tf32, bf16_autocast, channels_last, cudnn_benchmark, flush_denormals, threads,
    collections, empty_cache, malloc, debug_variables, compile, use_cache, fused_attention, ddp_buckets, no_sync,
)
REMEDIES: dict[str, ModuleType] = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
