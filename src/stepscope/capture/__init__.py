"""The code that runs inside the job. It imports only the standard library, torch, `contract` and users' formulas.

Start at `runtime.py`, which owns everything that is added to a process. Each part imports only those below it:

    api               profiles, annotations and `wrap`, which the program calls
    runtime, hooks    start and stop a recording, and connect the patches to the watch
    trial             what a trial of `stepscope tune` adds: its survey, laps, overrides and evidence
    current           the recording under way, with `step`, `pause` and `resume`
    watching          times each loader, forward, backward and optimizer call
    windows, flight   torch's profiler for a few steps, and the rings of recent operators
    memory            what each tensor is for, leaks, and failed allocations
    tracing           the modules, lines and ranges inside a window
    torch_internals   every use of torch's private parts
    sampling          stacks, resident memory and garbage collections
    process           the log, signals and patches

`runtime`, `current`, `sampling` and `process` load before torch does, and must not import it.
"""
