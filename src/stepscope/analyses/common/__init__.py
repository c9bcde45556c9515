"""What several analyses share. Nothing here answers a command, and nothing here imports an analysis.

`scope.py` chooses the steps that a figure is about, `provenance.py` tells how the capture was recorded, `stacks.py`
reads Python's stacks, and `roofline.py` holds work against a device's peaks.
"""
