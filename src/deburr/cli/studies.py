"""Commands that take a config. Heavy imports wait until the config has been read."""

import json
import os
from argparse import Namespace

from deburr.cli.display import holdout_summary, live_status, summary
from deburr.cli.terminal import duration, say, table
from deburr.config import Config

_WEIGHTS_LISTED = 200


def run(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    with live_status() as status:
        from deburr.pipeline import running

        result = running.run(config, status)
    say(summary(result) + "\n")
    written = [running.export_folder(config), config.output / "report.html", config.output / "result.json"]
    for path in filter(os.path.exists, written):
        say(f"Wrote {os.path.relpath(path) if path.is_relative_to(os.getcwd()) else path}")


def check(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    from deburr.pipeline import inspecting

    found = inspecting.check(config)
    baseline, edited = found.baseline, found.edited
    say("Prompts read\n" + table([(f"  {name}", count) for name, count in found.counts.items()]))
    say(f"\nOne rendered prompt\n{found.rendered}\n")
    say(f"Weights to be edited: {len(edited)}")
    say(
        "\n".join(f"  {name}" for name in edited[:_WEIGHTS_LISTED]) + "\n  ..." * (len(edited) > _WEIGHTS_LISTED) + "\n"
    )
    rows = [
        ("Engine", f"{found.path} path, {found.dtype}, on {found.device}"),
        (
            "Baseline rate",
            f"{baseline.rate:.0%} ({baseline.marker_rate:.0%} with a marker) of {baseline.prompts} prompts",
        ),
        *(
            (f"Keeps {name}", f"{rate:.0%} (min_rate {config.keeps[name].min_rate:.0%})")
            for name, rate in baseline.keep.items()
        ),
        (
            "Memory",
            f"weights {found.weight_bytes / 1e9:.1f} GB; about {found.peak_bytes / 1e9:.1f} GB with a trial in one "
            f"batch; {found.free_bytes / 1e9:.1f} GB free",
        ),
        (
            "Time",
            f"about {duration(found.trial_seconds)} a full trial; roughly {duration(found.study_seconds)} in all",
        ),
    ]
    say(table(rows))


def evaluate(arguments: Namespace) -> None:
    config = Config.from_file(arguments.config, arguments.overrides)
    from deburr.pipeline import inspecting

    scores = inspecting.evaluate(config, arguments.candidate)
    say(json.dumps(scores.model_dump(mode="json"), indent=1) if arguments.json else holdout_summary(scores))
