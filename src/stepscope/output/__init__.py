"""Presents results. It words and lays out what the analyses found, and finds nothing out itself.

`text/` turns each result into the blocks of `document.py`, which `terminal.py` prints. `html/` makes the report, and
`exports/` writes files for other tools. This package may import `diagnose`, `analyses` and everything below them.
"""
