"""Follows torch.compile without changing what it does.

`compilations` listens while code is compiled. In a window, `graph_calls` notes which graphs ran and for which modules.
"""
