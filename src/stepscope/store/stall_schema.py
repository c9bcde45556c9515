"""The table of steps that were far slower than usual."""

from stepscope.store.columns import boolean, integer, table, text

STALL_TABLES = {
    "stalls": table(
        "Steps that were far slower than their neighbours. Extra time is what exceeds the neighbours' median.",
        integer("step", "`steps.step`, or the next number for one that has not ended"),
        integer("start_ns", "Start on the host"),
        integer("end_ns", "End on the host, or the last moment recorded"),
        integer("duration_ns", "Length, as in `steps`"),
        integer("usual_ns", "The neighbours' median"),
        boolean("has_ended", "False if the job hangs in it, or died there"),
        text("phase", "The phase with the most extra time"),
        integer("in_phase_ns", "That time"),
        integer("on_host_ns", "Extra time by the host's clock"),
        integer("in_gc_ns", "Extra time in garbage collection"),
        integer("on_cpu_ns", "Extra CPU time of the stepping thread"),
        integer("stack", "`stacks.stack` that was sampled most on the line with the most extra time"),
        text("callee", "As `samples.callee`"),
        integer("sampled_ns", "That line's extra time"),
        integer("unsampled_ns", "The most of it that one sample stands for, as when the sampler could not run"),
        integer("worker_stack", "The same stack in DataLoader workers, if the step waited for them"),
        text("ring", "The flight recorder's file that holds it"),
        integer("operators", "Operators in that ring, or else those of the step in a window or trace"),
        integer("overwritten", "Operators of this step that the ring no longer held"),
        text("operator", "The operator with the most extra self time"),
        integer("operator_ns", "Its self time in this step"),
        integer("operator_usual_ns", "The same in a step before it"),
        integer("operator_calls", "Its calls in this step"),
        integer("operator_usual_calls", "The same in a step before it"),
        integer("in_operators_ns", "Extra time in all operators"),
        integer("in_collectives_ns", "Extra time in collectives that run on the host"),
    )
}
