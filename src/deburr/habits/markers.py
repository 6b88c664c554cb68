"""Phrases and patterns whose presence in a reply shows a habit.

What a marker spells plainly matches in any typography. What it spells with a dash, a backtick or markup must be there.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from deburr.habits.finding import Detector, Exchange, Finding, Span
from deburr.habits.matching import LETTER, Form, Formed, Hit, Pattern, Patterns, Phrase, Phrases
from deburr.text import MARKUP, normalise, plain

_LONG_LIST = 50
_PATTERN_PREFIX = re.compile(r"\s*(re:|(?i:re):(?=\S))")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_APOSTROPHE_IN_A_WORD = re.compile(r"(?<=\w)’(?=\w)")
_DASH_IN_A_WORD = re.compile(r"(?<=\w)[‐‑‒–−](?=\w)")
_SPELT_CHARACTER = re.compile(r"\\[uUN]|\\x[7-9a-fA-F]")
_WORDS, _WORDS_AND_MARKUP = partial(normalise, dashes=True), partial(normalise, dashes=True, markup=True)


class Markers(Detector):
    """A marker is a phrase, or a regular expression after `re:`.

    `loose` is the matching of format-1 studies: anywhere in a word, and blind to all typography.
    """

    instant = True

    def __init__(self, markers: Sequence[str], loose: bool = False) -> None:
        self.is_long_list, alike = len(markers) >= _LONG_LIST, defaultdict(list)
        for form, parsed in (_parse(marker, loose) for marker in markers):
            alike[form, Phrases if isinstance(parsed, Phrase) else Patterns].append(parsed)
        self._matchers = [(form, kind(parsed)) for (form, kind), parsed in alike.items()]  # type: ignore[arg-type]

    def find_all(self, exchanges: Sequence[Exchange]) -> list[Finding]:
        spans = (sorted({span for _, span in self.matches(reply)}) for _, reply in exchanges)
        return [Finding(float(bool(found)), tuple(found)) for found in spans]

    def matches(self, reply: str) -> Iterator[tuple[str, Span]]:
        """Each marker that is in the reply, and where."""
        return ((hit.marker, formed.in_reply(hit.span)) for formed, hit in self._hits(reply))

    def certain_in(self, beginning: str) -> bool:
        return any(hit.certain for _, hit in self._hits(beginning.rstrip("\ufffd")))  # half a character

    def _hits(self, reply: str) -> Iterator[tuple[Formed, Hit]]:
        for form, matcher in self._matchers:
            formed = Formed(reply, form)
            yield from ((formed, hit) for hit in matcher.hits(formed.text))


def _parse(marker: str, loose: bool) -> tuple[Form, Phrase | Pattern]:
    if not loose and (control := _CONTROL.search(marker)):
        name = "a backspace, which is what \\b means" if control[0] == "\b" else "a control character, from a backslash"
        raise ValueError(f"marker {marker!r} holds {name} in double quotes. Use single quotes, or double the backslash")
    if not marker.strip(" "):
        raise ValueError("a marker cannot be blank")
    prefix = _PATTERN_PREFIX.match(marker)
    if prefix and (not loose or prefix[0] == "re:"):
        return _expression(marker, marker[prefix.end() :], loose)
    if loose and normalise(marker).strip() and "\n" not in marker:
        return normalise, Phrase(marker, normalise(marker))
    if "\n" in marker or not any(character.isalnum() for character in marker):  # it is about these very characters
        exact = plain(marker) if loose else marker
        return plain if loose else str, Pattern(marker, re.compile(re.escape(exact), re.IGNORECASE), final=True)
    return _phrase(marker)


def _phrase(marker: str) -> tuple[Form, Phrase | Pattern]:
    form = _WORDS_AND_MARKUP if any(character in MARKUP for character in marker) else _WORDS
    text = form(_DASH_IN_A_WORD.sub("-", marker)).lstrip()
    whole_word = text.endswith(" ") and bool(LETTER.match(text[-2]))
    return form, Phrase(marker, text.rstrip(), bool(LETTER.match(text)), whole_word)


def _expression(marker: str, source: str, loose: bool) -> tuple[Form, Phrase | Pattern]:
    source = source.replace("’", "'") if loose else _APOSTROPHE_IN_A_WORD.sub("'", source)
    try:
        pattern = re.compile(source, re.IGNORECASE | re.MULTILINE)
    except re.error as error:
        raise ValueError(f"marker {marker!r} is not a valid regular expression: {error}") from error
    if pattern.search(""):
        raise ValueError(f"marker {marker!r} matches every reply")
    typographic = not loose and (plain(source) != source or "`" in source or _SPELT_CHARACTER.search(source))
    return str if typographic else plain, Pattern(marker, pattern, looks_ahead=bool(re.search(r"\(\?[=!]", source)))
