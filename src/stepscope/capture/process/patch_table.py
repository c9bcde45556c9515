"""Everything that stepscope replaces in a program. The rest of this text opens docs/reference/wrapped.md.

A program that looks can tell that it is being recorded:

- `PYTHONPATH` has one more entry, and `STEPSCOPE_RUN_FOLDER` and `STEPSCOPE_LAUNCHER` are set.
- There is one more thread, which `threading` does not list.
- `sys.meta_path` has one more entry, and `gc.callbacks` has two.
- Each process allows `stepscope run` to read its memory, which is how stacks are read in a hang.
- Live stacks show a wrapper around each function in the table below.

stepscope imports no library in order to wrap it, but waits until the program does. The functions of `signal` and `sys`
are wrapped so that they show only what the program itself has set. During a window, the C++ kernels of each compiled
graph that runs are wrapped too. A profile that stops takes all of its own wrappers away again.
"""

from enum import Enum, unique


@unique
class PatchScope(Enum):
    """How long a patch stays in place."""

    PROCESS = "While anything records"
    TORCH = "While anything records, from the import of torch on"
    RUN = "Under `stepscope run` and in a Ray worker, from the import of torch on"
    PROFILE = "During a profile outside `stepscope run`"
    WINDOW = "During a window"
    HISTORY = "During a window that follows memory on a GPU"
    TRAINER = "Once the callback for Hugging Face's Trainer is imported"
    TRIAL = "In a trial of `stepscope tune`"
    SETTINGS = "In the recording that `stepscope tune` starts with, and in a trial that overrides these calls"


_STRATEGIES = ("lightning.pytorch.strategies.strategy:Strategy", "pytorch_lightning.strategies.strategy:Strategy")
_SKIP_CUDA_GRAPHS = (
    *(f"torch._inductor.{name}" for name in ("output_code", "compile_fx", "cudagraph_trees")),
    "torch._dynamo.backends.cudagraphs",
)

