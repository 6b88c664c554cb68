"""How often racing drops a winner: python -m benchmarks.racing OUTPUT

Scores in full every abandoned trial whose KL is in fact worthwhile, against the trial that was selected.
"""

import sys
from pathlib import Path

from benchmarks.common import row
from deburr.measure.evaluation import Evaluation, mean_kl
from deburr.pipeline.saved import SavedStudy
from deburr.results import select
from deburr.study.race import Track
from deburr.study.racing import WORTHWHILE, run_race
from deburr.study.stages import FIT, ORIGINAL, PROBES
from deburr.study.trials import Claim


def main() -> None:
    study = SavedStudy.read(Path(sys.argv[1]))
    result, model, stored = study.result, study.model(), study.stages.require
    evaluation = Evaluation(model.engine, study.task, "search", passages=stored(ORIGINAL).passages)
    track = Track(evaluation, stored(ORIGINAL), stored(PROBES), stored(FIT).taught, racing=False)
    dropped, best, gentler = [trial for trial in result.trials if trial.state == "abandoned"], result.selected, []
    for trial in dropped:
        subject = model.subject(study.edit(trial, model))
        if mean_kl(evaluation.divergence.measure(subject)) - result.baseline.kl_noise < WORTHWHILE * best.kl:
            gentler.append(run_race(track, Claim(trial.number, trial.params, [], 0), subject).trial)
    winners = [trial for trial in gentler if select([best, trial], result.goals) is trial]
    loss = 1 - min((trial.kl for trial in winners), default=best.kl) / best.kl
    row("abandoned", "with 10% less KL", "would have been selected", "KL lost", header=True)
    row(len(dropped), len(gentler), len(winners), f"{loss:.0%}")


if __name__ == "__main__":
    main()
