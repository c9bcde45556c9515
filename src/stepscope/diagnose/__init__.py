"""Says what is worth fixing in a step, what each fix would save, and what caused each stall.

Start at `findings.py`. It cuts the mean step into pieces (`budget/`), asks each rule (`rules/`) for candidates, and
estimates what they save (`savings.py`), on a GPU by replaying the steps (`replay/`). `whatif/` replays the changes that
a user names. Every hand-set figure about machines, torch or fixes is in `assumptions.py`.

It may import `analyses` and the layers below it.
"""
