"""The report's charts, as inline SVG."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from deburr.edit.directions import Directions
from deburr.results import Result, shortfall

_BLUE, _ORANGE, _GREY, _RED = "#2463a6", "#d9730d", "#9aa3ad", "#c0392b"
_STYLE: Any = {
    "svg.fonttype": "none",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


class Charts:
    def __init__(self) -> None:
        self.svg: dict[str, str] = {}

    @contextmanager
    def _axes(self, name: str, x: str, y: str) -> Iterator[Any]:
        with matplotlib.rc_context(_STYLE | {"svg.hashsalt": name}):
            figure = Figure(figsize=(4.8, 3.3), layout="constrained")
            axes = figure.subplots()
            axes.set(xlabel=x, ylabel=y)
            yield axes
            if axes.get_legend_handles_labels()[0]:
                figure.legend(loc="outside upper center", ncols=3, fontsize=9)
            buffer = io.StringIO()
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        self.svg[name] = buffer.getvalue()[buffer.getvalue().index("<svg") :]

    def front(self, result: Result) -> None:
        complete = [trial for trial in result.trials if trial.state == "complete"]
        front = sorted((t.objectives[1], t.objectives[0]) for t in complete if t.number in result.front)
        rate = "the highest habit's rate" if len(result.goals) > 1 else "rate on target prompts"
        with self._axes("front", "KL on neutral prompts", rate) as axes:
            for label, marker, eligible in (("complete", "o", True), ("breaks a constraint", "x", False)):
                if points := [(trial.kl, trial.rate) for trial in complete if trial.eligible == eligible]:
                    axes.scatter(*zip(*points), s=22, marker=marker, color=_GREY, label=label)
            if front:
                axes.step(*zip(*front), "o-", where="post", color=_BLUE, markersize=5, label="front")
            if result.selected is not None:
                point = result.selected.kl, result.selected.rate
                axes.scatter(
                    *point,
                    s=220,
                    marker="*",
                    color=_ORANGE,
                    zorder=3,
                    label=f"selected: trial {result.selected.number}",
                )
            if result.baseline is not None:
                axes.scatter(0, result.baseline.rate, marker="s", color="black", label="original")
            for number, goal in enumerate(set(result.goals.values())):
                axes.axhline(goal, color=_RED, linestyle=":", label=None if number else "goal")
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.xaxis.set_major_locator(MaxNLocator(5))

    def progress(self, result: Result) -> None:
        clock = dict(zip(result.trial_seconds, accumulate(result.trial_seconds.values())))
        with self._axes("progress", "seconds spent in trials", "KL on neutral prompts") as axes:
            for state, label, colour in (("abandoned", "abandoned (estimate)", _GREY), ("complete", "complete", _BLUE)):
                trials = [trial for trial in result.trials if trial.state == state and trial.objectives]
                if points := [(clock[t.number], t.objectives[1]) for t in trials]:
                    axes.scatter(*zip(*points), s=14, color=colour, label=label)
            met = [trial for trial in result.trials if trial.eligible and not shortfall(trial.rates, result.goals)]
            if met:
                best = list(accumulate((trial.objectives[1] for trial in met), min))
                times = [*(clock[trial.number] for trial in met), max(clock.values())]
                axes.step(times, [*best, best[-1]], where="post", color=_ORANGE, label="best at the goal")
            kls = sorted(trial.objectives[1] for trial in result.trials if trial.objectives)
            if kls and kls[-1] > 0:  # a few hopeless trials must not flatten the rest
                axes.set_ylim(0, 1.1 * min(kls[-1], 5 * kls[len(kls) // 2] or kls[-1]))

    def strengths(self, strengths: Mapping[tuple[str, int], float], layers: int) -> None:
        with self._axes("strengths", "layer", "strength") as axes:
            for kind, label, shift, colour in (
                ("attention", "attention or mixer", -0.2, _BLUE),
                ("mlp", "MLP or experts", 0.2, _ORANGE),
            ):
                if bars := [(layer + shift, value) for (own, layer), value in strengths.items() if own == kind]:
                    axes.bar(*zip(*bars), width=0.4, color=colour, label=label)
            axes.set_xlim(-0.7, layers - 0.3)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    def separation(self, by_habit: Mapping[str, Directions]) -> None:
        with self._axes("separation", "layer", "gap, in standard deviations") as axes:
            for name, directions in by_habit.items():
                axes.plot(directions.separation.tolist(), "o-", markersize=4, label=name if len(by_habit) > 1 else None)
            axes.set_ylim(bottom=0)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        name, directions = next(iter(by_habit.items()))
        with self._axes(
            "projection", f"along the direction, at layer {directions.best_layer}", "largest other variation"
        ) as axes:
            axes.scatter(*directions.target_points.T.tolist(), s=12, alpha=0.7, color=_ORANGE, label=name)
            axes.scatter(*directions.neutral_points.T.tolist(), s=12, alpha=0.7, color=_BLUE, label="neutral")

    def batches(self, result: Result) -> None:
        with self._axes("batches", "seconds since the first batch", "batch size") as axes:
            for fitted, label, marker, colour in ((True, "fitted", "o", _BLUE), (False, "out of memory", "x", _RED)):
                events = [event for event in result.batches if event.fitted == fitted]
                if points := [(event.time - result.batches[0].time, event.size) for event in events]:
                    axes.scatter(*zip(*points), s=14 if fitted else 40, marker=marker, color=colour, label=label)
            axes.set_ylim(bottom=0)
