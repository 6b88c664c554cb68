"""A judge's answers, by a digest of what it was asked. No prompt or reply is stored."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from deburr.errors import DeburrError

FILE = "judged.db"
_WAIT_SECONDS = 120


class Memory:
    """The first answer stands, so that a judge that wavers cannot make workers or restarts disagree."""

    def __init__(self) -> None:
        self._held: dict[str, float] = {}
        self._file: Path | None = None

    def keep_in(self, folder: Path) -> None:
        """Until a study has a folder, answers are only held."""
        self._file, held, self._held = folder / FILE, self._held, {}
        self.add(held)

    def recall(self, keys: Sequence[str]) -> dict[str, float]:
        if self._file is None:
            return {key: self._held[key] for key in keys if key in self._held}
        with self._opened(self._file) as database:
            return dict(row for key in keys for row in database.execute("SELECT * FROM scores WHERE key = ?", [key]))

    def add(self, scores: Mapping[str, float]) -> None:
        if self._file is None:
            self._held.update(scores)
        elif scores:
            with self._opened(self._file) as database:
                database.executemany("INSERT OR IGNORE INTO scores VALUES (?, ?)", scores.items())

    @contextmanager
    def _opened(self, file: Path) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(file, timeout=_WAIT_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS scores (key TEXT PRIMARY KEY, score REAL) WITHOUT ROWID")
                yield database
        except sqlite3.Error as error:
            raise DeburrError(f"cannot use {file}: {error}. If it is deleted, the judge is asked again.") from error
