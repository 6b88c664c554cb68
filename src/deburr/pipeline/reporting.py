"""report.html, from the output folder alone."""

from pathlib import Path

from deburr.files import write_atomically
from deburr.pipeline.stored import StoredStudy
from deburr.report.page import render
from deburr.results import Result
from deburr.study.artifacts import Artifacts

REPORT_FILE = "report.html"


def write_report(output: Path) -> Path:
    result, study = Result.read(output), StoredStudy(Artifacts(output))
    strengths = {}
    if result.selected is not None:
        edit = study.space.projections(result.selected.params, study.space.fit)
        strengths = {(s.kind, s.layer): float(edit[s.name].strength) for s in study.space.sites if s.name in edit}
    page = render(result, study.definition["public_name"], study.definition["settings"], study.directions, strengths)
    write_atomically(output / REPORT_FILE, page.encode())
    return output / REPORT_FILE
