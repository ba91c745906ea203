"""A fake SQL Server. Usage: sqlserver.py PORT CERTIFICATE

pysqlbridge, which is independent of tiberius, implements the protocol and evaluates the T-SQL. This file adds
writable tables, transactions and their views, column lists on WITH, sp_describe_first_result_set, and
the catalog entries and isolation rules of linked and memory-optimized tables. sqlfluff parses each query first.
The added parts follow Microsoft's documentation, so they verify rowcast only against our interpretation of it.
"""

import re
import sys
import threading
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from pysqlbridge.catalog import Catalog
from pysqlbridge.certificate import self_signed
from pysqlbridge.logins import Login, LoginStore
from pysqlbridge.server import BridgeServer
from pysqlbridge.source import Table
from pysqlbridge.tds.connection import Connection
from pysqlbridge.tds.result import (
    Bit,
    Column,
    Integer,
    NVarChar,
    Query,
    QueryError,
    QueryResult,
)
from sqlfluff.core import Linter

PASSWORD = "rowcast-tds"
# The login `snapshot` has a database with snapshot isolation, `azure` has Azure SQL Database, and `istanbul` a server
# at UTC+3. A column named `instant` is described as a datetimeoffset, and contains UTC.
VIEW_SERVER_STATE_BY_LOGIN = {"rowcast": 1, "reader": 0, "snapshot": 1, "azure": 1, "istanbul": 1}
TYPE_NAMES = {"Integer": "int", "Float": "float", "Bit": "bit", "DateTime": "datetime"}
DESCRIBE_COLUMNS = ["name", "system_type_name", "source_database", "source_schema", "source_table", "source_column"]
FUNCTIONS = {
    "DATEPART(tzoffset, SYSDATETIMEOFFSET())": "DATEDIFF(minute, GETUTCDATE(), GETDATE())",
    "DATABASEPROPERTYEX(DB_NAME(), 'Updateability')": "'READ_WRITE'",
}

WRITE_PATTERN = re.compile(r"(CREATE TABLE|INSERT INTO|UPDATE|DELETE FROM|DROP TABLE) (\w+)(.*)", re.DOTALL)
DESCRIBE_PATTERN = re.compile(r"EXEC sp_describe_first_result_set N'(.*)', NULL, (\d)", re.DOTALL)
WITH_COLUMNS_PATTERN = re.compile(r"WITH (\w+)\((.*?)\) AS \((.*)\n\) ", re.DOTALL)
DEFINE_PATTERN = re.compile(r"CREATE (VIEW|SYNONYM|EXTERNAL TABLE) (\w+)(?: FOR (.*))?")
MEMORY_OPTIMIZED = " WITH (MEMORY_OPTIMIZED = ON)"
# The linked server `link` and the database `legacy`, which has no snapshot isolation, contain the same tables.
OTHER_DATABASE_PATTERN = re.compile(r"(?:link\.\w+|legacy)\.dbo\.(\w+)|OPENQUERY\(link, 'SELECT \* FROM (\w+)'\)")
CATALOG_COLUMNS = ["type", "schema", "base_object_name", "definition", "is_external", "is_memory_optimized"]
PARSER = Linter(dialect="tsql")


@dataclass
class CatalogEntry:
    type: str = "U"
    synonym_target: str | None = None
    definition: str | None = None
    is_external: bool = False
    is_memory_optimized: bool = False


@cache
def find_syntax_error(sql: str) -> str | None:
    parse_result = PARSER.parse_string(sql)
    if parse_result.violations:
        return str(parse_result.violations[0].desc())
    # sqlfluff accepts OPTION in any SELECT, and SQL Server only in the outermost.
    for bracketed in parse_result.tree.recursive_crawl("bracketed"):
        if any(bracketed.recursive_crawl("option_clause")):
            return "OPTION in a subquery"
    return None


def check_syntax(sql: str) -> None:
    # Normalize literals and table names, so that repeated polls hit the parser cache.
    if message := find_syntax_error(re.sub(r"\b\d+\b", "1", re.sub(r"test_\w+", "t", sql))):
        raise QueryError(f"Incorrect syntax: {message}", number=102)


