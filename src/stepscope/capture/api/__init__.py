"""What a program calls to record or describe itself: profiles, annotations and `wrap`.

Start at `session.py`. This package may import all the rest of `capture`, and nothing there imports it.
"""
