"""The schema, the run folder's layout, and Parquet tables behind SQL."""
