"""Says of each host event what it belongs to: its forward operator, module, line, stack and cost.

Start at `host_events`, which gathers the results. This package may import `device` and the loose modules of `derive`.
"""
