"""Recorded steps as a graph of dependencies, which can be run again with some of the work changed."""
