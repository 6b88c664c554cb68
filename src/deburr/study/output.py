"""The files at the top of an output folder, and whose they are."""

import sqlite3
from contextlib import closing
from pathlib import Path

from deburr import ownership
from deburr.errors import InputError
from deburr.files import require_creatable
from deburr.results import RESULT_FILE, DamagedResult, Result
from deburr.study.artifacts import FOLDER
from deburr.study.stages import DEFINITION

REPORT_FILE, DATABASE_FILE = "report.html", "study.db"
_FORMAT_1_REPORT = b"<title>deburr: "


def require_usable(output: Path) -> None:
    """Refuses a folder in which a run would replace or change what is not its own study's."""
    require_creatable(output)
    folder, result, report, database = (output / name for name in (FOLDER, RESULT_FILE, REPORT_FILE, DATABASE_FILE))
    earlier = earlier_result(output)
    strays = [
        folder.exists() and (not folder.is_dir() or any(not path.name.startswith(".") for path in folder.iterdir())),
        result.exists() and (earlier is None or earlier.baseline is not None),
        report.exists(),
        database.exists() and not _is_empty_storage(database),
    ]
    # Looked for last, since another worker may be starting the study just now, and it writes this file first.
    if any(strays) and not (folder / DEFINITION.file).is_file():
        raise InputError(
            f"{(folder, result, report, database)[strays.index(True)]} is in the way: deburr did not write it for a "
            f"study in this folder, or else {folder / DEFINITION.file} is missing. Move it away, or use another output."
        )
    for path in (result, report):
        if not _unprovable(path):
            ownership.require_ours(path)


def earlier_result(output: Path) -> Result | None:
    try:
        return Result.read(output) if (output / RESULT_FILE).exists() else None
    except DamagedResult:
        return None


def write_result(output: Path, result: Result) -> None:
    _write(output / RESULT_FILE, result.model_dump_json(indent=1))


def write_report(output: Path, page: str) -> Path:
    return _write(output / REPORT_FILE, page)


def _write(path: Path, text: str) -> Path:
    ownership.write(path, text.encode(), or_set_aside=_unprovable)
    return path


def _unprovable(path: Path) -> bool:
    """A damaged result, and the files of format 1, which had no seals. They are set aside, so nothing is lost."""
    if not path.is_file():
        return False
    if path.name == REPORT_FILE:
        return not ownership.has_seal(path) and _FORMAT_1_REPORT in path.read_bytes()[:400]
    earlier = earlier_result(path.parent)
    return earlier is None or earlier.format_version == 1


def _is_empty_storage(file: Path) -> bool:
    """As a run leaves it that was refused or killed before its study began."""
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True, timeout=600)) as connection:
            return connection.execute("SELECT count(*) FROM studies").fetchone() == (0,)
    except sqlite3.Error:
        return False
