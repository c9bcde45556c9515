"""`stepscope tune`: runs a program with and without a change, and compares the two for speed and results."""
