"""Commands that take a config. Heavy imports wait until the config has been read."""

import json
import os
from argparse import Namespace
from typing import TYPE_CHECKING

from deburr.cli.display import holdout_summary, live_status, summary, verdict_summary
from deburr.cli.terminal import duration, say, table
from deburr.config import Config
from deburr.errors import NothingToExport

if TYPE_CHECKING:
    from deburr.pipeline.inspecting import MarkerUse

_WEIGHTS_LISTED, _MARKERS_LISTED = 200, 40


def run(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    with live_status() as status:
        from deburr.pipeline.run import run

        result = run(config, status)
    say(summary(result) + "\n")
    for path in (config.output / name for name in (result.export, "report.html", "result.json") if name):
        say(f"Wrote {os.path.relpath(path) if path.is_relative_to(os.getcwd()) else path}")
    if result.selected is None:
        raise NothingToExport("nothing was exported, since no trial is complete and within the constraints")


def check(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    from deburr.pipeline import inspecting

    found = inspecting.check(config)
    baseline, edited = found.baseline, found.edited
    say("Prompts read\n" + table([(f"  {name}", count) for name, count in found.counts.items()]))
    for note in found.notes:
        say(f"Warning: {note}")
    say(f"\nOne rendered prompt\n{found.rendered}\n")
    say(f"Weights to be edited: {len(edited)}")
    say(
        "\n".join(f"  {name}" for name in edited[:_WEIGHTS_LISTED]) + "\n  ..." * (len(edited) > _WEIGHTS_LISTED) + "\n"
    )
    for name, uses in found.markers.items():
        what = "The judge" if name in found.judged else "Markers"
        say(f"{what} of {name}, in {found.counts[f'{name}.search']} of the original's replies")
        if found.judged.get(name):
            say(f"  Its pairs differ most in: {', '.join(found.judged[name])}")
        if len(uses) > _MARKERS_LISTED:
            say(f"  {sum(use.replies > 0 for use in uses):,} of {len(uses):,} matched. The commonest:")
            uses = sorted(uses, key=lambda use: -use.replies)[:_MARKERS_LISTED]
        say(table([_marker_row(use) for use in uses]) + "\n")
    fit = f", {found.fit_bytes / 1e9:.1f} GB in the fit's largest step" if found.fit_bytes else ""
    rows = [
        ("Engine", f"{found.path} path, {found.dtype}, on {found.device}"),
        ("Replies", f"{found.decoding}; {found.ended:.0%} stop within max_new_tokens"),
        ("Export", f"a trial edit was written ({config.export.format}), loaded again, and gave the same answers"),
        *(
            (
                "Baseline rate" + f" of {name}" * (len(baseline.habits) > 1),
                f"{rates.rate:.0%} ({rates.marker_rate:.0%} with the habit) of {rates.prompts} prompts",
            )
            for name, rates in baseline.habits.items()
        ),
        *(
            (f"Keeps {name}", f"{rate:.0%} (min_rate {config.keeps[name].min_rate:.0%})")
            for name, rate in baseline.keep.items()
        ),
        (
            "Memory",
            f"weights {found.weight_bytes / 1e9:.1f} GB; about {found.trial_bytes / 1e9:.1f} GB with a trial in one "
            f"batch{fit}; {found.free_bytes / 1e9:.1f} GB free. What does not fit is split.",
        ),
        (
            "Time",
            f"about {duration(found.trial_seconds)} a full trial; roughly {duration(found.study_seconds)} in all",
        ),
    ]
    say(table(rows))


def evaluate(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    from deburr.measure.tasks import Tasks
    from deburr.pipeline import evaluating

    names = [name.strip() for name in arguments.tasks.split(",") if name.strip()]
    holdout, scores = evaluating.evaluate(config, arguments.candidate, Tasks(names, arguments.limit) if names else None)
    if arguments.json:
        say(json.dumps(holdout.model_dump(mode="json") | {"tasks": [one.model_dump() for one in scores]}, indent=1))
        return
    say(f"{verdict_summary(holdout)}\n\n{holdout_summary(holdout)}")
    if scores:
        say("\n" + table([("Task", "metric", "original", "candidate"), *(score.cells for score in scores)]))


def _marker_row(use: MarkerUse) -> tuple[str, int, str]:
    shown = "never matched" if use.match is None else "{}[{}]{}".format(*use.match)
    return f"  {use.marker}".replace("\n", "\\n"), use.replies, shown.replace("\n", "\\n")
