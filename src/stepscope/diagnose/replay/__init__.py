"""Recorded steps as a graph of dependencies, which can be run again with some of the work changed.

`recorded_steps.py` loads the steps as arrays. `graph.py` joins the host's `segments.py` and the device's
`dependencies.py` into a graph, which `simulation.py` runs; start there. Of `diagnose` it may import only `assumptions`.
"""
