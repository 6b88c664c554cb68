"""What is computed once per study and stored: prompts, baseline, directions and the gradient fit."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from deburr.config import Config
from deburr.directions import find_directions
from deburr.edit import Subject
from deburr.errors import InputError, MemoryExhausted, NonFiniteError
from deburr.evaluation import Encoded, Evaluation, rates
from deburr.pipeline import stored as names
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.stored import StoredStudy
from deburr.pipeline.workshop import Workshop
from deburr.results import Baseline
from deburr.scorers.behaviour import MARKED
from deburr.scorers.spans import Span, margin, marked_spans
from deburr.search.fitting import FitState, Fitter, NothingToFit
from deburr.search.space import Fit

log = logging.getLogger(__name__)
_MARGIN_SPANS = 12
_DIRECTION_PROMPTS = 1000  # per set: more no longer moves a mean, and residuals are large
_RARE = 0.02


def measure_baseline(workshop: Workshop, config: Config, prompts: Encoded) -> dict[str, Any]:
    evaluation, original = Evaluation(workshop.engine, config, prompts, "search"), Subject(workshop.engine)
    outcomes = evaluation.replies(original)
    scores = Baseline(**dict(rates(outcomes)), keep=evaluation.keep_rates(original))
    if scores.marker_rate <= min(_RARE, config.study.goal_rate):
        raise InputError(
            f"the target prompts do not show the behaviour: {scores.marker_rate:.0%} of {scores.prompts} replies "
            f"contain a marker, so there is nothing to remove. Check target.markers and the prompts. "
            f"The first reply was {outcomes[0].answer[:200]!r}"
        )
    spans = marked_spans(evaluation.behaviour, evaluation.target, outcomes)
    return {
        "scores": scores.model_dump(),
        "marked": [index for index, outcome in enumerate(outcomes) if outcome.failure == MARKED],
        "spans": [asdict(span) for span in spans[:: max(len(spans) // _MARGIN_SPANS, 1)][:_MARGIN_SPANS]],
        "passages": [asdict(passage) for passage in evaluation.divergence.passages],
    }


def prepare(
    workshop: Workshop, inputs: Inputs, config: Config, study: StoredStudy, phase: Callable[[str], None]
) -> None:
    """Computes whatever is not stored yet."""
    artifacts = study.artifacts
    placements = workshop.placements(required=config.export.format == "merged")
    if artifacts.get(names.BASELINE) is None:
        phase("measuring the original")
        if inputs.sets is not None and artifacts.get(names.PROMPTS) is None:
            prompts = workshop.encode(inputs.sets, config)
        else:
            prompts = study.prompts
        baseline = measure_baseline(workshop, config, prompts)
        # Only now is it a study. Until here, the user may correct the config and run it again.
        if artifacts.get(names.DEFINITION) is None:
            inputs.require_same_as(artifacts.put(names.DEFINITION, inputs.definition(workshop.dtype)))
        artifacts.put(names.PROMPTS, vars(prompts))
        artifacts.put(names.BASELINE, baseline)
    if artifacts.get(names.WRITERS) is None:
        writers = [
            {"name": w.name, "layer": w.layer, "branch": w.branch, "tensors": placements.get(w.name)}
            | {"gain": None if w.gain is None else w.gain.tolist()}
            for w in workshop.writers
        ]
        artifacts.put(names.WRITERS, writers)
    if artifacts.get(names.DIRECTIONS) is None:
        phase("finding directions")
        sets = (study.prompts.tokens[f"{name}.fit"] for name in ("target", "neutral"))
        target, neutral = (workshop.engine.residuals(part[:: -(-len(part) // _DIRECTION_PROMPTS)]) for part in sets)
        search = config.search
        artifacts.put(
            names.DIRECTIONS,
            vars(find_directions(target, neutral, search.rank, search.orthogonalize, search.winsorize)),
        )
    if artifacts.get(names.FIT) is None:
        artifacts.put(names.FIT, _fit(workshop, config, study, phase) if config.search.method == "fitted" else {})


def _fit(workshop: Workshop, config: Config, study: StoredStudy, phase: Callable[[str], None]) -> dict[str, Any]:
    fitter, state = Fitter(workshop.engine, workshop.writers, study.unfitted_space, study.prompts, config), None
    try:
        for number in range(fitter.rounds):
            name = f"fit-round-{number + 1}.safetensors"
            saved = study.artifacts.get(name)
            if saved is None:
                phase(f"fitting the edit, round {number + 1} of {fitter.rounds}")
                state = fitter.run_round(number, state)
                spans = {key: [asdict(span) for span in value] for key, value in vars(state).items() if key != "fit"}
                saved = study.artifacts.put(name, vars(state.fit) | spans)
            lists = ([Span(**span) for span in saved[key]] for key in ("original_spans", "surviving_spans"))
            state = FitState(Fit(saved["strengths"], saved["offsets"]), *lists)
    # RuntimeError is how torch says that an operation, often a quantised or in-place one, has no gradient.
    except (MemoryExhausted, NothingToFit, NonFiniteError, RuntimeError) as error:
        log.debug("The fit failed", exc_info=True)
        reason = "they do not fit in memory" if isinstance(error, MemoryExhausted) else str(error).partition("\n")[0]
        return {"skipped": f"The search uses curve-shaped strengths, without gradients: {reason}"}
    finally:
        fitter.release()
    assert state is not None
    fitted = workshop.subject(study.unfitted_space.projections({}, state.fit))
    return vars(state.fit) | {"margin": margin(fitted, study.spans)}
