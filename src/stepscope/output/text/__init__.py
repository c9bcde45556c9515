"""The wording of each result, as paragraphs and tables that a terminal or a notebook then lays out.

Start with `summary.py`, or `tables.py` for the commands that give a table. A function whose name ends in `_text` yields
blocks, and one that returns sentences is shared with the report. Nothing here imports `output.html`.
"""
