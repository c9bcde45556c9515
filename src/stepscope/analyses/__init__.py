"""One question about a capture in each file, answered from its tables as a typed result.

Start with `device.py`, a short one, and `breakdown.py`, which gathers the summary's figures. `common/` holds what
the questions share, and `table.py` sorts their rows. A question that needs several files has a subpackage.
Analyses read no file format and print nothing. They may import `peaks`, `store`, `costs` and `contract`.
"""
