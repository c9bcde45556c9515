"""Starts the job and outlives it."""
