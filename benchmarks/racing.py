"""How often racing drops a winner: python -m benchmarks.racing OUTPUT

Scores in full every trial that was abandoned for its KL, which is the one statistical decision in a race.
"""

import sys
from pathlib import Path

from benchmarks.common import row
from deburr.measure.evaluation import Evaluation, mean_kl
from deburr.pipeline.saved import SavedStudy
from deburr.results import select
from deburr.study.stages import ORIGINAL


def main() -> None:
    study = SavedStudy.read(Path(sys.argv[1]))
    result, model = study.result, study.model()
    evaluation = Evaluation(model.engine, study.task, "search", passages=study.stages.require(ORIGINAL).passages)
    dropped = [trial for trial in result.trials if "KL" in (trial.reason or "")]
    better, winners = 0, []
    for trial in dropped:
        subject = model.subject(study.edit(trial, model))
        kl = mean_kl(evaluation.divergence.measure(subject))
        better += kl < 0.97 * select(result.trials[: trial.number], result.goals).kl
        if kl < result.selected.kl and evaluation.score(subject).rate <= result.goal_rate:
            winners.append(kl)
    loss = 1 - min(winners, default=result.selected.kl) / result.selected.kl
    row("abandoned for KL", "in fact had 3% less KL", "would have been selected", "KL lost", header=True)
    row(len(dropped), better, len(winners), f"{loss:.1%}")


if __name__ == "__main__":
    main()
