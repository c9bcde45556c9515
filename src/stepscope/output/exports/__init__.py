"""Data for other programs: results as JSON, CSV and Arrow, and whole captures for Perfetto, speedscope and Parquet.

`results.py` has the former, and `export.py` chooses among the latter. Nothing here imports `text` or `html`.
"""
