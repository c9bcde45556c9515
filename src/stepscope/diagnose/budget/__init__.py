"""The step's budget: one process's mean step, cut into pieces that do not overlap.

Start at `step_budget.py`, which is all that a rule sees. `samples.py` and `operations.py` make the two kinds of piece,
`sizing.py` shares the step's time among them, and `replayed.py` places them in the replay of a GPU.

It may import `replay`, `activities` and `assumptions`, and nothing that knows of rules.
"""
