"""`deburr check` and `deburr evaluate`: measurements that store nothing."""

import time
from dataclasses import dataclass

from deburr.config import Config
from deburr.edit import Subject
from deburr.errors import InputError
from deburr.evaluation import Encoded, Evaluation
from deburr.export.folder import require_ours
from deburr.files import require_creatable
from deburr.model.source import ModelSource
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.preparation import measure_baseline
from deburr.pipeline.running import export_folder
from deburr.pipeline.workshop import Workshop, require_prompts_fit
from deburr.results import Baseline, Holdout

_TIMED_PROMPTS = 32
# A default study, in full trials: the fit, the holdout and export, and each raced trial on average.
_FIT_STEP, _FINISH, _RACED_TRIAL, _SURVEYS = 0.15, 6.0, 0.12, 4


@dataclass(frozen=True)
class Preflight:
    counts: dict[str, int]
    rendered: str
    path: str
    dtype: str
    device: str
    edited: list[str]
    baseline: Baseline
    weight_bytes: int
    peak_bytes: int
    free_bytes: int
    trial_seconds: float
    study_seconds: float


def check(config: Config) -> Preflight:
    inputs = Inputs.read(config)
    require_creatable(config.output)
    require_ours(export_folder(config), inputs.source)
    workshop, prompts = _load(inputs)
    engine, placements = workshop.engine, workshop.placements(required=config.export.format == "merged")
    baseline = Baseline(**measure_baseline(workshop, config, prompts)["scores"])
    target = prompts.tokens["target.search"]
    started = time.monotonic()
    engine.generate(prompts.tokens["neutral.search"][:_TIMED_PROMPTS], config.max_new_tokens)
    trial = (time.monotonic() - started) * len(target) / min(_TIMED_PROMPTS, len(prompts.tokens["neutral.search"]))
    first = int(config.search.first_layer * (workshop.writers[-1].layer + 1))
    edited = [writer for writer in workshop.writers if writer.layer >= first]
    fit = config.search.fit_steps * _FIT_STEP * 100 / len(target) * (config.search.method == "fitted")
    surveys = min(_SURVEYS, config.study.trials)
    cache = sum(len(prompt) + config.max_new_tokens for prompt in target) * engine.footprint.per_token
    return Preflight(
        counts={name: len(tokens) for name, tokens in prompts.tokens.items()},
        rendered=engine.tokenizer.decode(target[0]),
        path=engine.path,
        dtype=workshop.dtype,
        device=str(engine.device),
        edited=[name for writer in edited for name in placements.get(writer.name, [writer.name])],
        baseline=baseline,
        weight_bytes=engine.model.get_memory_footprint(),
        peak_bytes=engine.planner.used_bytes() + cache,
        free_bytes=engine.planner.headroom(),
        trial_seconds=trial,
        study_seconds=trial
        * (fit + _FINISH + surveys + (config.study.trials - surveys) * (_RACED_TRIAL if config.study.racing else 1)),
    )


def evaluate(config: Config, candidate: str) -> Holdout:
    """Scores another checkpoint on the holdout, against the config's model. Both are loaded at once."""
    inputs, source = Inputs.read(config), ModelSource.find(candidate)
    workshop, prompts = _load(inputs)
    other = Workshop.load(config.model_copy(update={"dtype": workshop.dtype}), source).engine
    original = workshop.engine
    if (
        other.tokenizer.get_vocab() != original.tokenizer.get_vocab()
        or other.footprint.per_logits_row != original.footprint.per_logits_row
    ):
        raise InputError(f"model {candidate} has another vocabulary than {config.model}, so they cannot be compared")
    return Evaluation(original, config, prompts, "holdout", inputs.plugins).in_depth(Subject(other))


def _load(inputs: Inputs) -> tuple[Workshop, Encoded]:
    assert inputs.sets is not None
    require_prompts_fit(inputs.config, inputs.source, inputs.sets)
    workshop = Workshop.load(inputs.config, inputs.source)
    return workshop, workshop.encode(inputs.sets, inputs.config)
