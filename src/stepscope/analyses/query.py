"""The user's own question, in SQL."""

import duckdb

from stepscope.analyses.table import Data
from stepscope.errors import StepscopeError
from stepscope.store.database import Database
from stepscope.store.schema import TABLES


def query(database: Database, text: str) -> Data:
    try:
        statements = database.connection.extract_statements(text)
        # Anything else could write into the run folder, or redefine the tables for the next question.
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise StepscopeError("SQL: give one statement that reads, such as SELECT, DESCRIBE or SHOW TABLES")
        relation = database.connection.sql(text).select("*")  # which renames columns that share a name
        rows = [dict(zip(relation.columns, values, strict=True)) for values in relation.fetchall()]
    except duckdb.Error as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())
        tables = f" The tables are: {', '.join(TABLES)}" if "Table with name" in cause else ""
        raise StepscopeError(f"SQL: {cause}{tables}") from None
    return {"columns": relation.columns, "rows": rows, "warnings": []}
