"""The fastest that a device can compute and move memory, against which MFU and the roofline are measured.

Start at `selection`, which chooses a source's peaks from `published`, `measuring` and the user's `override`. `listing`
is the result of `stepscope peaks`. This package may import `launch`, `capture`, `store` and `contract`.
"""
