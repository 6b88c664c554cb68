"""A model's over-used phrases, openers, closers and layouts, ranked against how people write."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from deburr.data.conversation import Conversation
from deburr.errors import InputError
from deburr.habits.finding import Span
from deburr.habits.markers import Markers
from deburr.habits.phrases import LAYOUTS, Trait, traits_of
from deburr.text import WORD, normalise

_RAREST = 1e-8  # the frequency of a word that the tables lack
_COMMON = 1e-3  # a word more frequent than this is no echo of the prompt
_STEM = 5  # letters
_LEAST_PROMPTS, _LEAST_RATIO, _TELLING_RATIO = 3, 8.0, 100.0
_AT_AN_EDGE = 10  # how much likelier a word is to begin a sentence than to stand at any one place
_HUMAN_FORM = 0.02  # assumed of a layout or a closing mark, of which there are no tables
_NOT_MARKED = "several paragraphs"  # it has no words to take out
_SAME_PLACE = 0.6  # of a habit's matches, if it only restates a better one
_CONTEXT = 40  # characters


@dataclass(frozen=True)
class Tic:
    marker: str
    kind: str
    text: str
    rate: float  # the share of replies that the marker matches
    ratio: float  # to people's rate
    example: str


def human_frequencies(language: str) -> Mapping[str, float]:
    import wordfreq

    if language not in (known := wordfreq.available_languages()):
        raise InputError(f"there are no word frequencies for {language!r}; choose from {', '.join(sorted(known))}")
    return wordfreq.get_frequency_dict(language)


def tics(asked: Sequence[Conversation], replies: Sequence[str], human: Mapping[str, float], top: int) -> list[Tic]:
    """Best first: common in the replies, and rare among people."""
    rows = _rows_by_trait(asked, replies, human)
    length = sum(len(WORD.findall(reply)) for reply in replies) / len(replies)
    least = min(_LEAST_PROMPTS, len({one.prompt for one in asked}))
    ratios = {
        trait: len(found) / len(replies) / _human_rate(trait, length, human)
        for trait, found in rows.items()
        if len(found) >= _LEAST_PROMPTS and len({asked[row].prompt for row in found}) >= least
    }

    def rank(trait: Trait) -> tuple[float, ...]:
        """Every long phrase is rare, so rarity counts only up to a point."""
        weight = len(rows[trait]) * math.log(min(ratios[trait], _TELLING_RATIO))
        return -weight, trait.kind != "phrase", len(trait.words), -ratios[trait]

    def over_used(trait: Trait) -> bool:
        """Common words go together far more often than their own frequencies tell."""
        common = all(human.get(word, 0) > _COMMON for word in trait.words)
        return ratios[trait] >= (_TELLING_RATIO if common else _LEAST_RATIO)

    ranked = sorted(sorted(filter(over_used, ratios)), key=rank)
    return list(islice(_distinct({_marker(trait): trait for trait in ranked}, ratios, replies), top))


def _rows_by_trait(
    asked: Sequence[Conversation], replies: Sequence[str], human: Mapping[str, float]
) -> dict[Trait, list[int]]:
    rows = defaultdict(list)
    for row, (conversation, reply) in enumerate(zip(asked, replies)):
        said = {_stem(word) for turn in conversation.turns for word in WORD.findall(normalise(turn.content))}
        echoes = {
            word for word in WORD.findall(normalise(reply)) if _stem(word) in said and human.get(word, 0) < _COMMON
        }
        for trait in traits_of(reply):
            if echoes.isdisjoint(trait.words) and not any(
                word[0].isdigit() or word == _NOT_MARKED for word in trait.words
            ):
                rows[trait].append(row)
    return rows


def _stem(word: str) -> str:
    return re.sub(r"(?<=...)('s|s|ed|ing)$", "", word).removesuffix("e")[:_STEM]


def _human_rate(trait: Trait, length: float, human: Mapping[str, float]) -> float:
    """The tables have single words. Beside a phrase's rarest, each other counts as the root of its frequency."""
    if trait.kind == "layout" or not WORD.match(trait.words[0]):
        return _HUMAN_FORM
    rarest, *others = sorted(human.get(word, _RAREST) for word in trait.words)
    places = length if trait.kind == "phrase" else _AT_AN_EDGE
    return -math.expm1(-places * rarest * math.prod(min(2 * math.sqrt(other), 1) for other in others))


def _marker(trait: Trait) -> str:
    if trait.kind == "layout":
        return f"re:{LAYOUTS[trait.words[0]].pattern}"
    if not WORD.match(trait.words[0]):
        return rf"re:{re.escape(trait.words[0])}\s*\Z"
    spaced = "".join(word + " " * (len(WORD.findall(word * 2)) == 1 or "'" in word) for word in trait.words)
    if trait.kind == "phrase":
        return spaced
    words = re.escape(spaced.strip()).replace(r"\ ", " ") + r"\b" * spaced.endswith(" ")
    return rf"re:\A\W*{words}" if trait.kind == "opener" else rf"re:[.!?\n]\s*{words}[^.!?\n]*[.!?]+\s*\Z"


def _distinct(ranked: Mapping[str, Trait], ratios: Mapping[Trait, float], replies: Sequence[str]) -> Iterator[Tic]:
    markers, matches = Markers(list(ranked)), defaultdict[str, list[tuple[int, Span]]](list)
    for row, reply in enumerate(replies):
        for marker, span in markers.matches(reply):
            matches[marker].append((row, span))
    taken = [bytearray(len(reply) + 1) for reply in replies]
    for marker, trait in ranked.items():
        found = matches[marker]
        # With a character more on each side, since a neighbouring word is part of the same habit.
        restated = sum(any(taken[row][max(start - 2, 0) : end + 2]) for row, (start, end) in found)
        if len({row for row, _ in found}) < _LEAST_PROMPTS or restated > _SAME_PLACE * len(found):
            continue
        for row, (start, end) in found:
            taken[row][start:end] = b"\1" * (end - start)
        row, (start, end) = found[0]
        example = replies[row][max(start - _CONTEXT, 0) : end + _CONTEXT]
        rate = len({row for row, _ in found}) / len(replies)
        yield Tic(marker, trait.kind, " ".join(trait.words), rate, ratios[trait], example)
