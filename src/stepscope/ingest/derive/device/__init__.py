"""What a GPU did, and which host call made it do so. Start at `launches`, on which the others build.

This package may import `filters`, `nesting` and `timeline` from `derive`.
"""
