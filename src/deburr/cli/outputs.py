"""Commands that take a study's output folder."""

import json
import threading
import time
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from deburr.cli.comparing import side_by_side
from deburr.cli.display import summary
from deburr.cli.terminal import duration, say
from deburr.errors import InputError
from deburr.model.source import ModelSource
from deburr.results import RESULT_FILE, Result

if TYPE_CHECKING:
    from deburr.config import Config


def status(arguments: Namespace) -> None:
    result = Result.read(arguments.output)
    if arguments.json:
        say(json.dumps(result.model_dump(mode="json"), indent=1))
    else:
        age = max(time.time() - (arguments.output / RESULT_FILE).stat().st_mtime, 0)
        say(f"{summary(result)}\n\nLast updated {duration(age)} ago.")


def report(arguments: Namespace) -> None:
    if not Result.read(arguments.output).trials:
        raise InputError(f"the study in {arguments.output} has no finished trial to report on yet")
    from deburr.pipeline import reporting

    say(f"Wrote {reporting.report(arguments.output)}")


def compare(arguments: Namespace) -> None:
    result = Result.read(arguments.output)
    numbers = [result.trial(number).number for number in dict.fromkeys(arguments.trial or result.front or [None])]
    from deburr.pipeline import evaluating

    holdouts = evaluating.compare(
        arguments.output, numbers, arguments.model, arguments.trust_remote_code, _config(arguments)
    )
    as_json = {"trials": [{"number": number} | one.model_dump(mode="json") for number, one in holdouts.items()]}
    say(json.dumps(as_json, indent=1) if arguments.json else side_by_side(holdouts))


def export(arguments: Namespace) -> None:
    result = Result.read(arguments.output)
    trial = result.trial(arguments.trial)
    # A local base model is hashed on another core while torch is imported.
    threading.Thread(target=_hash_ahead, args=[arguments.model or result.model], daemon=True).start()
    from deburr.export.card import shortcomings
    from deburr.pipeline import exporting

    options = {name: getattr(arguments, name) for name in ("format", "verify", "model", "trust_remote_code", "scale")}
    manifest = exporting.export(arguments.output, arguments.to, trial.number, **options, config=_config(arguments))
    verified = manifest.verification
    if manifest.holdout is not None:
        say("\n".join([manifest.holdout.headline, *(f"- {flag}" for flag in manifest.holdout.flags)]))
    for problem in shortcomings(manifest):
        say(f"warning: {problem}", error=True)
    say(f"Wrote trial {trial.number} to {arguments.to}")
    if verified is not None:
        say(f"Reloaded, on the holdout: rate {verified.rate:.0%}, KL {verified.kl:.4f}")


def _config(arguments: Namespace) -> Config | None:
    from deburr.config import Config

    return arguments.judges and Config.from_file(arguments.judges)


def _hash_ahead(model: str) -> None:
    with suppress(OSError, InputError):  # the export will meet it too, and report it
        if Path(model).expanduser().is_dir():
            ModelSource.find(model).weights_digest()


def rebuild(arguments: Namespace) -> None:
    from deburr.pipeline import exporting

    exporting.rebuild(arguments.manifest, arguments.to, arguments.model, arguments.trust_remote_code)
    say(f"Wrote {arguments.to}")
