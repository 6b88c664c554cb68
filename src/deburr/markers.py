"""Phrases and patterns whose presence in a reply shows a behaviour."""

import re
import unicodedata
from collections.abc import Sequence

PATTERN_PREFIX = "re:"

_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼ`´′", "'")
    | dict.fromkeys("“”„", '"')
    | dict.fromkeys("‐‑‒–—−", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u2060\ufeff", "")
)
_EMPHASIS = re.compile(r"[*_~]+")
_SPACES = re.compile(r"\s+")


def _plain(text: str) -> str:
    return unicodedata.normalize("NFKC", text.translate(_PLAIN))


def normalise(text: str) -> str:
    """Without case, typography, Markdown emphasis or runs of white space."""
    return _SPACES.sub(" ", _EMPHASIS.sub("", _plain(text).casefold()))


class Markers:
    """A marker is a phrase, or a regular expression after `re:`.

    Phrases are compared in normal form. Expressions see the reply's own lines and Markdown, and ignore case.
    """

    def __init__(self, markers: Sequence[str]) -> None:
        self._phrases: list[str] = []
        self._patterns: list[re.Pattern[str]] = []
        for marker in markers:
            if marker.startswith(PATTERN_PREFIX):
                self._patterns.append(_compile(marker))
            elif normalise(marker).strip() and "\n" not in marker:
                self._phrases.append(normalise(marker))
            elif marker.strip(" "):  # it is about the very markup or line breaks that the normal form drops
                self._patterns.append(re.compile(re.escape(_plain(marker)), re.IGNORECASE))
            else:
                raise ValueError("a marker cannot be blank")
        # Text that has not been written yet can undo a match that looks ahead.
        self._final_patterns = [pattern for pattern in self._patterns if not re.search(r"\(\?[=!]", pattern.pattern)]

    def found_in(self, reply: str) -> bool:
        return self._has_phrase(reply) or any(pattern.search(_plain(reply)) for pattern in self._patterns)

    def certain_in(self, beginning: str) -> bool:
        """Whether every reply that begins like this contains a marker."""
        beginning = beginning.rstrip("\ufffd")  # half a character
        text = _plain(beginning) if self._final_patterns else ""
        matches = (pattern.search(text) for pattern in self._final_patterns)
        return self._has_phrase(beginning) or any(match and match.end() < len(text) for match in matches)

    def _has_phrase(self, text: str) -> bool:
        normal = normalise(text) if self._phrases else ""
        return any(phrase in normal for phrase in self._phrases)


def _compile(marker: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(marker.removeprefix(PATTERN_PREFIX).replace("’", "'"), re.IGNORECASE | re.MULTILINE)
    except re.error as error:
        raise ValueError(f"marker {marker!r} is not a valid regular expression: {error}") from error
    if pattern.search(""):
        raise ValueError(f"marker {marker!r} matches every reply")
    return pattern
