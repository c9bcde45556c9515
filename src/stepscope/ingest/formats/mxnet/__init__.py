"""Reads the Chrome traces that MXNet's profiler wrote."""
