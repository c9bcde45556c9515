"""Notices that a job has stopped stepping, saves the evidence, and says why.

Start at `watchdog.py`. `probing` looks at processes, and `evidence` stores what it saw. `activity` says what one rank
is doing, and `verdict` what that means for the job. Those two are pure, so readers work a diagnosis out from the files.
"""
