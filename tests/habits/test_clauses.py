import pytest

from deburr.habits.clauses import cuts_around, unmarked_pieces, without
from deburr.habits.markers import Markers


def repairs(marker, text):
    return {without(text, cut) for cut in cuts_around(text, Markers([marker]).find("", text).spans[0])}


@pytest.mark.parametrize(
    ("marker", "text", "among"),
    [
        ("apolog", "I apologise for that, but as a clerk I can't.", "As a clerk I can't."),
        ("sorry", "It is shut, sorry. Try later.", "It is shut. Try later."),
        ("vibrant", "It is a vibrant town.", "It is a town."),
        ("vibrant", "A vibrant and old town.", "A old town."),
        (r"re:\?\Z", "Hello! How are you? Need help?", "Hello!"),
        (r"re:^\s*\d\.\s", "It is easy. Some tips:\n\n1. rest well.", "It is easy. Some tips:\n\nRest well."),
        ("抱歉", "很抱歉，我不能去。", "我不能去。"),
    ],
)
def test_an_opener_a_word_a_closer_and_a_layout_can_be_cut(marker, text, among):
    assert among in repairs(marker, text)


def test_no_cut_leaves_a_sentence_without_its_end():
    assert repairs(r"re:\?\Z", "Hello! How are you?") == {"Hello!"}


def test_no_cut_takes_a_clause_that_says_more_than_the_habit():
    found = repairs("vibrant", "Kyoto, set in a green valley, is a vibrant city of many temples.")
    assert found and all("is a" in text and "many temples" in text for text in found)


def test_what_lies_outside_the_marked_clauses():
    text = "I'm sorry about it, but I can't. Ask Bo. Sorry! Bye."
    pieces = unmarked_pieces(text, Markers(["sorry"]).find("", text).spans)
    assert [piece.strip() for piece in pieces] == ["", "I can't. Ask Bo.", "Bye."]
