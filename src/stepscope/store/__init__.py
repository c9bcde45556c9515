"""The tables: their `schema`, how they are written (`columns`, `parquet`), kept (`cache`) and queried (`database`).

Start at `schema`. `memo` keeps answers. `arrays` and `intervals` are the NumPy tools with which other packages compute
columns. This package imports only `contract`.
"""