class FakeSqlServer:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.lock = threading.Lock()
        # pysqlbridge writes only to a session's temporary tables, so one session owns all tables.
        self.writer_session: dict[str, Any] = {}
        # The writes of each open transaction, which take effect when it commits.
        self.open_transactions: dict[int, list[str]] = {}
        self.last_transaction_id = 100
        self.objects: dict[str, CatalogEntry] = {}

    def handle_query(self, query: Any) -> Any:
        with self.lock:
            if query.sql == "BEGIN TRANSACTION":
                self.last_transaction_id += 1
                query.session["open"] = self.last_transaction_id
                self.open_transactions[self.last_transaction_id] = []
            elif query.sql == "COMMIT":
                for statement in self.open_transactions.pop(query.session.pop("open")):
                    self.execute_write(statement)
            elif re.match(r"(CREATE|ALTER|DROP) DATABASE ", query.sql):
                pass  # There is only one database, so tests use unique table names.
            elif define_match := DEFINE_PATTERN.match(query.sql):
                self.define_object(*define_match.groups(), statement=query.sql)
            elif not WRITE_PATTERN.match(query.sql):
                return self.execute_read(query)
            elif "open" in query.session:
                self.open_transactions[query.session["open"]].append(query.sql)
            else:
                self.execute_write(query.sql)
            return QueryResult([], [])

    def define_object(self, kind: str, name: str, synonym_target: str | None, *, statement: str) -> None:
        """The object has a catalog entry and no rows."""
        self.execute_write(f"CREATE TABLE {name} (id int, n int, note nvarchar(40))")
        self.objects[name] = {
            "VIEW": CatalogEntry("V", definition=None if "WITH ENCRYPTION" in statement else statement),
            "SYNONYM": CatalogEntry("SN", synonym_target),
            "EXTERNAL TABLE": CatalogEntry(is_external=True),
        }[kind]

    def execute_write(self, statement: str) -> None:
        verb, name, remainder = WRITE_PATTERN.findall(statement.removesuffix(MEMORY_OPTIMIZED))[0]
        self.objects.setdefault(name, CatalogEntry(is_memory_optimized=statement.endswith(MEMORY_OPTIMIZED)))
        result = self.catalog.answer(Query(f"{verb} #{name}{remainder}", session=self.writer_session))
        if result.error:
            raise result.error
        self.catalog.sources.pop(name, None)
        if table := self.writer_session.get(f"#{name}"):
            self.register_table(name, table.columns, table.rows)

    def register_table(self, name: str, columns: list[Any], rows: list[list[Any]]) -> None:
        self.catalog.sources.pop(name, None)
        self.catalog.add(Table(name, columns, rows))

    def register_views(self, *, is_azure: bool) -> None:
        # For Azure, each open transaction represents a single statement, which has no row for its session.
        session_transactions = [] if is_azure else self.open_transactions
        views: dict[str, tuple[str, list[list[Any]]]] = {
            "dm_tran_session_transactions": (
                "transaction_id session_id",
                [[number, number] for number in session_transactions],
            ),
            "dm_tran_active_transactions": (
                "transaction_id transaction_type",
                [[number, 1] for number in self.open_transactions],
            ),
            # pysqlbridge reports session id 51 for every session.
            "dm_exec_requests": ("transaction_id session_id wait_type", [[1, 51, None]]),
            "dm_exec_sessions": ("session_id is_user_process login_name", [[51, 1, "rowcast"]]),
        }
        for view, (names, rows) in views.items():
            column_types = {"wait_type": NVarChar(60), "login_name": NVarChar(128)}
            self.register_table(view, [Column(name, column_types.get(name, Integer())) for name in names.split()], rows)

    def execute_read(self, query: Any) -> Any:
        sql: str = query.sql
        login = query.session["login"]
        check_syntax(sql)
        if ".all_objects" in sql:
            return self.read_catalog_entry(re.findall(r"\[(\w+)\]'\)", sql)[0])
        if login == "snapshot" and "snapshot_isolation_state = 1" in sql:
            return QueryResult([Column("", Integer())], [[1]])
        self.check_isolation(sql)
        sql = OTHER_DATABASE_PATTERN.sub(lambda match: match[1] or match[2], sql)
        if describe_match := DESCRIBE_PATTERN.fullmatch(sql):
            return self.describe_query(describe_match[1].replace("''", "'"), is_browse_mode=describe_match[2] != "0")
        if with_match := WITH_COLUMNS_PATTERN.search(sql):
            inner_result = self.catalog.answer(Query(with_match[3]))
            names = with_match[2].split(", ")
            self.register_table(
                with_match[1],
                [replace(column, name=name) for column, name in zip(inner_result.columns, names)],
                inner_result.rows,
            )
            sql = sql.replace(with_match[0], "")
        if "sys.dm_" in sql:
            self.register_views(is_azure=login == "azure")
            sql = sql.replace("sys.dm_", "dm_")
        sql = sql.replace("+00:00' AS datetimeoffset)", "' AS datetime2)")
        if login == "istanbul":
            sql = sql.replace("DATEPART(tzoffset, SYSDATETIMEOFFSET())", "180")
        for function, equivalent in FUNCTIONS.items():
            sql = sql.replace(function, equivalent)
        if login == "azure":
            sql = sql.replace("SERVERPROPERTY('EngineEdition')", "5")
        permission = VIEW_SERVER_STATE_BY_LOGIN[login]
        sql = re.sub(r"HAS_PERMS_BY_NAME\(NULL, NULL, 'VIEW SERVER STATE'\)", str(permission), sql)
        return self.catalog.answer(replace(query, sql=sql))

    def read_catalog_entry(self, name: str) -> Any:
        rows = []
        if entry := self.objects.get(name):
            flags = [str(int(flag)) for flag in (entry.is_external, entry.is_memory_optimized)]
            rows.append([entry.type, "dbo", entry.synonym_target, entry.definition, *flags])
        return QueryResult([Column(name, NVarChar(4000)) for name in CATALOG_COLUMNS], rows)

    def check_isolation(self, sql: str) -> None:
        is_snapshot, is_explicit = "LEVEL SNAPSHOT" in sql, "BEGIN TRANSACTION" in sql
        names = re.findall(r"\bFROM (\w+)", sql)
        is_memory_optimized = any(self.objects.get(name, CatalogEntry()).is_memory_optimized for name in names)
        for is_violated, number in [
            (is_snapshot and "legacy" in names, 3952),
            (is_snapshot and "link" in names, 7420),
            (is_snapshot and is_memory_optimized, 41332),
            (is_explicit and is_memory_optimized, 41368),
        ]:
            if is_violated:
                raise QueryError("The table cannot be read in this transaction", number=number)

    def describe_query(self, sql: str, *, is_browse_mode: bool) -> Any:
        check_syntax(sql)
        sql = OTHER_DATABASE_PATTERN.sub(lambda match: match[1] or match[2], sql)
        # The query is run to get its columns, and only a batch's first result is described.
        result = self.catalog.answer(Query(sql.split(" DELETE ")[0]))
        if result.error:
            raise result.error
        table = re.search(r"\bFROM (\w+)", sql) if is_browse_mode else None
        rows: list[list[Any]] = []
        for column in result.columns:
            origin = ["pysqlbridge", "dbo", table[1], column.name] if table else [None] * 4
            type_name = TYPE_NAMES.get(type(column.type).__name__, "nvarchar(max)")
            rows.append([False, column.name, "datetimeoffset(7)" if column.name == "instant" else type_name, *origin])
        if is_browse_mode:
            rows.append([True, "ROWSTAT", "int", None, None, None, None])
        return QueryResult(
            [Column("is_hidden", Bit()), *(Column(name, NVarChar(128)) for name in DESCRIBE_COLUMNS)], rows
        )


def main() -> None:
    # pysqlbridge exposes the user name to a query only for Windows logins.
    Connection.username = property(lambda connection: connection.login.user_name)
    certificate = self_signed("sql.test")
    Path(sys.argv[2]).write_bytes(certificate.cert_pem)
    logins = LoginStore([Login(user, PASSWORD, hashed=False) for user in VIEW_SERVER_STATE_BY_LOGIN])
    BridgeServer(
        "127.0.0.1", int(sys.argv[1]), certificate, FakeSqlServer().handle_query, logins=logins
    ).serve_forever()


if __name__ == "__main__":
    main()
