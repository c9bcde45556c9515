"""`stepscope tune`: runs a program with and without a change, and compares the two for speed and results.

Start at `session.py`, which records the program, and `search.py`, which decides what to try and to combine.

    remedies/    one file for each remedy: when it applies, how it is tried, and its edit
    editing/     the user's source, edits to it, and patches
    measuring/   trials that take turns, their speed-up, and the check of their results
    sandbox/     keeps a trial's writes away from the user's files, and controls its processes

The part that runs inside a trial is `capture/trial`, and what is stored is declared in `analyses/tuning.py`.
"""
