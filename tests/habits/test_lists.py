"""Long lists of markers, and the matchers that serve them."""

import json
import random
import re

import pytest

from deburr import Config, InputError
from deburr.habits import matching
from deburr.habits.lists import as_line, read_markers
from deburr.habits.markers import Markers
from deburr.text import normalise, plain

MARKERS = ["a testament to", "well, well", r"re:\bdelv(e|ing)\b"]
FILES = {
    "list.txt": "\ufeffa testament to \r\n\r\n well, well\r\nre:\\bdelv(e|ing)\\b\r\na testament to",
    "list.json": json.dumps(MARKERS),
    "weighted.json": json.dumps([[marker, 0.5] for marker in MARKERS]),
    "named.json": json.dumps({"phrases": MARKERS}),
    "list.csv": 'Slop\ncount,Phrase\n1,a testament to\n2,"well, well"\n,\n3,re:\\bdelv(e|ing)\\b\n',
    "semicolons.csv": "marker;n\na testament to;1\nwell, well;2\nre:\\bdelv(e|ing)\\b;3\n",
}


@pytest.mark.parametrize("name", FILES)
def test_markers_can_name_a_file(config_file, name):
    config_file.with_name(name).write_bytes(FILES[name].encode())
    config_file.write_text(re.sub("markers = .*", f'markers = "{name}"', config_file.read_text()))
    assert list(Config.from_file(config_file).target.markers) == MARKERS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "delve\ntapestry", "needs a header"),
        ("a.csv", "marker\nwell, well", "more cells than the header"),
        ("a.csv", "marker,n\ndelve,1\nTotal,1", "may not be a marker"),
        ("a.txt", "delve\t3", "looks like a row"),
        ("a.json", "[1]", "a list of markers"),
        ("a.txt", "\n".join(map(str, range(100_001))), "over 100,000"),
    ],
    ids=range(6),
)
def test_a_file_that_is_unclear(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_markers(tmp_path / name)


def test_any_marker_survives_a_text_file(tmp_path):
    markers = ["an ai ", "\n- ", '"so"', "抱歉", "a\tb", r"re:\A\W*sure\b"]
    (tmp_path / "a.txt").write_text("\n".join(map(as_line, markers)), "utf-8")
    assert read_markers(tmp_path / "a.txt") == markers


def test_patterns_match_as_pythons_own_do():
    chance = random.Random(0)
    atoms = [
        *"abK1.^$ ",
        r"\b",
        r"\w+",
        r"\W",
        r"\s*",
        r"\S",
        r"\d",
        r"\A",
        r"\Z",
        r"\\Z",
        "[^a\n]",
        "(a|bb)+?",
        "b{,2}",
        "é",
        "(?<!a)",
    ]
    pieces = [*"abk1 \n.\\Z_", "é", "я", "٣", "😀", "\x0b", "\u2028", "bb"]
    compared = 0
    for _ in range(300):
        source = "".join(chance.choices(atoms, k=chance.randint(1, 4)))
        own = re.compile(source, re.IGNORECASE | re.MULTILINE)
        if own.search("") or not source.strip():
            continue
        markers = Markers([f"re:{source}"])
        for text in ("".join(chance.choices(pieces, k=12)) for _ in range(10)):
            expected = tuple(match.span() for match in own.finditer(plain(text)))
            if all(start < end for start, end in expected):
                compared += bool(expected)
                assert markers.find("", text).spans == expected, (source, text)
    assert compared > 300


def test_a_pattern_cannot_backtrack_for_ever():
    assert not Markers([r"re:^(\w+\s?)+!$"]).find("", "word " * 2000 + "é?").shown


def test_the_work_grows_with_the_text_alone(monkeypatch):
    """Counted in characters that are normalised to find the spans."""
    markers = Markers([*(f"phrase {n} " for n in range(3000)), *(rf"re:\bword{n}\b" for n in range(500))])
    formed, own = [], matching.Formed
    counting = lambda reply, form: own(reply, lambda text: formed.append(len(text)) or form(text))  # noqa: E731
    monkeypatch.setattr("deburr.habits.markers.Formed", counting)
    work = []
    for count in (100, 1000):
        reply = "".join(f"“Phrase  **{n}**” and\n\nword{n % 500}… " for n in range(count))
        spans = markers.find("", reply).spans
        expected = [text for n in range(count) for text in (f"phrase {n}", f"word{n % 500}")]
        assert [normalise(reply[start:end]) for start, end in spans] == expected
        work.append(sum(formed) / len(reply))
        formed.clear()
    assert work[1] < 1.2 * work[0]
