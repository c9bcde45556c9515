"""`stepscope doctor`, which checks that recording works on this machine.

Start at `examination`. It records `job`, a script with known answers, and `checks` compares the recording with those.
Only `job` imports torch, and the rest may import `api` and every layer below it.
"""
