"""What a text is counted by: its phrases, how it opens and closes, and its layout."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from deburr.habits.clauses import sentence_starts
from deburr.text import WORD, normalise

_LONGEST = 3  # words
_CLOSING_MARKS = "?!？！"
_BREAK = re.compile(r"[.!?,;:\n。！？，；：]")
LAYOUTS = {
    name: re.compile(pattern, re.MULTILINE)
    for name, pattern in {
        "lists": r"^[ \t]*(\d+[.)]|[-*•])[ \t]",
        "headings or bold": r"^#{1,6} |\*\*\S",
        "code or tables": r"```|^\|.*\|",
        "several paragraphs": r"\S\s*\n\s*\n\s*\S",
    }.items()
}


def phrases_in(texts: Iterable[str]) -> set[tuple[str, ...]]:
    """Runs of up to three words that cross no punctuation."""
    runs = (WORD.findall(normalise(part)) for text in texts for part in _BREAK.split(text))
    return {
        tuple(words[start : start + size])
        for words in runs
        for size in range(1, _LONGEST + 1)
        for start in range(len(words) - size + 1)
    }


class Trait(NamedTuple):
    kind: str  # "phrase", "opener", "closer" or "layout"
    words: tuple[str, ...]  # or one closing mark, or the name of a layout

    @property
    def label(self) -> str:
        text = " ".join(self.words)
        return {"phrase": f'"{text}"', "layout": text}.get(self.kind, f'{self.kind} "{text}"')


def traits_of(text: str) -> set[Trait]:
    """A closer is how the last of several sentences begins, or the mark that ends the text."""
    text = text.strip()
    starts = sentence_starts(text)
    last = text[starts[-2] :] if starts[-1] == len(text) and len(starts) > 2 else ""
    traits = {Trait("phrase", phrase) for phrase in phrases_in([text])}
    for kind, sentence in (("opener", text), ("closer", last)):
        words = WORD.findall(normalise(_BREAK.split(sentence, maxsplit=1)[0]))[:_LONGEST]
        traits |= {Trait(kind, tuple(words[:size])) for size in range(1, len(words) + 1)}
    traits |= {Trait("closer", (mark,)) for mark in text[-1:] if mark in _CLOSING_MARKS}
    return traits | {Trait("layout", (name,)) for name, pattern in LAYOUTS.items() if pattern.search(text)}
