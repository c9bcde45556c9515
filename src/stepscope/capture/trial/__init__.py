"""The part of `stepscope tune` that runs inside its trials. A plain recording never loads it.

Start at `timing.py` for a timed trial, and at `survey.py` for the recording that comes first. `contract/trials.py` has
what they say to the launcher.
"""