# Each entry is `module:attribute` and the name of the listener that hears of its calls.
PATCHES = {
    PatchScope.PROCESS: {
        # These hide the gates before signal handlers, the line tracer, and the sampler's request for the GIL.
        "_signal:signal": "handler_set",
        "_signal:getsignal": "handler_read",
        "sys:gettrace": "trace_function_read",
        "sys:setswitchinterval": "switch_interval_set",
        "sys:getswitchinterval": "switch_interval_read",
    },
    PatchScope.TORCH: {
        "torch.utils.data:DataLoader.__iter__": "loader_starts",
        "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__": "batch_fetched",
        "torch.nn:Module.__call__": "module_called",
        "torch.autograd:_engine_run_backward": "backward_runs",
        # A scaler skips the optimizer after an overflow, and the step is over all the same.
        "torch.amp:GradScaler.step": "scaler_steps",
        "torch._dynamo.eval_frame:OptimizeContext.enter_exit_hooks": "compiled_code_called",
        # These run only while torch compiles. In 2.9 a branch on a tensor's value is logged, but raises nothing.
        "torch._dynamo.convert_frame:_compile": "function_compiles",
        "torch._dynamo.utils:add_compilation_metrics_to_chromium": "compilation_measured",
        "torch._dynamo.exc:Unsupported.__init__": "obstacle_met",
        "torch._dynamo.exc:UserError.__init__": "user_error_met",
        "torch._dynamo.symbolic_convert:log_graph_break": "break_logged",
        "torch._dynamo.backends.common:AotAutograd.__call__": "graph_traced",
        "torch._inductor.output_code:CompiledFxGraph.post_compile": "graph_lowered",
        **{f"{module}:log_cudagraph_skip_and_bump_counter": "cuda_graph_skipped" for module in _SKIP_CUDA_GRAPHS},
        "torch._inductor.cudagraph_trees:CUDAGraphTreeManager.record_function": "cuda_graph_recorded",
        # Two profilers at once lose events and crash. The second entry comes before torch sets its flag.
        "torch.autograd.profiler:_prepare_profiler": "profiler_starts",
        "torch.autograd.profiler:_run_on_profiler_start": "profiler_starts",
        "torch.autograd.profiler_legacy:_enable_profiler_legacy": "profiler_starts",
        # A swap raises for a tensor whose shape torch's profiler has recorded.
        "torch._C:_swap_tensor_impl": "tensors_swapped",
        "torch.cuda:CUDAGraph.capture_begin": "capture_begins",
        "torch.cuda:CUDAGraph.capture_end": "capture_ends",
        "torch.accelerator:Graph.capture_begin": "capture_begins",
        "torch.accelerator:Graph.capture_end": "capture_ends",
        # Every decoding method asks once a token whether to stop, whichever models it calls and however often.
        "transformers.generation.utils:GenerationMixin.generate": "generation_begins",
        "transformers.generation.utils:StoppingCriteriaList.__call__": "token_made",
        # These read one batch ahead, so torch's own fetches would count each batch in the step before its own.
        "accelerate.data_loader:DataLoaderShard.__iter__": "prepared_loader_starts",
        "accelerate.data_loader:DataLoaderDispatcher.__iter__": "prepared_loader_starts",
        # Lightning calls these and not the model, which would leave all but its submodules out of forward.
        **{f"{strategy}.training_step": "lightning_trains" for strategy in _STRATEGIES},
        **{
            f"{strategy}.{kind}_step": "lightning_evaluates"
            for strategy in _STRATEGIES
            for kind in ("validation", "test", "predict")
        },
    },
    PatchScope.RUN: {
        "torch.optim:Optimizer._patch_step_function": "optimizer_made",
        "torch.optim:Optimizer.step": "optimizer_steps",  # in each class of which one is made
        "torch.optim:Optimizer.zero_grad": "gradients_zeroed",
        "torch.utils.data._utils.worker:_worker_loop": "worker_starts",
        # Findings name the line that made these settings.
        "torch:set_num_threads": "threads_set",
        "torch.autograd:set_detect_anomaly.__init__": "anomaly_mode_set",
        "torch.autograd:detect_anomaly.__enter__": "anomaly_mode_set",
    },
    PatchScope.PROFILE: {
        # Optimizers are heard by their ranges, since schedulers and compiled code already hold their `step`.
        "torch.autograd.profiler:record_function.__enter__": "range_begins",
        "torch.autograd.profiler:record_function.__exit__": "range_ends",
    },
    PatchScope.WINDOW: {
        "torch.autograd.profiler:record_function.__enter__": "range_followed",
        "torch._ops:OpOverload._enable_pyobj_dispatch": "shortcut_set",
        "torch._inductor.output_code:CompiledFxGraph.__call__": "graph_called",
    },
    PatchScope.HISTORY: {
        "torch.cuda.memory:_record_memory_history_impl": "history_set",
        "torch.cuda.memory:_record_memory_history_legacy": "history_set",
    },
    # A trainer tells its callbacks of no error.
    PatchScope.TRAINER: {"transformers.trainer:Trainer.train": "training_runs"},
    PatchScope.TRIAL: {
        "torch.nn:Module.__init__": "module_made",
        "torch.nn:Module.__setstate__": "module_copied",
        "torch.amp:autocast.__enter__": "autocast_begins",
        "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": "batch_made",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._reset": "workers_start_an_epoch",
        "torch.utils.data.dataloader:_SingleProcessDataLoaderIter.__init__": "epoch_starts",
        "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._next_data": "workers_asked",
        "torch.fx.traceback:format_stack": "stack_noted",
        "torch.nn.functional:dropout": "dropout",
        "torch.nn.functional:scaled_dot_product_attention": "attention",
    },
    PatchScope.SETTINGS: {
        "torch.utils.data:DataLoader.__init__": "loader",
        "torch.optim:Optimizer.__init__": "optimizer",
        "torch.nn.parallel:DistributedDataParallel.__init__": "data_parallel",
        "torch.nn:MultiheadAttention.forward": "multihead_attention",
        "torch.autograd:set_detect_anomaly.__init__": "anomaly_switch",
        "torch.autograd:detect_anomaly.__enter__": "anomaly_block",
        "torch.utils.checkpoint:checkpoint": "checkpoint",
        "torch.utils.checkpoint:checkpoint_sequential": "checkpoint_sequential",
        "torch:compile": "compile",
        "torch.nn:Module.compile": "compile_in_place",
        "torch:from_numpy": "from_numpy",
        "torch:set_num_threads": "set_threads",
        "torch.cuda:empty_cache": "empty_cache",
        "gc:collect": "collect",
        "transformers.generation.utils:GenerationMixin.generate": "generate",
        "transformers.modeling_utils:PreTrainedModel.gradient_checkpointing_enable": "enable_checkpointing",
        "transformers.training_args:TrainingArguments.__post_init__": "training_arguments",
        "transformers.trainer:Trainer.__init__": "trainer",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.__call__": "tokenize",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.encode_plus": "tokenize",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.batch_encode_plus": "tokenize",
        "transformers.tokenization_utils_base:PreTrainedTokenizerBase.pad": "tokenize",
        "transformers.pipelines.base:Pipeline.__call__": "pipeline",
        "sentence_transformers:SentenceTransformer.encode": "encode",
        "sentence_transformers:CrossEncoder.predict": "encode",
        "lightning.pytorch.trainer.trainer:Trainer.__init__": "lightning_trainer",
        "pytorch_lightning.trainer.trainer:Trainer.__init__": "lightning_trainer",
    },
}
