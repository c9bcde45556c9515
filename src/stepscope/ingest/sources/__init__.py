"""Works out what a path holds, and which of its files to read with which reader.

Start at `recognition`, which returns a `Source`. This package may import `formats`, `files`, `recording` and `store`.
"""
