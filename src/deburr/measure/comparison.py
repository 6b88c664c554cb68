"""The original's and the edited model's replies to the same prompts, and what differs.

A change is flagged when it is larger than chance, by a sign test over the pairs, and large enough to matter.
The habits themselves are left out: their going is the point.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

from deburr.changes import ASKED, CONTENT_LOST, LOOPS, PHRASE_ROSE, REPLY_LENGTH, Change, Example
from deburr.data.conversation import Conversation
from deburr.habits.clauses import unmarked_pieces
from deburr.habits.finding import Detector, Exchange, Span
from deburr.habits.phrases import LAYOUTS, phrases_in
from deburr.measure.degeneracy import flaw
from deburr.measure.intervals import chance_of_split
from deburr.measure.passages import Answer
from deburr.text import WORD, normalise

_CHANCE = 0.001  # for one figure; a holdout has about fifty
_PHRASE_CHANCE = 0.005  # for all of a comparison's phrases together
_ASKED_CHANCE, ASKED_KEPT = 0.01, 0.85
_PHRASE_SHARE, _PHRASE_FACTOR = 0.1, 2
_LOOP_SHARE, _UNFINISHED_SHARE, _LAYOUT_SHARE = 0.05, 0.1, 0.15
_SHORTER, _LONGER = 0.75, 1.25
_PHRASES_SHOWN, _PAIRS_SHOWN, _EXCERPT = 3, 2, 240
Phrase = tuple[str, ...]


@dataclass(frozen=True)
class Comparison:
    conversations: Sequence[Conversation]
    before: Sequence[Answer]
    after: Sequence[Answer]
    detectors: Sequence[Detector]  # of the habits to remove
    prompts: str  # the name of their set
    sampled: bool

    def changes(self) -> list[Change]:
        if not self.before:
            return []
        self._times_shown.clear()
        return [
            *self._content_lost(),
            *self._phrases_that_rose(),
            self._length(),
            self._rise(LOOPS, lambda one: flaw(one.text) is not None, _LOOP_SHARE),
            self._rise("unfinished replies", lambda one: not one.finished, _UNFINISHED_SHARE),
            *self._layouts(),
        ]

    def of_rows(self, rows: Sequence[int]) -> Comparison:
        sides = {name: [getattr(self, name)[row] for row in rows] for name in ("conversations", "before", "after")}
        return replace(self, **sides)  # type: ignore[arg-type]

    def where_asked(self) -> Change:
        """For prompts that ask for the habit."""
        (detector,) = self.detectors
        found = (detector.find_all(self._exchanges(side)) for side in (self.before, self.after))
        before, after = ({row for row, one in enumerate(side) if one.shown} for side in found)
        flagged = len(after) < ASKED_KEPT * len(before) and _chance(before, after) < _ASKED_CHANCE
        return self._shares(ASKED, before, after, flagged)

    def example(self, row: int, failure: str | None = None) -> Example:
        texts = {
            "prompt": self.conversations[row].prompt,
            "before": self.before[row].text,
            "after": self.after[row].text,
        }
        return Example(**texts, failure=failure, neutral=self.prompts == "neutral")

    def _content_lost(self) -> Iterator[Change]:
        """Phrases that the original gave outside the habit's own clauses."""
        given, still = _rows_by_phrase(list(map(phrases_in, self._unmarked))), self._phrases[1]
        for phrase, flagged in self._most_changed(given, still):
            yield self._shares(CONTENT_LOST, given.get(phrase, set()), still.get(phrase, set()), flagged, phrase)

    def _phrases_that_rose(self) -> Iterator[Change]:
        # Words that meet only because the habit between them has gone are not new.
        joined = (phrases_in([one.text, _blanked(one, spans, "")]) for one, spans in zip(self.before, self._spans[0]))
        before, after = _rows_by_phrase(list(joined)), self._phrases[1]
        for phrase, flagged in self._most_changed(after, before):
            yield self._shares(PHRASE_ROSE, before.get(phrase, set()), after.get(phrase, set()), flagged, phrase)

    def _most_changed(self, more: dict[Phrase, set[int]], fewer: dict[Phrase, set[int]]) -> list[tuple[Phrase, bool]]:
        """The flagged phrases that tell different things; or else the one that came closest."""
        least, none = _PHRASE_SHARE * len(self.before), set[int]()
        tested = sum(len(more.get(phrase, none)) + len(fewer.get(phrase, none)) >= least for phrase in more | fewer)

        def gap(phrase: Phrase) -> int:
            return len(more[phrase]) - len(fewer.get(phrase, none))

        def flagged(phrase: Phrase) -> bool:
            rows, others = more[phrase], fewer.get(phrase, none)
            large = gap(phrase) >= least and len(rows) >= _PHRASE_FACTOR * len(others)
            return large and _chance(rows, others) * tested < _PHRASE_CHANCE

        # Among equals a longer phrase says more.
        ranked = sorted(more, key=lambda phrase: (-gap(phrase) * (1 + len(phrase) / 2), phrase))
        chosen: list[Phrase] = []
        for phrase in filter(flagged, ranked):
            chosen += [phrase] if not any(set(phrase) & set(other) for other in chosen) else []
        closest = ranked[0] if ranked and gap(ranked[0]) > 0 else ()
        return [(phrase, True) for phrase in chosen[:_PHRASES_SHOWN]] or [(closest, False)]

    def _length(self) -> Change:
        before, after = ([one.tokens for one in side] for side in (self.before, self.after))
        without_habit = [
            one.tokens * sum(map(len, pieces)) / max(len(one.text), 1)
            for one, pieces in zip(self.before, self._unmarked)
        ]
        longer = median(after) > median(before)
        expected = before if longer else without_habit
        gaps = [(new - old) * (1 if longer else -1) for old, new in zip(expected, after)]
        large = not _SHORTER * median(without_habit) <= median(after) <= _LONGER * median(before)
        flagged = large and chance_of_split(sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)) < _CHANCE
        telling = sorted(range(len(gaps)), key=lambda row: -gaps[row])
        return self._change(REPLY_LENGTH, median(before), median(after), flagged, telling)

    def _rise(self, name: str, has: Callable[[Answer], bool], least: float) -> Change:
        before, after = ({row for row, one in enumerate(side) if has(one)} for side in (self.before, self.after))
        large = len(after) - len(before) >= least * len(self.before)
        return self._shares(name, before, after, large and _chance(after, before) < _CHANCE)

    def _layouts(self) -> Iterator[Change]:
        sides = [list(map(_blanked, *side, strict=True)) for side in zip((self.before, self.after), self._spans)]
        for name, pattern in LAYOUTS.items():
            before, after = ({row for row, text in enumerate(side) if pattern.search(text)} for side in sides)
            large = abs(len(after) - len(before)) >= _LAYOUT_SHARE * len(self.before)
            chance = 2 * min(_chance(before, after), _chance(after, before))
            yield self._shares(f"layout: {name}", before, after, large and chance < _CHANCE)

    def _shares(self, name: str, before: set[int], after: set[int], flagged: bool, phrase: Phrase = ()) -> Change:
        telling, total = sorted(before - after if len(before) > len(after) else after - before), len(self.before)
        return self._change(name, len(before) / total, len(after) / total, flagged, telling, phrase)

    def _change(
        self, name: str, before: float, after: float, flagged: bool, telling: Sequence[int], phrase: Phrase = ()
    ) -> Change:
        rows = sorted(telling, key=self._times_shown.__getitem__)[: _PAIRS_SHOWN * flagged]
        self._times_shown.update(rows)
        texts = [(row, self.before[row].text, self.after[row].text) for row in rows]
        return Change(
            name=name,
            before=before,
            after=after,
            flagged=flagged,
            phrase=" ".join(phrase) or None,
            prompts=self.prompts,
            decoding="sampled" if self.sampled else "greedy",
            replies=len(self.before),
            examples=list(map(self.example, rows)),
            excerpts=[(self._public(row, old, phrase), self._public(row, new, phrase)) for row, old, new in texts],
        )

    def _public(self, row: int, text: str, phrase: Phrase) -> str:
        """Part of a reply, without the words that it may have taken from its prompt."""
        said = {word for turn in self.conversations[row].turns for word in WORD.findall(normalise(turn.content))}
        private = {word for word in said - set(phrase) if not self._is_common(word)}
        masked = WORD.sub(lambda word: "…" if normalise(word[0]) in private else word[0], text)
        start = max(normalise(masked).find(" ".join(phrase)) - _EXCERPT // 2, 0)
        return "… " * bool(start) + masked[start : start + _EXCERPT] + " …" * (len(masked) > start + _EXCERPT)

    def _is_common(self, word: str) -> bool:
        """The original says it unprompted too."""
        rows = self._phrases[0].get((word,), ())
        return any(all(word not in normalise(turn.content) for turn in self.conversations[row].turns) for row in rows)

    def _exchanges(self, side: Sequence[Answer]) -> list[Exchange]:
        return [(asked.prompt, answer.text) for asked, answer in zip(self.conversations, side)]

    @cached_property
    def _times_shown(self) -> Counter[int]:
        """By row, so that each flag has other examples."""
        return Counter()

    @cached_property
    def _spans(self) -> list[list[list[Span]]]:
        """By side and row."""

        def spans(side: Sequence[Answer]) -> list[list[Span]]:
            found = [detector.locate_all(self._exchanges(side)) for detector in self.detectors]
            return [sorted(span for one in found for span in one[row].spans) for row in range(len(side))]

        return [spans(self.before), spans(self.after)]

    @cached_property
    def _unmarked(self) -> list[list[str]]:
        return [list(unmarked_pieces(one.text, spans)) for one, spans in zip(self.before, self._spans[0])]

    @cached_property
    def _phrases(self) -> list[dict[Phrase, set[int]]]:
        return [_rows_by_phrase([phrases_in([one.text]) for one in side]) for side in (self.before, self.after)]


def _rows_by_phrase(rows: Sequence[set[Phrase]]) -> dict[Phrase, set[int]]:
    found = defaultdict(set)
    for row, phrases in enumerate(rows):
        for phrase in phrases:
            found[phrase].add(row)
    return dict(found)


def _chance(more: set[int], fewer: set[int]) -> float:
    return chance_of_split(len(more - fewer), len(fewer - more))


def _blanked(answer: Answer, spans: Sequence[Span], filler: str = "x") -> str:
    characters = list(answer.text)
    for start, end in spans:
        characters[start:end] = [one if one.isspace() else filler for one in characters[start:end]]
    return "".join(characters)
