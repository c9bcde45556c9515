"""Lays out what the other stages derived as the columns that `store.schema` declares.

Each module builds a group of tables, and `pipeline` calls them. This package may import all of `derive` but `pipeline`.
"""
