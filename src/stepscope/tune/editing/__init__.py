"""Changes the user's source in memory: `source.py` finds places, `edits.py` rewrites them, `patches.py` has diffs."""
