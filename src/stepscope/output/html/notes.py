"""Which figures each warning bears on, so that it can stand beside them."""

from collections.abc import Iterable

from stepscope.store.database import Row

_CODES = {
    "step": "no_steps no_steady_steps slower_after_window steps_inferred step_on_other_thread several_tokens_a_step"
    " faster_after_window steps_are_cycles busy_machine steps_under_cupti cupti_attached noisy_steps",
    "findings": "host_bound_by_profiling no_window gradients_unchecked work_outside_window window_in_warmup"
    " kernels_lost",
    "operators": """no_window window_shortened window_in_warmup window_lost window_unreadable window_full
        threads_not_recorded profiler_yielded profiler_busy no_operators forward_inferred unreadable_markers
        flight_recorder_off ring_not_saved ring_unreadable ring_overwritten ring_ranges_open ring_names_lost
        ring_threads_lost window_withheld""",
    "device": """no_kernels kernels_without_launch kernel_before_launch launches_without_kernel graphs_not_expanded
        mangled_names processes_without_device started_mid_flight kernels_lost device_busy""",
    "flops": """flops_unknown fused_kernels costs_assumed flops_without_kernels unknown_peak above_peak peak_disturbed
        formula_failed""",
    "ranks": "ranks_missing one_rank no_collectives collectives_unmatched few_compared_steps",
    "lines": "few_samples no_lines lines_are_functions lines_not_traced",
    "memory": """memory_rose_later frees_missing frees_repeated census_incomplete memory_file_unreadable no_history
        no_times categories_inferred history_starts_mid_run peak_exceeds_capacity""",
}
_TOPICS = {topic: set(codes.split()) for topic, codes in _CODES.items()}
# A warning that is not listed, such as of a file cut short, may bear on anything.
EVERYTHING = "capture"


def notes_on(warnings: Iterable[Row], *topics: str) -> list[str]:
    return as_notes(each for each in warnings if _topics_of(each["code"]).intersection(topics))


def as_notes(warnings: Iterable[Row]) -> list[str]:
    def text(warning: Row) -> str:
        is_counted = warning["count"] > 1 and warning["code"] not in _TOPICS["step"]
        return f"{warning['message']}" + f" (Seen {warning['count']:,} times.)" * is_counted

    return list(dict.fromkeys(map(text, warnings)))


def _topics_of(code: str) -> set[str]:
    return {topic for topic, codes in _TOPICS.items() if code in codes} or {EVERYTHING}
