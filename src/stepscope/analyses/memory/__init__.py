"""What is alive at the peak of memory, what keeps growing, and why a job ran out.

Start at `usage`, which puts together the result of `stepscope memory` from the other three modules. This package may
import the rest of `analyses`, `store` and `contract`.
"""
