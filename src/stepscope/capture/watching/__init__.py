"""The watch, which times each outermost loader, forward, backward and optimizer call for as long as the job runs.

Start at `watch.py`; the other modules are its parts. They may import `windows`, `flight` and the packages below those.
"""
