"""A running job as `stepscope top` shows it. Start at `frame.py`.

These read the ends of logs and build no tables, so that a refresh costs the same however long the job has run.
"""
