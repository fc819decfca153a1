"""What a user can say about rows in a database."""

from dataclasses import dataclass, field
from typing import Any

from betahat.support.errors import UsageError


@dataclass(frozen=True)
class Query:
    """Rows from a database, which are read in batches. The query is run again for later passes.

    sql: a SELECT statement, which is sent as it is written.
    connection: an open connection of sqlite3, DuckDB, psycopg, ADBC or another DB-API driver; or SQLAlchemy's
        engine or connection. It is never committed or closed.
    """

    sql: str
    #: Not shown, since it may hold a password.
    connection: Any = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.sql, str) or not self.sql.strip():
            raise UsageError('Query takes the text of a query first, like bh.Query("SELECT * FROM sales", connection).')
        if not any(hasattr(self.connection, name) for name in ("cursor", "exec_driver_sql", "raw_connection")):
            raise UsageError(
                f"Query needs an open connection, not {type(self.connection).__name__}. "
                'Make one with the database\'s driver, like sqlite3.connect("shop.db").'
            )
