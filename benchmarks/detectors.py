"""Long lists, scan's ranking, pairs and a judge's cache, at a usual size and at ten and a hundred times that.

python -m benchmarks.detectors
"""

import random
import re
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, row, timed
from deburr.data.conversation import Conversation
from deburr.data.pairs import Pair
from deburr.habits.markers import Markers
from deburr.judges.contrast import learn
from deburr.judges.function import FunctionJudge
from deburr.measure.scan import human_frequencies, tics

HUMAN = human_frequencies("en")
WORDS = [word for word in list(HUMAN)[:20_000] if word.isalpha()]
chance = random.Random(0)


def texts(count: int) -> list[str]:
    """Of 80 words, with rare ones over-used."""
    words = chance.choices(WORDS, [HUMAN[word] ** 0.7 for word in WORDS], k=80 * count)
    sentences = [" ".join(words[at : at + 10]).capitalize() + "." for at in range(0, len(words), 10)]
    return [" ".join(sentences[at : at + 8]) for at in range(0, len(sentences), 8)]


def matching(size: int, patterns: bool) -> float:
    phrases = [" ".join(chance.choices(WORDS[:3000], k=2)) for _ in range(size)]
    markers, replies = (
        [rf"re:\b{one}s?\b" if patterns else f"{one} " for one in phrases],
        [("", one) for one in texts(1000)],
    )
    return timed(lambda: Markers(markers).find_all(replies))


def one_by_one(size: int) -> float:
    sources, replies = [rf"(?i)\b{' '.join(chance.choices(WORDS[:3000], k=2))}\b" for _ in range(size)], texts(1000)
    return timed(lambda: [pattern.search(reply) for pattern in map(re.compile, sources) for reply in replies])


def ranking(size: int) -> float:
    asked, replies = [Conversation.of(f"Story {number}") for number in range(size)], texts(size)
    return timed(lambda: tics(asked, replies, HUMAN, 1000))


def learning(size: int) -> float:
    pairs = [Pair(Conversation.of("Hi"), one, f"How splendid! {other}") for one, other in zip(texts(size), texts(size))]
    return timed(lambda: learn("target", pairs[100:], pairs[:100]))


def judging(size: int) -> float:
    judge, replies = FunctionJudge(f"{ROOT}/datasets/judges.py:wordy"), [("Hi", one) for one in texts(size)]
    with tempfile.TemporaryDirectory() as folder:
        judge.memory.keep_in(Path(folder))
        return timed(lambda: judge.locate_all(replies))


def main() -> None:
    row("seconds", "N", "at N", "10 N", "100 N", header=True)
    for label, size, measure in (
        ("N phrases, in 1,000 replies", 1000, lambda size: matching(size, False)),
        ("N patterns, in 1,000 replies", 1000, lambda size: matching(size, True)),
        ("ranking N replies", 300, ranking),
        ("learning from N pairs", 200, learning),
        ("judging, locating and caching N replies", 300, judging),
    ):
        row(label, f"{size:,}", *(f"{measure(size * factor):.2f}" for factor in (1, 10, 100)))
    row("N patterns, each with Python's `re`", "1,000", f"{one_by_one(1000):.2f}", "", "")


if __name__ == "__main__":
    main()
