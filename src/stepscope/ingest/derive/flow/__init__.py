"""Works out from an inspection which results never change, and which nobody reads.

Start at `graph.py`, which links each operator to those whose results it reads. `unchanging.py` compares the two
inspected steps along those links, and `unread.py` follows them backwards. `tables.py` makes the tables. Where the links
are in doubt, a result counts as changing and as read. An inspection is small, so these loop in Python.
"""
