"""The user's own question, in SQL."""

import duckdb

from stepscope.contract.errors import StepscopeError
from stepscope.contract.results import TableResult
from stepscope.contract.units import as_utf8
from stepscope.store.database import Database, Row
from stepscope.store.schema import TABLES


class SqlResult(TableResult[Row]):
    """The rows of your own query, with the keys that it names."""


def run_sql(database: Database, text: str, limit: int | None = None) -> SqlResult:
    """Run one SELECT. Rows beyond `limit` are counted but not fetched, since `FROM events` can have millions."""
    if as_utf8(text) != text:
        raise StepscopeError("SQL: the query is not valid UTF-8")
    try:
        statements = database.connection.extract_statements(text)
        # Anything else could write into the run folder, or redefine the tables for the next question.
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise StepscopeError("SQL: give one statement that reads, such as SELECT, DESCRIBE or SHOW TABLES")
        relation = database.connection.sql(text).select("*")  # This renames columns that share a name.
        fetched = (relation if limit is None else relation.limit(max(limit, 0))).fetchall()
        total = relation.shape[0] if len(fetched) == limit else len(fetched)
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        tables = f" The tables are: {', '.join(TABLES)}" if "Table with name" in cause else ""
        raise StepscopeError(f"SQL: {cause}{tables}") from None
    columns = relation.columns
    rows = [dict(zip(columns, values, strict=True)) for values in fetched]
    return {"columns": columns, "rows": rows, "total_rows": total, "warnings": []}
