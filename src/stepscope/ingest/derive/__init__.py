"""Works out everything that follows from a `Recording`, and lays it out as the schema's tables.

Start at `pipeline.derive_tables`, which runs the stages below. Each imports only those above it.

    nesting, timeline   which span lies inside which, and the step and phase at any time
    device/             kernels' launches, the device's idle time and clock, syncs and collectives
    attribution/        each event's forward operator, module, line, stack and cost
    steps/              where steps begin and end, which are steady, and which stalled
    compiled/           what the kernels of torch.compile were made from, and what its regions cost
    cuda_graphs/        the operators behind replayed kernels
    memory/             blocks of memory, their owners and the peak
    tables/             the columns that are written

The work is done on NumPy arrays. In a column of rows or codes, -1 means none. This package may import
`ingest.recording`, `store`, `costs` and `contract`.
"""
