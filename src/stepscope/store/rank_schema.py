"""The tables by which ranks are compared."""

from stepscope.store.columns import INTERVAL, SITE, WHEN, boolean, integer, table, text

RANK_TABLES = {
    "collectives": table(
        "Communication with other ranks: kernels on a GPU, and gloo's own threads on the host.",
        text("name", "Such as `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast` or `send_recv`"),
        text("process_group", "The name and ranks of its group, where those were recorded"),
        integer("group_size", "Ranks in that group, or else in the job"),
        integer("bytes", "The larger of its input and its output"),
        integer("device", "Device number; null for the host"),
        *INTERVAL,
        integer("counted_ns", "Its last part, in which no earlier collective is still under way; can be summed"),
        integer("exposed_ns", "The part of that in which the rank computes nothing"),
        integer("blocking_ns", "Of that, in pauses of computation that last until a collective ends"),
        *WHEN,
        *SITE,
    ),
    "step_samples": table(
        "What stack samples say of the work and the waits in each phase of a step, in a job with several ranks.",
        *WHEN,
        integer("waiting_ns", "Time in calls that wait for other ranks"),
        integer("hook_ns", "Other time in Python that autograd called: hooks and custom backwards"),
    ),
    "last_places": table(
        "Where a process that stepscope recorded last was in the user's code.",
        integer("time_ns", "When"),
        integer("steps", "How many steps it had finished"),
        text("phase", "As `phases.phase`, judged by its stack"),
        *SITE,
        text("waits_in", "The call in which it waited for other ranks, if any"),
        integer("still_ns", "How long its stack had not changed"),
        boolean("finished", "Whether it ended its log, which a killed or running process has not"),
        text("error", "The class of the exception that ended it"),
    ),
}

# These are gathered from every rank of a large job; the rest are built only for ranks that are asked about.
SMALL_TABLES = ("processes", "steps", "stalls", "warnings", *RANK_TABLES)
