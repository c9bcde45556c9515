"""Which rank do the others wait for, and what does communication cost?

Start at `comparison`. It matches `collectives` across ranks, measures each rank's `lateness`, and follows a straggler
to its `cause`. This package may import the rest of `analyses`, `store` and `contract`.
"""
