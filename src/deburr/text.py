"""Forms of a text in which differences that do not matter are gone."""

import re
import unicodedata

APOSTROPHES = "‘’‚‛ʼ´′"
DASHES = "‐‑‒–—−"
MARKUP = "*_~"
# In these scripts there are no spaces between words, so each character counts as one.
UNSPACED = r"\u0e00-\u0eff\u0f00-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff"
WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:['’][^\W{UNSPACED}]+)?")

_INVISIBLE = "\u00ad\u200b\u200c\u200d\u2060\ufeff"
_QUOTES = str.maketrans(dict.fromkeys(APOSTROPHES, "'") | dict.fromkeys("“”„", '"') | dict.fromkeys(_INVISIBLE, ""))
HYPHENS = str.maketrans(dict.fromkeys(DASHES, "-"))
_UNMARKED = str.maketrans(dict.fromkeys(MARKUP, ""))
_TICK_IN_A_WORD = re.compile(r"(?<=\w)`(?=\w)")
_SPACES = re.compile(r"\s+")


def plain(text: str, dashes: bool = False) -> str:
    """With typewriter quotes and letters, and typewriter hyphens unless `dashes` stay."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_QUOTES))
        text = text if dashes else text.translate(HYPHENS)
    return _TICK_IN_A_WORD.sub("'", text) if "`" in text else text


def normalise(text: str, dashes: bool = False, markup: bool = False) -> str:
    """Plain, and without case, runs of white space, or Markdown emphasis unless `markup` stays."""
    text = plain(text, dashes).casefold()
    return _SPACES.sub(" ", text if markup else text.translate(_UNMARKED))
