"""Writing a stored trial out, and checking what was written."""

from pathlib import Path

from deburr.batching.oom import release_memory
from deburr.config import Config, Loading
from deburr.engine import Engine
from deburr.errors import InputError
from deburr.evaluation import Evaluation, rates
from deburr.export.checkpoint import Checkpoint
from deburr.export.folder import describe, staged
from deburr.export.lora import require_adapter_possible, write_lora
from deburr.export.manifest import Format, Manifest, stored_projections
from deburr.export.merged import write_merged
from deburr.export.verification import Expectation
from deburr.model.loading import load_model
from deburr.model.source import ModelSource
from deburr.model.writers import find_writers
from deburr.pipeline.stored import StoredStudy
from deburr.pipeline.workshop import Workshop
from deburr.results import Result, Trial
from deburr.study.artifacts import Artifacts


class OpenStudy:
    """A study's output folder and its base model, for the commands that use a finished trial."""

    def __init__(self, output: Path, model: str | None = None, trust_remote_code: bool = False) -> None:
        self.result, self.study = Result.read(output), StoredStudy(Artifacts(output))
        definition = self.study.definition
        # Whether to run a repository's code is for this user to say, not for whoever made the study.
        loading = {"quantize": definition["settings"]["loading.quantize"], "trust_remote_code": trust_remote_code}
        self.config = self.study.config(loading=loading)
        self.source = base_model(model or self.result.model, definition["revision"], self.study.weights)

    def export(
        self, destination: Path, trial: int | None = None, format: Format = "merged", verify: bool = False
    ) -> Manifest:
        chosen = self.result.trial(trial)
        return export_trial(self.study, self.config, self.source, chosen, destination, format, verify, [])


def base_model(name: str, revision: str | None, weights: str) -> ModelSource:
    try:
        source = ModelSource.find(name, revision)
    except InputError as error:
        raise InputError(f"{error} (if the base model has moved, give its place with --model)") from error
    if "sha256:" + source.weights_digest() != weights:
        raise InputError(f"model {name} has other weights than the edit was made for; give the right one with --model")
    return source


def export_trial(
    study: StoredStudy,
    config: Config,
    source: ModelSource,
    trial: Trial,
    destination: Path,
    format: Format,
    verify: bool,
    loaded: list[Workshop],
) -> Manifest:
    """`loaded` may hold the study's model. It is emptied, so that the export can be loaded in its place."""

    def workshop() -> Workshop:
        loaded.extend([] if loaded else [Workshop.load(config, source)])
        return loaded[0]

    if format == "lora":
        require_adapter_possible(source)
    checkpoint = Checkpoint(source)
    matrices = (
        (lambda name: checkpoint.matrices(study.placements[name]))
        if study.placements
        else (lambda name: workshop().matrices(name))
    )
    with staged(destination, source) as folder:
        edit = study.space.edit(trial.params, matrices)
        manifest = Manifest(
            format=format,
            base_model=source.public_name,
            base_revision=source.revision,
            base_weights=study.weights,
            markers=list(config.target.markers),
            baseline_rate=study.baseline.rate,
            trial=Trial(**dict(trial)),
            holdout=study.holdout(trial.number),
            projections=stored_projections(edit, study.placements),
        )
        expectation = _expect(workshop(), study, config, manifest, checkpoint) if verify else None
        if config.loading.quantize:  # an adapter, too, is made from the original weights
            _unload(loaded)
        _write(manifest, source, folder, config.loading, loaded)
        if expectation is not None:
            _unload(loaded)
            manifest.verification = expectation.check(_reload(config, source, folder, format))
        describe(manifest, source, folder)
    return manifest


def rebuild(manifest_file: Path, destination: Path, model: str | None = None, trust_remote_code: bool = False) -> None:
    manifest = Manifest.read(manifest_file)
    if model is None and manifest.base_revision is None:
        raise InputError(f"the base model {manifest.base_model} was a local folder: give its place with --model")
    source = base_model(model or manifest.base_model, manifest.base_revision, manifest.base_weights)
    with staged(destination, source) as folder:
        _write(manifest, source, folder, Loading(trust_remote_code=trust_remote_code), [])
        describe(manifest, source, folder)


def _write(manifest: Manifest, source: ModelSource, folder: Path, loading: Loading, loaded: list[Workshop]) -> None:
    if manifest.format == "merged":
        write_merged(manifest, source, folder)
    elif loaded:
        write_lora(manifest, loaded[0].writers, folder)
    else:
        model = load_model(source, "stored", device_map="cpu", trust_remote_code=loading.trust_remote_code)
        write_lora(manifest, find_writers(model, model.device), folder)


def _expect(
    workshop: Workshop, study: StoredStudy, config: Config, manifest: Manifest, checkpoint: Checkpoint
) -> Expectation:
    evaluation, subject = (
        Evaluation(workshop.engine, config, study.prompts, "holdout"),
        workshop.subject(manifest.edit()),
    )
    marker_rate = (manifest.holdout or rates(evaluation.replies(subject))).marker_rate
    stored = {checkpoint.tensors[name].dtype for placement in study.placements.values() for name in placement}
    return Expectation.of(evaluation, subject, marker_rate, stored or {None})


def _unload(loaded: list[Workshop]) -> None:
    loaded.clear()
    release_memory()


def _reload(config: Config, source: ModelSource, folder: Path, format: Format) -> Engine:
    if format == "merged":
        return Workshop.load(config, ModelSource.find(str(folder))).engine
    return Workshop.load(config, source, adapter=folder).engine
