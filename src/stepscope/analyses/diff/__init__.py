"""What changed between two sets of runs, and is it more than noise?

Start at `comparison`. It reads the `runs`, judges the `step_change` and lists the `parts` that explain it, with the
statistics of `analyses.timings`. This package may import the rest of `analyses`, `store` and `contract`.
"""
