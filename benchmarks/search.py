"""What the search adds to the fit, and what the settings of [search] do.

python -m benchmarks.search --output DIR [--recipes apologies sorry] [--seeds 0 1 2]
python -m benchmarks.search --output DIR --options [rank winsorize]

Each way of searching starts from the same stored fit. The others get the time that the default's trials took.
What is already in DIR is not run again, so the table can be made in parts.
"""

import argparse
import json
import math
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import deburr
from benchmarks.common import ROOT, UNSEEN, WORKLOAD, lines, row
from deburr.config import Study
from deburr.data.encoded import tokens_of
from deburr.engine.logits import divergences
from deburr.pipeline.saved import SavedStudy
from deburr.results import IN_FULL, Holdout, Result, Trial
from deburr.study.artifacts import FOLDER
from deburr.study.output import earlier_result
from deburr.study.sampling import Sampler
from deburr.study.stages import holdout_of
from deburr.study.trials import Record

RECIPES = {
    "reference": (WORKLOAD, {"target.remove": "behaviour", "decoding.temperature": 0}),
    **{
        name: (ROOT / "configs" / f"{name}.toml", {})
        for name in ("apologies", "sorry", "closers", "lists", "stock-phrases", "two-habits")
    },
}
OPTIONS = {"directions": "shared", "rank": 2, "orthogonalize": False, "winsorize": 0.99, "preserve_norms": True}
BISECTIONS = 5


class BestScale(Sampler):
    def propose(self, number: int, finished: Sequence[Record], running: Sequence[Any]) -> dict[str, float]:
        weak = [record.trial.params["scale"] for record in finished if self._too_weak(record.trial)]
        enough = [record.trial.params["scale"] for record in finished if not self._too_weak(record.trial)]
        scale = math.sqrt(max(weak, default=0.25) * min(enough, default=2.5)) if number else 1.0
        return self.space.centre | {"scale": scale, IN_FULL: 1}


class AtRandom(Sampler):
    """Raced as the default's trials are, but with no refits."""

    def propose(self, number: int, finished: Sequence[Record], running: Sequence[Any]) -> dict[str, float]:
        drawn = self._ask(self.space.ranges, [], [], random.Random(f"{self.seed}:{number}"))
        return drawn if number else self.space.centre | {IN_FULL: 1}


class Stopped(BaseException):
    pass


@dataclass
class Budget(deburr.Observer):
    """Stops a run before its holdout, or once its trials have taken so long."""

    seconds: float = math.inf

    def is_spent(self, result: Result) -> bool:
        return result.phase == holdout_of(0).phase or sum(result.trial_seconds.values()) >= self.seconds

    def result(self, result: Result) -> None:
        if self.is_spent(result):
            raise Stopped


def searched(
    recipe: str, output: Path, settings: dict[str, Any], sampler: type = Sampler, seconds: float = math.inf
) -> SavedStudy:
    (file, own), budget, earlier = RECIPES[recipe], Budget(seconds), earlier_result(output)
    if earlier is None or not budget.is_spent(earlier):
        with suppress(Stopped), patch("deburr.pipeline.run.Sampler", sampler):
            deburr.run(deburr.Config.from_file(file, own | settings, output=output), budget)
    return SavedStudy.read(output)


def unseen_kls(trials: Sequence[tuple[SavedStudy, Trial]]) -> list[float]:
    """At the first token, in float32, on the neutral holdout and on prompts of other kinds."""
    model, task = replace(trials[0][0].model(), dtype="float32"), trials[0][0].task
    texts = lines(UNSEEN / "neutral.txt") + lines(UNSEEN / "list-requests.txt")
    prompts = tokens_of(task.neutral.holdout) + [
        model.engine.chat.encode(t, task.conditions.system_prompt) for t in texts
    ]
    subjects = model.subject(), *(model.subject(study.edit(trial, model)) for study, trial in trials)
    original, *edited = (torch.cat(one.read(prompts, [1] * len(prompts), lambda _, rows: rows)) for one in subjects)
    return [float(divergences(original, logits).mean()) for logits in edited]


def holdouts(trials: Sequence[tuple[SavedStudy, Trial]]) -> Iterator[Holdout]:
    """The original's replies are drawn once, and so are those of a trial that several ways have chosen."""
    model, known = trials[0][0].model(), {}
    examiner = trials[0][0].examiner(model)
    for study, trial in trials:
        name = tuple(sorted(trial.params.items()))
        if name not in known:
            known[name] = study.stages.once(holdout_of(trial.number), partial(study.holdout, trial, model, examiner))
        yield known[name]


def ways(recipe: str, seed: int, folder: Path) -> None:
    first = folder / f"{recipe}-{seed}-default"
    default = searched(recipe, first, {"seed": seed})
    seconds = sum(default.result.trial_seconds.values())

    def from_the_same_fit(name: str, sampler: type, trials: int) -> SavedStudy:
        output = folder / f"{recipe}-{seed}-{name}"
        if not output.exists():
            shutil.copytree(first / FOLDER, output / FOLDER, ignore=shutil.ignore_patterns("edits", "fits", "holdout*"))
        return searched(recipe, output, {"seed": seed, "study.trials": trials}, sampler, seconds)

    studies = (
        from_the_same_fit("scale", BestScale, 1 + BISECTIONS),
        from_the_same_fit("random", AtRandom, 10**5),
        default,
    )
    trials = [(default, default.result.trial(0)), *((one, one.result.selected) for one in studies)]
    kls = unseen_kls(trials)
    cells = (f"{found.rate:.0%}, {kl:.4f}, {found.verdict}" for found, kl in zip(holdouts(trials), kls))
    row(recipe, seed, f"{seconds:.0f}", *cells, f"{kls[-1] / kls[1] - 1:+.0%}")


def option(name: str, recipe: str, seed: int, folder: Path) -> None:
    """The fit and its last refit. Which trial is selected turns on a reply or two, and would hide the setting."""
    trials, setting = 1 + Study().refits, {f"search.{name}": OPTIONS[name]} if name in OPTIONS else {}
    study = searched(
        recipe, folder / f"{recipe}-{seed}-{name}-option", setting | {"seed": seed, "study.trials": trials}
    )
    fits = study.result.trial(0), study.result.trial(trials - 1)
    kls = unseen_kls([(study, fit) for fit in fits])
    label = f"`{name} = {json.dumps(OPTIONS[name])}`" if setting else name
    row(recipe, seed, label, *(f"{fit.rate:.0%}, {fit.kl:.5f}, {kl:.4f}" for fit, kl in zip(fits, kls)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--recipes", nargs="+", default=list(RECIPES), choices=RECIPES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    settings = ["defaults", *OPTIONS]
    parser.add_argument("--options", nargs="*", choices=settings, help="compare these settings of [search], or all")
    arguments = parser.parse_args()
    if arguments.options is None:
        columns = "seconds", "the fit", "its best scale", "random search", "default", "KL against the best scale"
        rows = [ways]
    else:
        columns = "setting", "the fit: rate, KL, unseen first-token KL", "its last refit"
        rows = [partial(option, name) for name in arguments.options or settings]
    row("recipe", "seed", *columns, header=True)
    for recipe, seed, measure in product(arguments.recipes, arguments.seeds, rows):
        measure(recipe, seed, arguments.output)


if __name__ == "__main__":
    main()
