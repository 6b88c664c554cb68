"""Proves on a throwaway edit that this checkpoint can be exported and loaded again, before any long work."""

import shutil
import tempfile
from pathlib import Path

from deburr.config import Search
from deburr.edit.space import Site
from deburr.errors import DeburrError, InputError
from deburr.export.folder import Destination
from deburr.export.manifest import Format, Manifest, ancestors_of, stored_projections
from deburr.export.verification import Agreement
from deburr.habits.habit import Task
from deburr.pipeline.exporting import reloaded, stored_dtypes
from deburr.pipeline.model import Model
from deburr.results import Trial

_PROMPTS, _STRENGTH = 8, 2.0
_PREFIX = ".deburr-rehearsal-"


def clear_rehearsals(output: Path) -> None:
    """Those that a killed run left behind."""
    for folder in output.glob(f"{_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)


def rehearse(model: Model, task: Task, sites: list[Site], search: Search, format: Format, output: Path) -> None:
    """The model is unloaded on the way, as it is for the real export."""
    edit = model.random_edit(search, _STRENGTH, {site.name for site in sites})
    edit = edit.preserving_norms(model.matrices) if search.preserve_norms else edit
    prompts = task.targets[0].prompts.fit[:_PROMPTS]
    agreement = Agreement.of(model.subject(edit), prompts, stored_dtypes(model, sites))
    manifest = Manifest(
        format=format,
        base_model=model.source.public_name,
        base_revision=model.source.revision,
        base_weights="",
        markers=[],
        baseline_rate=0,
        ancestors=ancestors_of(model.source),
        trial=Trial(number=0, state="complete", params={}),
        projections=stored_projections(edit, sites),
    )
    # On the output's own disk, which shows that there is room.
    disk = next(path for path in (output, *output.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=_PREFIX, dir=disk) as name:
        try:
            folder = Path(name)
            Destination(folder, model.source, lambda _: False, model.unquantised_writers).write_weights(
                manifest, folder
            )
            gap = agreement.gap(reloaded(model, folder, format).engine)
        except DeburrError, OSError:
            raise
        except Exception as error:  # from peft or a quantiser, which may raise anything
            reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            raise InputError(f"a trial {format} export of model {model.source.name} failed: {reason}") from error
    if gap > agreement.tolerance:
        raise InputError(
            f"a trial {format} export of model {model.source.name} does not give the edit's answers once it is loaded "
            f"again: KL between them is {gap:.4g} (allowed: {agreement.tolerance:.4g}). Try the other export.format."
        )
