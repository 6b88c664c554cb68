"""Writing a stored trial out, and checking what was written."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch

from deburr.config import Config, Loading
from deburr.edit.space import Site
from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.export.folder import Destination, require_adapter_possible
from deburr.export.manifest import Format, Manifest, ancestors_of, stored_projections
from deburr.files import digest
from deburr.model.fingerprint import WEIGHTS, base_model
from deburr.model.source import ModelSource
from deburr.pipeline.model import Model
from deburr.pipeline.saved import SavedStudy
from deburr.results import Trial
from deburr.study.stages import DEFINITION, ORIGINAL, SITES, holdout_of

if TYPE_CHECKING:
    from deburr.export.verification import Expectation

log = logging.getLogger(__name__)


def destination_in(config: Config, model: Model, trials: Callable[[], Sequence[Trial]]) -> Destination:
    """Where a run puts its selected trial."""
    return _destination(config.output / ("model" if config.export.format == "merged" else "adapter"), model, trials)


def export(
    output: Path,
    to: Path,
    trial: int | None = None,
    format: Format | Literal["gguf"] = "merged",
    verify: bool = False,
    model: str | None = None,
    trust_remote_code: bool = False,
    scale: float = 1.0,
    config: Config | None = None,
) -> Manifest:
    study = SavedStudy.read(output, config)
    chosen, base = study.result.trial(trial), study.model(model, trust_remote_code)
    if format == "gguf":
        return _export_gguf(study, base, chosen, to, verify, scale)
    return export_trial(study, base, chosen, _destination(to, base, lambda: study.result.trials), format, verify, scale)


def export_trial(
    study: SavedStudy,
    model: Model,
    trial: Trial,
    destination: Destination,
    format: Format,
    verify: bool,
    scale: float = 1.0,
) -> Manifest:
    """To verify, the model is unloaded and the export loaded in its place."""
    if format == "lora":
        require_adapter_possible(model.source)
    with destination.staged() as folder:
        manifest = _manifest(study, model, trial, format, scale)
        expectation = _expect(study, model, manifest) if verify else None
        destination.write_weights(manifest, folder)
        if expectation is not None:
            manifest.verification = expectation.check(reloaded(model, folder, format).engine)
        destination.describe(manifest, folder)
    return manifest


def reloaded(model: Model, folder: Path, format: Format) -> Model:
    """The export in that folder, in place of the model."""
    model.unload()
    return model.other(ModelSource.find(str(folder))) if format == "merged" else model.other(model.source, folder)


def stored_dtypes(model: Model, sites: Sequence[Site]) -> set[torch.dtype | None]:
    """Of the edited tensors. None stands for any quantisation."""
    on_disk = Checkpoint(model.source).tensors
    stored = {on_disk[name].dtype for site in sites for name in site.tensors or ()}
    return stored if all(site.tensors for site in sites) and not model.loading.quantize else {None}


def rebuild(manifest_file: Path, to: Path, model: str | None = None, trust_remote_code: bool = False) -> None:
    manifest = Manifest.read(manifest_file)
    if model is None and manifest.base_revision is None:
        raise InputError(f"the base model {manifest.base_model} was a local folder: give its place with --model")
    source = base_model(model or manifest.base_model, manifest.base_revision, manifest.base)
    if manifest.format_version == 1 and source.revision is None:
        manifest.notes.append("Only the base model's weights could be checked against those that gave these scores.")
        log.warning("%s", manifest.notes[-1])
    base = Model(source, "stored", Loading(trust_remote_code=trust_remote_code))
    destination = Destination(
        to, source, lambda other: other.projections == manifest.projections, base.unquantised_writers
    )
    with destination.staged() as folder:
        destination.write_weights(manifest, folder)
        destination.describe(manifest, folder)


def _export_gguf(study: SavedStudy, model: Model, trial: Trial, to: Path, verify: bool, scale: float) -> Manifest:
    from deburr.export.gguf import write_gguf

    if verify:
        raise InputError("--verify cannot load a GGUF adapter; --format lora writes the same edit, and can be verified")
    manifest = _manifest(study, model, trial, "lora", scale)
    write_gguf(
        manifest,
        model.source,
        model.unquantised_writers,
        to,
        digest(study.stages.artifacts.require(DEFINITION.file).content),
    )
    return manifest


def _destination(folder: Path, model: Model, trials: Callable[[], Sequence[Trial]]) -> Destination:
    """An export is this study's if it holds one of its trials, to the last digit of every score."""

    def belongs(manifest: Manifest) -> bool:
        return manifest.trial in trials() and manifest.base_weights == "sha256:" + model.source.weights_digest()

    return Destination(folder, model.source, belongs, model.unquantised_writers)


def _manifest(study: SavedStudy, model: Model, trial: Trial, format: Format, scale: float) -> Manifest:
    definition, habits = study.definition, study.habits
    return Manifest(
        format=format,
        base_model=model.source.public_name,
        base_revision=model.source.revision,
        base_weights=definition.model[WEIGHTS],
        base=definition.model,
        markers=[marker for habit in habits if not habit.stays for marker in habit.markers],
        baseline_rate=study.stages.require(ORIGINAL).scores.rate,
        habits=habits,
        decoding=definition.settings.drawn,
        trial=Trial(**dict(trial)),
        scale=scale,
        holdout=study.stages.get(holdout_of(trial.number)) if scale == 1 else None,
        tasks=study.task_scores(trial.number) if scale == 1 else [],
        ancestors=ancestors_of(model.source),
        notes=study.result.notes if study.result.format_version > 1 else [*study.result.notes, *definition.notes],
        projections=stored_projections(study.edit(trial, model, scale), study.stages.require(SITES)),
    )


def _expect(study: SavedStudy, model: Model, manifest: Manifest) -> Expectation:
    from deburr.export.verification import Expectation

    task, stored = study.task, stored_dtypes(model, study.stages.require(SITES))
    return Expectation.of(model.subject(manifest.edit()), task, manifest.holdout, stored)
