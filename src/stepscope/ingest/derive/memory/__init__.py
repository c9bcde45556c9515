"""From allocations and frees to blocks, their owners, and the peak."""
