"""Turns a source, such as a run folder or a folder of traces, into Parquet tables.

The path of a source, in order:

- `databases` is the entry point: it opens a source's tables for SQL.
- `building` finds those tables in the cache, or has them built.
- `sources/` recognises what the path holds, and splits it into parts.
- `importing` handles each part: `formats/` reads it into a `recording`, from which `derive/` makes the tables.
- `rank_identity` then drops copies and numbers the ranks.

`files` and `workers` are the readers' tools. This package may import `store`, `costs`, `contract` and, for Ray,
`launch`. It never imports torch. Arrow, DuckDB and `derive` are imported late, so that decoding starts sooner.
"""
