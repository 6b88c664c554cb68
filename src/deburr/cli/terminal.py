"""Text for the terminal. Prompts and replies stay text: control characters are shown, never obeyed."""

import logging
import os
import re
import sys
import time
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_URL_PASSWORD = re.compile(r"(postgres\S*://[^:/\s]*:)\S*@")


def inert(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "", error: bool = False, end: str = "\n") -> None:
    stream = sys.stderr if error else sys.stdout
    text = inert(_URL_PASSWORD.sub(r"\1***@", text) if error else text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, end=end, flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "warning: " if record.levelno >= logging.WARNING else ""
        say(f"{time.strftime('%H:%M:%S')} {level}{record.getMessage()}", error=True)


def start_logging() -> None:
    log = logging.getLogger("deburr")
    log.handlers, log.propagate = [_Lines()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
