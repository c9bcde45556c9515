"""Runs inside the job, on the standard library and torch alone."""
