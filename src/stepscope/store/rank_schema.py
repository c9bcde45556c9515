"""The tables by which ranks are compared."""

from stepscope.store.columns import Table

RANK_TABLES: dict[str, Table] = {}
