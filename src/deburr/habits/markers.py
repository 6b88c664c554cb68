"""Phrases and patterns whose presence in a reply shows a habit.

What a marker spells plainly matches in any typography. What it spells with a dash, a backtick or markup must be there.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from deburr.habits.finding import Finding, Span
from deburr.text import DASHES, MARKUP, normalise, plain

Form = Callable[[str], str]
_UNSPACED = r"\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff"  # scripts with no spaces between words
_LETTER = re.compile(rf"[^\W_{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0981-\u0dff]")  # vowel signs are not \w
_PATTERN_PREFIX = re.compile(r"\s*(re:|(?i:re):(?=\S))")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)’(?=\w)")
_DASH_IN_A_WORD = re.compile(r"(?<=\w)[‐‑‒–−](?=\w)")
_SPELT_CHARACTER = re.compile(r"\\[uUN]|\\x[7-9a-fA-F]")
_WORDS, _WORDS_AND_MARKUP = partial(normalise, dashes=True), partial(normalise, dashes=True, markup=True)


@dataclass(frozen=True)
class _Marker:
    form: Form  # of the reply, that the pattern is for
    pattern: re.Pattern[str]
    word_start: bool = False
    final: bool = False  # no text that follows can undo a match
    looks_ahead: bool = False  # any text that follows can

    def matches(self, formed: str) -> Iterator[re.Match[str]]:
        at = 0
        while at <= len(formed) and (match := self.pattern.search(formed, at)):
            inside_a_word = self.word_start and match.start() and _LETTER.match(formed, match.start() - 1)
            at = match.start() + 1 if inside_a_word else max(match.end(), match.start() + 1)
            if not inside_a_word:
                yield match


class Markers:
    """A marker is a phrase, or a regular expression after `re:`.

    `loose` is the matching of format-1 studies: anywhere in a word, and blind to all typography.
    """

    def __init__(self, markers: Sequence[str], loose: bool = False) -> None:
        self._markers = [_parse(marker, loose) for marker in markers]
        self._forms = {marker.form for marker in self._markers}

    def find(self, prompt: str, reply: str) -> Finding:
        spans = sorted({_in_original(reply, marker.form, match) for marker, match in self._matches(reply)})
        return Finding(float(bool(spans)), tuple(spans))

    def certain_in(self, beginning: str) -> bool:
        """Whether every reply that begins like this contains a marker."""
        return any(
            marker.final or (match.end() < len(match.string) and not marker.looks_ahead)
            for marker, match in self._matches(beginning.rstrip("\ufffd"))  # half a character
        )

    def _matches(self, reply: str) -> Iterator[tuple[_Marker, re.Match[str]]]:
        formed = {form: form(reply) for form in self._forms}
        return ((marker, match) for marker in self._markers for match in marker.matches(formed[marker.form]))


def _in_original(reply: str, form: Form, match: re.Match[str]) -> Span:
    def reaching(length: int) -> int:
        return bisect_left(range(len(reply)), length, key=lambda end: len(form(reply[:end])))

    return match.span() if form is str else (max(reaching(match.start() + 1) - 1, 0), reaching(match.end()))


def _parse(marker: str, loose: bool) -> _Marker:
    if not loose and (control := _CONTROL.search(marker)):
        name = "a backspace, which is what \\b means" if control[0] == "\b" else "a control character, from a backslash"
        raise ValueError(f"marker {marker!r} holds {name} in double quotes. Use single quotes, or double the backslash")
    if not marker.strip(" "):
        raise ValueError("a marker cannot be blank")
    prefix = _PATTERN_PREFIX.match(marker)
    if prefix and (not loose or prefix[0] == "re:"):
        return _expression(marker, marker[prefix.end() :], loose)
    if loose and normalise(marker).strip() and "\n" not in marker:
        return _Marker(normalise, re.compile(re.escape(normalise(marker))), final=True)
    if "\n" in marker or not any(character.isalnum() for character in marker):  # it is about these very characters
        exact = plain(marker) if loose else marker
        return _Marker(plain if loose else str, re.compile(re.escape(exact), re.IGNORECASE), final=True)
    return _phrase(marker)


def _phrase(marker: str) -> _Marker:
    form = _WORDS_AND_MARKUP if any(character in MARKUP for character in marker) else _WORDS
    text = form(_DASH_IN_A_WORD.sub("-", marker)).lstrip()
    whole_word = text.endswith(" ") and bool(_LETTER.match(text[-2]))
    pattern = re.escape(text.rstrip()).replace(r"\-", f"[-{DASHES}]") + rf"(?!{_LETTER.pattern})" * whole_word
    return _Marker(form, re.compile(pattern), bool(_LETTER.match(text)), final=not whole_word)


def _expression(marker: str, source: str, loose: bool) -> _Marker:
    source = source.replace("’", "'") if loose else _APOSTROPHE_IN_A_WORD.sub("'", source)
    try:
        pattern = re.compile(source, re.IGNORECASE | re.MULTILINE)
    except re.error as error:
        raise ValueError(f"marker {marker!r} is not a valid regular expression: {error}") from error
    if pattern.search(""):
        raise ValueError(f"marker {marker!r} matches every reply")
    typographic = not loose and (plain(source) != source or "`" in source or _SPELT_CHARACTER.search(source))
    return _Marker(str if typographic else plain, pattern, looks_ahead=bool(re.search(r"\(\?[=!]", source)))
