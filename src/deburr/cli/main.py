"""The entry point: runs a command, and turns failures and signals into one message and an exit code."""

import atexit
import errno
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NoReturn

from deburr.cli.arguments import parse
from deburr.cli.terminal import say, start_logging
from deburr.errors import DeburrError

_GRACE_SECONDS = 3


class _Stopped(BaseException):
    """Not an Exception, so that no library takes it for an error of its own."""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    received: list[int] = []

    def stop(number: int, frame: FrameType | None) -> None:
        received.append(number)
        logging.disable()  # a library that is interrupted mid-call may log a traceback
        sys.unraisablehook = lambda _: None
        # A study survives being killed, so if unwinding is slow or a library swallows this, just leave.
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [128 + number])
        timer.daemon = True
        timer.start()
        raise _Stopped

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    # OpenMP's threads spin for milliseconds by default, which makes two workers on one CPU 30 times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    atexit.register(_skip_last_collection)
    resumable = False
    try:
        arguments = parse(argv)
        resumable = arguments.command == "run"
        start_logging()
        module, _, function = arguments.handler.partition(":")
        getattr(import_module(f"deburr.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except BaseException as error:
        if received:
            say("Stopped." + " Run the same command to resume." * resumable, error=True)
            sys.exit(128 + received[0])
        sys.exit(_explain(error, resumable))
    sys.exit(0)


def _skip_last_collection() -> None:
    """It walks all of torch's objects. But Triton prints a page about leaks if its own are not collected."""
    if "triton" not in sys.modules:
        gc.freeze()


def _explain(error: BaseException, resumable: bool) -> int:
    if isinstance(error, BrokenPipeError):  # as in `deburr generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    if not isinstance(error, DeburrError | OSError):
        raise error
    code = error.exit_code if isinstance(error, DeburrError) else 1
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    advice = "\nFinished work is kept: run the same command to resume." if resumable and code == 1 else ""
    say(f"error: {'the disk is full: ' if full else ''}{error}{advice}", error=True)
    return code
