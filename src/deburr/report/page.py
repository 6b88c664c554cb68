"""The page around the charts. Jinja escapes every value but the charts, which hold no user text."""

from collections.abc import Mapping
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from deburr.directions import Directions
from deburr.report.charts import Charts
from deburr.results import Result


def render(
    result: Result,
    model: str,
    settings: Mapping[str, Any],
    directions: Directions,
    strengths: Mapping[tuple[str, int], float],
) -> str:
    charts = Charts()
    charts.front(result)
    charts.progress(result)
    charts.strengths(strengths, len(directions.basis))
    charts.separation(directions)
    charts.batches(result)
    environment = Environment(loader=PackageLoader("deburr.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": "{:.0%}".format, "kl": "{:.4f}".format}
    return environment.get_template("page.html").render(
        result=result, model=model, markers=settings["target.markers"], charts=charts.svg
    )
