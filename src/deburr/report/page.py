"""The page around the charts. Jinja escapes every value but the charts, where Matplotlib does."""

from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined

from deburr.edit.directions import Directions
from deburr.ownership import BLANK_SEAL
from deburr.report.charts import Charts
from deburr.results import Result, TaskScore


def render(
    result: Result,
    model: str,
    markers: Mapping[str, list[str]],
    directions: Mapping[str, Directions],
    strengths: Mapping[tuple[str, int], float],
    tasks: Mapping[int, list[TaskScore]],
) -> str:
    charts = Charts()
    charts.front(result)
    charts.progress(result)
    charts.strengths(strengths, len(next(iter(directions.values())).basis))
    charts.separation(directions)
    charts.batches(result)
    environment = Environment(loader=PackageLoader("deburr.report", "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"percent": "{:.0%}".format, "kl": "{:.4f}".format}
    return environment.get_template("page.html").render(
        result=result, model=model, markers=markers, seal=BLANK_SEAL, charts=charts.svg, tasks=tasks
    )
