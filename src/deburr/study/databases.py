"""Where trials are stored, and the locks that let workers share them.

A lock dies with its process, so holding a trial's lock is what shows that its worker is alive.
"""

import hashlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock, Timeout
from optuna.exceptions import StorageInternalError
from optuna.storages import RDBStorage
from sqlalchemy import text
from sqlalchemy.exc import ArgumentError, DBAPIError, InterfaceError, OperationalError

from deburr.config import Study
from deburr.errors import DeburrError, InputError
from deburr.study.output import DATABASE_FILE

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.05
_OUTAGE_SECONDS = 900
_FIRST_CONTACT_SECONDS = 8


def open_database(output: Path, settings: Study) -> Database:
    return PostgreSQL(settings.storage.get_secret_value(), settings.name) if settings.storage else Database(output)


class Database:
    """SQLite in the output folder, with file locks."""

    study_name = Study().name

    def __init__(self, output: Path) -> None:
        self._file, self._locks = output / DATABASE_FILE, output / ".locks"

    def open_storage(self) -> RDBStorage:
        with self.lock("create"):
            if not self._file.exists():  # built aside, so that a kill cannot leave half a schema
                fresh = self._file.with_name(f".{DATABASE_FILE}.partial")
                for leftover in self._file.parent.glob(f"{fresh.name}*"):
                    leftover.unlink()
                self._sqlite(fresh).engine.dispose()
                fresh.replace(self._file)
            return self._sqlite(self._file)

    @staticmethod
    def _sqlite(file: Path) -> RDBStorage:
        url = sqlalchemy.URL.create("sqlite", database=str(file)).render_as_string()
        return RDBStorage(url, engine_kwargs={"connect_args": {"timeout": 600}})

    @contextmanager
    def try_lock(self, name: str) -> Iterator[Callable[[], Any] | None]:
        """Gives None if another worker holds it, or else a function that raises if the lock has been lost."""
        self._locks.mkdir(exist_ok=True)
        lock = FileLock(self._locks / name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            yield None
            return
        try:
            yield lambda: None
        finally:
            if name.startswith("trial-"):  # or a long study would leave thousands
                with suppress(OSError):
                    (self._locks / name).unlink()
            lock.release()

    @contextmanager
    def lock(self, name: str) -> Iterator[Callable[[], Any]]:
        while True:
            with self.try_lock(name) as held:
                if held is not None:
                    yield held
                    return
            time.sleep(_POLL_SECONDS)

    def patiently[Value](self, action: Callable[[], Value]) -> Value:
        """Runs an action that may be repeated, and turns a storage failure into a plain message."""
        try:
            return action()
        except (DBAPIError, StorageInternalError) as error:
            raise DeburrError(
                f"cannot use {self._file}: {_driver_error(error).orig}. If the disk is full, free some space and run "
                "the same command again; if the file is damaged, restore it from a copy."
            ) from None


class PostgreSQL(Database):
    """A server, with advisory locks. It also holds the artifacts, so workers need no shared folder."""

    def __init__(self, url: str, study_name: str) -> None:
        if find_spec("psycopg") is None:
            raise InputError("study.storage needs a PostgreSQL driver: install deburr with its `postgres` extra")
        try:
            self._url = sqlalchemy.make_url(url).set(drivername="postgresql+psycopg")
        except ArgumentError, ValueError:
            raise InputError("study.storage is not a valid database URL") from None
        if "@" in (self._url.host or "") + (
            self._url.database or ""
        ):  # the rest of a password, which errors would show
            raise InputError("study.storage: write @ in a password as %40, and / as %2F")
        self.study_name, self._reached = study_name, False
        # Keep-alives make each side notice within a minute that the other's machine has vanished.
        self._options = {
            "pool_pre_ping": True,
            "connect_args": {
                "connect_timeout": 5,
                "keepalives_idle": 30,
                "keepalives_interval": 10,
                "keepalives_count": 3,
            },
        }
        self._engine = sqlalchemy.create_engine(self._url, isolation_level="AUTOCOMMIT", **self._options)
        with self.lock("create"):
            self._execute(
                "CREATE TABLE IF NOT EXISTS deburr_artifacts "
                "(study text, name text, content bytea NOT NULL, PRIMARY KEY (study, name))"
            )

    def open_storage(self) -> RDBStorage:
        with self.lock("create"):
            return RDBStorage(self._url.render_as_string(hide_password=False), engine_kwargs=dict(self._options))

    def get(self, name: str) -> bytes | None:
        return self._execute("SELECT content FROM deburr_artifacts WHERE study = :study AND name = :name", name=name)

    def put_if_absent(self, name: str, content: bytes) -> None:
        statement = "INSERT INTO deburr_artifacts VALUES (:study, :name, :content) ON CONFLICT DO NOTHING"
        self._execute(statement, name=name, content=content)

    def _execute(self, statement: str, **values: Any) -> Any:
        def run() -> Any:
            with self._engine.connect() as connection:
                result = connection.execute(text(statement), {"study": self.study_name, **values})
                return result.scalar() if result.returns_rows else None

        return self.patiently(run)

    @contextmanager
    def try_lock(self, name: str) -> Iterator[Callable[[], Any] | None]:
        scope = "" if name == "create" else self.study_name  # all studies share the tables
        key = {"key": int.from_bytes(hashlib.sha256(f"{scope}/{name}".encode()).digest()[:8], signed=True)}

        def attempt() -> tuple[sqlalchemy.Connection, bool]:
            connection = self._engine.connect()
            connection.execute(
                text("SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3")
            )
            return connection, bool(connection.scalar(text("SELECT pg_try_advisory_lock(:key)"), key))

        connection, taken = self.patiently(attempt)
        try:
            yield (lambda: connection.scalar(text("SELECT 1"))) if taken else None
        finally:
            with suppress(sqlalchemy.exc.SQLAlchemyError), connection:  # a restart has released it already
                if taken:
                    connection.execute(text("SELECT pg_advisory_unlock(:key)"), key)

    def patiently[Value](self, action: Callable[[], Value]) -> Value:
        deadline = None
        while True:
            try:
                value = action()
            except (DBAPIError, StorageInternalError) as error:
                cause = _driver_error(error)
                reason = self._without_password(str(cause.orig))
                if deadline is None:
                    deadline = time.monotonic() + (_OUTAGE_SECONDS if self._reached else _FIRST_CONTACT_SECONDS)
                    if self._reached:
                        log.warning("The database is unavailable (%s); waiting for it", reason)
                refused = re.search("authentication failed|does not exist|no password", reason)
                if refused or not isinstance(cause, OperationalError | InterfaceError) or time.monotonic() > deadline:
                    kind = DeburrError if self._reached else InputError
                    raise kind(f"cannot use the database in study.storage: {reason}") from None
                time.sleep(1)
            else:
                self._reached = True
                return value

    def _without_password(self, message: str) -> str:
        for secret in filter(None, (self._url.password, self._url.query.get("password"))):
            message = message.replace(str(secret), "***")
        return message.strip().partition("\n")[0]


def _driver_error(error: BaseException) -> DBAPIError:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, DBAPIError):
        # Optuna retries a failed read, and reports only the second failure.
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        raise error
    return cause
