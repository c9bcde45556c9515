"""Measures versions of a program against each other. Start at `bench.py`."""
