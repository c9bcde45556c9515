"""The tables of memory, which `schema.TABLES` includes."""

from stepscope.contract.layout import Category
from stepscope.store.columns import CAUSE, SITE, WHEN, Column, boolean, integer, table, text

CATEGORIES = tuple(category.name.lower() for category in Category)
MOST_TIMELINE_POINTS = 1000

_DEVICE = integer("device", "Device number; null for the host")
_HISTORY = integer("history", "`memory_histories.history`")
_ORIGIN = (text("operator", "The outermost `aten::` operator that allocated it, or else the innermost range"), *CAUSE)

MEMORY_TABLES = {
    "memory_histories": table(
        "Each stretch of one device's memory that was followed, with its peak.",
        integer("history", "Id"),
        text("source", "`window`, `trace`, `snapshot`, `timeline`, or `out_of_memory` for the moment of a failure"),
        integer("window", "`windows.window`"),
        _DEVICE,
        integer("start_ns", "Start"),
        integer("end_ns", "End"),
        integer("last_step_ns", "In a window that looked for a leak, when its last step began"),
        boolean("is_whole", "Whether what was alive at its start is in it"),
        boolean("is_counted", "Whether the job looked up what its tensors are for; otherwise that is inferred"),
        integer("earlier_bytes", "Alive at its start"),
        integer("peak_bytes", "The most that was alive at once"),
        integer("peak_ns", "When that was first reached"),
        integer("reserved_bytes", "What the allocator then held from the device"),
        integer("peak_reserved_bytes", "The most that it held"),
        *WHEN,
        text("operator", "Of the block that made the peak, like the columns below"),
        *CAUSE,
    ),
    "blocks": table(
        "Each block of tensor memory, from its allocation to its free. Step and phase are of the allocation.",
        _HISTORY,
        integer("address", "Its address"),
        integer("bytes", "Its size"),
        text("category", ", ".join(f"`{name}`" for name in CATEGORIES)),
        text("name", "The parameter, optimizer state, attribute or global variable that holds it"),
        integer("start_ns", "When it was allocated; null if before the history"),
        integer("end_ns", "When it was freed; null if not in the history"),
        boolean("at_peak", "Whether it is alive at the history's peak"),
        *WHEN,
        *_ORIGIN,
    ),
    "memory_timeline": table(
        f"Live bytes over time. Beyond {MOST_TIMELINE_POINTS:,} changes, the highest and lowest of each stretch.",
        _HISTORY,
        integer("time_ns", "When"),
        *WHEN,
        integer("allocated_bytes", "Alive from then on"),
        integer("reserved_bytes", "Held by the allocator"),
        *(integer(f"{name}_bytes", f"The part in the category `{name}`") for name in CATEGORIES),
    ),
    "memory_ranges": table(
        "What the calls of each operator, module and annotation did to memory, with all that they called.",
        _HISTORY,
        text("kind", "`operator`, `module` or `annotation`"),
        text("name", "Of an operator or annotation"),
        CAUSE[0],
        integer("calls", "Calls"),
        integer("allocated_bytes", "Allocated during them"),
        integer("freed_bytes", "Freed during them, whoever had allocated it"),
        integer("peak_bytes", "The most that one call raised live memory above its level at the start"),
    ),
    "segments": table(
        "What a GPU's allocator held when a snapshot was taken, at the end of a history.",
        _HISTORY,
        integer("address", "Its address"),
        integer("bytes", "Its size"),
        integer("used_bytes", "In live blocks"),
        integer("requested_bytes", "What those blocks were asked to hold"),
        integer("largest_free_bytes", "Its largest free block"),
    ),
    "growth": table(
        "Memory that was still growing when the run ended.",
        text("measure", "`device`, `heap`, or `resident` without the pages of files"),
        Column("bytes_per_step", "real", "The median slope"),
        integer("steps", "Over how many steps it grew, windows left out"),
        integer("start_ns", "Since when"),
    ),
    "keepers": table(
        "Lines that were seen to keep what a step made, in a window that looked for a leak.",
        integer("window", "`windows.window`"),
        text("holder", "The class of the container that grew, or `graph` for one of autograd's that spans steps"),
        integer("bytes", "About how much the step added to it"),
        boolean("on_gpu", "Whether any of that is on a GPU"),
        boolean("has_graph", "Whether it keeps autograd's graph"),
        *SITE,
    ),
    "failed_allocations": table(
        "The last time that the process ran out of memory.",
        integer("time_ns", "When"),
        integer("count", "How many times it did"),
        boolean("is_fatal", "Whether the program, or its profile, ended with it; null for other tools' files"),
        _DEVICE,
        integer("requested_bytes", "What was asked for; rounded where the message rounds it"),
        integer("resident_bytes", "The process's memory then"),
        text("message", "The error's first line"),
        integer("history", "`memory_histories.history` of what was alive"),
        WHEN[0],
        *CAUSE,
    ),
}
