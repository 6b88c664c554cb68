"""How often racing drops a winner: python -m benchmarks.racing OUTPUT

Scores in full every trial that was abandoned for its KL, which is the one statistical decision in a race.
"""

import sys
from pathlib import Path

from benchmarks.common import row
from deburr.evaluation import Evaluation, mean_kl
from deburr.pipeline.exporting import OpenStudy
from deburr.pipeline.workshop import Workshop
from deburr.results import select


def main() -> None:
    opened = OpenStudy(Path(sys.argv[1]))
    study, result, workshop = opened.study, opened.result, Workshop.load(opened.config, opened.source)
    evaluation = Evaluation(workshop.engine, opened.config, study.prompts, "search", passages=study.passages)
    dropped = [trial for trial in result.trials if "KL" in (trial.reason or "")]
    better, winners = 0, []
    for trial in dropped:
        subject = workshop.subject(study.space.edit(trial.params, workshop.matrices))
        kl = mean_kl(evaluation.divergence.measure(subject))
        better += kl < 0.97 * select(result.trials[: trial.number], result.goal_rate).kl
        if kl < result.selected.kl and evaluation.score(subject).rate <= result.goal_rate:
            winners.append(kl)
    loss = 1 - min(winners, default=result.selected.kl) / result.selected.kl
    row("abandoned for KL", "in fact had 3% less KL", "would have been selected", "KL lost", header=True)
    row(len(dropped), better, len(winners), f"{loss:.1%}")


if __name__ == "__main__":
    main()
