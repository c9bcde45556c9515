"""Steps that were far slower than their neighbours, and what they did in the extra time."""
