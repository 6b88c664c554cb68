"""Many phrases or patterns against one text, in time that grows with the text and not with their number."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import ahocorasick
import re2

from deburr.habits.finding import Span
from deburr.text import HYPHENS, UNSPACED

Form = Callable[[str], str]
LETTER = re.compile(rf"[^\W_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff]")  # vowel signs are not \w
_PYTHON_ONLY = re.compile(r"[^ -~\n\t]|_|\\[uUNxv0-9]|\{,|\[:|\(\?[a-zA-Z]*[aLu]")  # RE2 would read these another way
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_UNCOMMON = re.compile(r"[^ -~\n\t\r]")
_INSIDE_A_WORD = re.compile(r"(?s).{48,}?[^\W_](?=[^\W_])")
_RE2 = re2.Options()
_RE2.log_errors, _RE2.case_sensitive, _RE2.max_mem = False, False, 1 << 30


@dataclass(frozen=True)
class Hit:
    marker: str
    span: Span  # in the formed text
    certain: bool  # no text that follows can undo it


@dataclass(frozen=True)
class Phrase:
    marker: str
    text: str  # a hyphen stands for any dash
    word_start: bool = False
    word_end: bool = False


@dataclass(frozen=True)
class Pattern:
    marker: str
    expression: re.Pattern[str]
    final: bool = False  # no text that follows can undo a match
    looks_ahead: bool = False  # any text that follows can


class Phrases:
    def __init__(self, phrases: Sequence[Phrase]) -> None:
        alike, self._automaton = defaultdict(list), ahocorasick.Automaton()
        for phrase in phrases:
            alike[phrase.text.translate(HYPHENS)].append(phrase)
        for text, same in alike.items():
            self._automaton.add_word(text, same)
        self._automaton.make_automaton()

    def hits(self, text: str) -> Iterator[Hit]:
        for last, same in self._automaton.iter(text.translate(HYPHENS)):
            for phrase in same:
                start, end = last + 1 - len(phrase.text), last + 1
                cut_short = phrase.word_end and LETTER.match(text, end)
                inside = phrase.word_start and start and LETTER.match(text, start - 1)
                if not (cut_short or inside) and all(a in (b, "-") for a, b in zip(phrase.text, text[start:end])):
                    yield Hit(phrase.marker, (start, end), not phrase.word_end or end < len(text))


class Patterns:
    """RE2 takes those that mean the same to it. Python's own engine, which can backtrack, keeps the rest."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._linear: list[tuple[Pattern, Any]] = []
        self._others: list[Pattern] = []
        self._set = re2.Set.SearchSet(_RE2)
        for pattern in patterns:
            if compiled := _for_re2(pattern.expression.pattern):
                self._linear.append((pattern, compiled))
                self._set.Add(compiled.pattern)
            else:
                self._others.append(pattern)
        self._set.Compile()

    def hits(self, text: str) -> Iterator[Hit]:
        simple = _UNCOMMON.sub(_stand_in, text).encode() if self._linear else b""
        present: list[Any] = [(*self._linear[index], simple) for index in sorted(self._set.Match(simple) or ())]
        for pattern, expression, searched in present + [(one, one.expression, text) for one in self._others]:
            for match in expression.finditer(searched):
                certain = pattern.final or (match.end() < len(text) and not pattern.looks_ahead)
                yield Hit(pattern.marker, match.span(), certain)


def _for_re2(source: str) -> Any:
    if _PYTHON_ONLY.search(source):
        return None
    source = _ESCAPE.sub(lambda escape: r"\z" if escape[0] == r"\Z" else escape[0], source)
    try:
        return re2.compile(f"(?m){source}".encode(), _RE2)
    except re2.error:  # it has no look-arounds
        return None


def _stand_in(match: re.Match[str]) -> str:
    """RE2's classes know only ASCII. This is in the same ones as the character, and no such pattern spells it."""
    character = match[0]
    return "0" if character.isdecimal() else "_" if character.isalnum() else "\f" if character.isspace() else "\x7f"


@dataclass(frozen=True)
class Formed:
    """A form of a reply, and the way back from it."""

    reply: str
    form: Form

    @cached_property
    def text(self) -> str:
        return self.form(self.reply)

    def in_reply(self, span: Span) -> Span:
        if self.reply.isascii() and len(self.text) == len(self.reply):  # such a text can only shrink
            return span
        return max(self._reaching(span[0] + 1) - 1, 0), self._reaching(span[1])

    @cached_property
    def _pieces(self) -> tuple[list[int], list[int]]:
        """Places in the reply and in its form. Between two letters, the two sides can be formed apart."""
        cuts = [0]
        while piece := _INSIDE_A_WORD.match(self.reply, cuts[-1]):
            cuts.append(piece.end())
        cuts.append(len(self.reply))
        return cuts, [0, *accumulate(len(self.form(self.reply[start:end])) for start, end in pairwise(cuts))]

    def _reaching(self, length: int) -> int:
        cuts, lengths = self._pieces
        piece = min(max(bisect_left(lengths, length) - 1, 0), len(cuts) - 2)
        start, wanted = cuts[piece], length - lengths[piece]
        ends = range(start, cuts[piece + 1])
        return start + bisect_left(ends, wanted, key=lambda end: len(self.form(self.reply[start:end])))
