"""How often the verdict says `review` when nothing has changed: python -m benchmarks.alarms [SEEDS]

A model's greedy replies equal its own, and so do its sampled ones under the same noise. So each seed here compares the
original's sampled replies with those under the next seed's noise, which is the most that chance can do.
"""

import sys
from itertools import pairwise

from benchmarks.common import SMALL, WORKLOAD, lines, row
from deburr import Engine
from deburr.data.conversation import Conversation
from deburr.decoding import Decoding
from deburr.edit.live import Subject
from deburr.habits.markers import Markers
from deburr.measure.answers import whole_answers
from deburr.measure.comparison import Comparison


def main() -> None:
    seeds, engine, alarms = int(sys.argv[1]) if sys.argv[1:] else 20, Engine.load(SMALL), {}
    for name in ("errands", "plain"):
        texts = lines(WORKLOAD.with_name(f"{name}.holdout.txt"))
        conversations = [Conversation.of(text).with_system("You are a helpful assistant.") for text in texts]
        prompts, detectors = engine.encode(conversations), [Markers(["sorry", "apolog"])]
        drawn = (whole_answers(Subject(engine), prompts, 100, Decoding(seed=seed).sampled) for seed in range(seeds + 1))
        for seed, (before, after) in enumerate(pairwise(drawn)):
            changes = Comparison(conversations, before, after, detectors, name, True).changes()
            alarms.setdefault(seed, []).extend(str(change) for change in changes if change.flagged)
    row("seeds", "with a false alarm", header=True)
    row(seeds, sum(map(bool, alarms.values())))
    print(*(alarm for some in alarms.values() for alarm in some), sep="\n")


if __name__ == "__main__":
    main()
