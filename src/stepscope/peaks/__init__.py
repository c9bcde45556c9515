"""The fastest that a device can compute and move memory."""
