"""report.html, from the output folder alone."""

from pathlib import Path

from deburr.habits.lists import abridged
from deburr.pipeline.saved import SavedStudy
from deburr.report.page import render
from deburr.study.output import write_report
from deburr.study.stages import SITES, directions_of


def report(output: Path) -> Path:
    study, strengths = SavedStudy.read(output), {}
    if study.result.selected is not None:
        edit = study.edit(study.result.selected).projections
        sites = [site for site in study.stages.require(SITES) if site.name in edit]
        strengths = {(site.kind, site.layer): float(edit[site.name].strengths.max()) for site in sites}
    targets = [spec for spec in study.definition.habits.values() if spec.remove]
    directions = {spec.name: study.stages.require(directions_of(number)) for number, spec in enumerate(targets)}
    tasks = {trial.number: scores for trial in study.result.trials if (scores := study.task_scores(trial.number))}
    markers = {spec.name: abridged(spec.signs) for spec in targets}
    return write_report(
        output, render(study.result, study.definition.public_name, markers, directions, strengths, tasks)
    )
