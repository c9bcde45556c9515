"""Runs trials so that they leave the user's files as they were. Start reading at `sandboxes`.

Everything but `sandboxes` and `trackers` runs in a trial's supervisor, which loads only the standard library.
"""
