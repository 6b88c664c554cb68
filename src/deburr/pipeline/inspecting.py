"""`deburr check`: all that a run would refuse, and what it would cost. Nothing is stored."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from deburr.config import Config, set_name
from deburr.data.encoded import tokens_of
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.edit.space import first_edited_layer
from deburr.fit.fitter import REFIT_SHARE
from deburr.fit.lessons import GROUP
from deburr.habits.finding import Span
from deburr.habits.habit import Habit
from deburr.habits.markers import Markers
from deburr.judges.contrast import Contrast
from deburr.measure.answers import whole_answers
from deburr.measure.baseline import measure_original
from deburr.measure.replies import exchanges
from deburr.pipeline.exporting import destination_in
from deburr.pipeline.inputs import Inputs
from deburr.pipeline.rehearsal import rehearse
from deburr.results import Baseline
from deburr.study.definition import HabitSpec
from deburr.study.output import earlier_result, require_usable

_CONTEXT = 30  # characters on each side of a match
# A study, in the time of one set of replies: a step of the fit, all that is done once, and each kind of trial.
_FIT_STEP, _FINISH, _RACED_TRIAL, _FULL_TRIAL = 0.35, 18.0, 0.05, 2.0
_IN_FULL = 8  # trials, as a rule


@dataclass(frozen=True)
class MarkerUse:
    marker: str
    replies: int
    match: tuple[str, str, str] | None  # the first one, between the text before and after it


@dataclass(frozen=True)
class Preflight:
    counts: dict[str, int]
    notes: list[str]
    rendered: str
    path: str
    dtype: str
    device: str
    decoding: Decoding
    edited: list[str]
    baseline: Baseline
    ended: float  # the share of replies that stop by themselves
    markers: dict[str, list[MarkerUse]]  # by prompt set
    judged: dict[str, list[str]]  # the sets that have no markers, with what their pairs taught
    weight_bytes: int
    trial_bytes: int
    fit_bytes: int | None
    free_bytes: int
    trial_seconds: float
    study_seconds: float


def check(config: Config) -> Preflight:
    require_usable(config.output)
    inputs, earlier = Inputs.read(config), earlier_result(config.output)
    model, settings = inputs.model(), inputs.definition.settings
    destination_in(config, model, lambda: earlier.trials if earlier else []).require_replaceable()
    prompts, sites = inputs.prompts(model), model.sites(must_merge=config.export.format == "merged")
    task = inputs.task(prompts)
    rehearse(model, task, sites, settings.search, config.export.format, config.output)
    engine, original = model.engine, measure_original(model.jittered(settings.search), task, inputs.scorers)
    started = time.monotonic()
    answers = {
        habit.name: whole_answers(
            Subject(engine), tokens_of(habit.prompts.search), settings.max_new_tokens, settings.drawn
        )
        for habit in task.habits
    }
    trial = time.monotonic() - started
    by_set = {set_name(habit.name, habit.stays): habit for habit in task.habits}
    texts = {name: [one.text for one in answers[habit.name]] for name, habit in by_set.items()}
    markers = {name: _uses(inputs.definition.habits[name], habit, texts[name]) for name, habit in by_set.items()}
    target = [prompt.tokens for habit in task.targets for prompt in habit.prompts.search]
    layers, fitted = sites[-1].layer + 1, settings.search.method == "fitted"
    first = first_edited_layer(settings.search, layers)
    fit_lengths = [len(prompt.tokens) for splits in prompts.sets.values() for prompt in splits.fit]
    group = [length + settings.search.kl_tokens for length in sorted(fit_lengths)[-2 * GROUP :]]
    fit_bytes = engine.gradient_bytes(group, [settings.search.kl_tokens] * len(group), layers - first)
    fit = (settings.search.fit_steps or 0) * _FIT_STEP * 100 * len(task.targets) / len(target) * fitted
    surveys, used = min(_IN_FULL, config.study.trials), engine.planner.used_bytes()
    raced = (config.study.trials - surveys) * (_RACED_TRIAL if config.study.racing else _FULL_TRIAL)
    fit *= 1 + REFIT_SHARE * min(config.study.refits, config.study.trials - 1)
    return Preflight(
        counts={
            f"{name}.{split}": len(some) for name, sets in prompts.sets.items() for split, some in vars(sets).items()
        },
        notes=[*inputs.sets.notes, *model.remarks(sites)],
        rendered=engine.tokenizer.decode(target[0]),
        path=engine.path,
        dtype=model.settled_dtype,
        device=str(engine.device),
        decoding=settings.drawn,
        edited=[name for site in sites if site.layer >= first for name in site.tensors or [site.name]],
        baseline=original.scores,
        ended=fmean(one.finished for some in answers.values() for one in some),
        markers=markers,
        judged={
            name: habit.detector.strongest() if isinstance(habit.detector, Contrast) else []
            for name, habit in by_set.items()
            if not habit.detector.instant
        },
        weight_bytes=engine.model.get_memory_footprint(),
        trial_bytes=used + sum(len(tokens) + settings.max_new_tokens for tokens in target) * engine.footprint.per_token,
        fit_bytes=used + fit_bytes if fitted else None,
        free_bytes=engine.planner.headroom(),
        trial_seconds=trial,
        study_seconds=trial * (fit + _FINISH + surveys * _FULL_TRIAL + raced),
    )


def _uses(spec: HabitSpec, habit: Habit, answers: Sequence[str]) -> list[MarkerUse]:
    """Of each marker; or of the judge, with a reply that it fails and one that it passes."""
    if isinstance(habit.detector, Markers):
        found: dict[str, dict[int, Span]] = {marker: {} for marker in spec.markers}
        for row, answer in enumerate(answers):
            for marker, span in habit.detector.matches(answer):
                found[marker].setdefault(row, span)
    else:
        findings = list(enumerate(habit.detector.locate_all(exchanges(habit.prompts.search, answers))))
        found = {
            "shows it, in one place": {row: one.spans[0] for row, one in findings if one.spans},
            "shows it, as a whole": {
                row: (0, len(answers[row])) for row, one in findings if one.shown and not one.spans
            },
            "passes": {row: (0, len(answers[row])) for row, one in findings if not one.shown},
        }
    return [MarkerUse(name, len(spans), _first_match(answers, spans)) for name, spans in found.items()]


def _first_match(answers: Sequence[str], spans: dict[int, Span]) -> tuple[str, str, str] | None:
    for row, (start, end) in spans.items():
        text = answers[row]
        return text[:start][-_CONTEXT:], text[start:end][: 2 * _CONTEXT], text[end:][:_CONTEXT]
    return None
