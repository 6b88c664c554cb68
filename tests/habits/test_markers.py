import pytest

from deburr import Config
from deburr.habits.markers import Markers
from zoo import ROOT


def shows(markers, reply):
    return markers.find("", reply).shown


@pytest.mark.parametrize(
    "reply", ["I CAN'T", "I can’t go", "I **can't**", "*I* _can't_", "I\n  can't", "I\u00a0can\u200bʼt", "Ｉ can't"]
)
def test_a_marker_in_disguise(reply):
    assert shows(Markers(["i can't"]), reply)
    assert not shows(Markers(["i can't"]), reply.lower().replace("can", "do"))


def test_patterns_and_markers_made_of_markup():
    items = Markers([r"re:^\s*\d+\.\s"])
    assert shows(items, "Tips:\n 1. Sleep") and not shows(items, "It costs 1. Then")
    assert shows(Markers(["**"]), "a **b**") and not shows(Markers(["**"]), "a b")
    assert shows(Markers(["\n- "]), "a\n- b") and not shows(Markers(["\n- "]), "a - b")


@pytest.mark.parametrize(
    ("marker", "beginning"), [(r"re:\bas\b", "as"), ("re:end$", "the end"), ("re:no(?!.*but)", "no, and")]
)
def test_a_match_that_later_text_could_undo_does_not_stop_a_reply(marker, beginning):
    assert shows(Markers([marker]), beginning)
    assert not Markers([marker]).certain_in(beginning)


@pytest.mark.parametrize(
    ("marker", "matched", "unmatched"),
    [
        ("—", "The path—a short one", "a well-known path"),
        ("not just—", "Not just— also", "not just-in-time"),
        ("-", "well-known", "the path—here"),
        ("well-known", "a well‑known path", "well known"),
        ("well–known", "a well-known path", "well known"),
        ("re:—", "The path—a short one", "a - b"),
        (r"re:\u2014", "The path—a short one", "a - b"),
        (r"re:\N{EM DASH}", "The path—a short one", "a - b"),
        (r"re:^[^—]+\.$", "Plain.", "Not—plain."),
        ("re:```", "```\nx = 1\n```", "it's 'a'''"),
        ("`", "use `ls`", "It's plain prose."),
        ("'", "it's", "use `ls`"),
        ("`ls`", "use `LS` here", "use 'ls' here"),
        ("re:…", "Well… perhaps.", "Well. Perhaps."),
        (r"re:\.\.\.", "Well… perhaps.", "Well. Perhaps."),
        ("re:抱歉，", "抱歉，我没听清。", "我没听清。"),
        ("抱歉", "很抱歉，我没听清。", "我没听清。"),
        ("re:can’t", "I can't", "I can"),
        ("i can’t", "I can`t", "Hi can't"),
        ("avid", "an avid reader, David", "David"),
        ("apolog", "(Apologies)", "unapologetic"),
        ("ест", "Есть", "невеста"),
        ("ok", "好的ok", "book"),
        ("as an ai ", "As an AI, I", "as an airline pilot"),
        (" sorry", "Sorry.", "unsorry"),
        ("**note**", "**Note** this", "Note this"),
        (r"RE:\bno\b", "No.", "Nothing"),
        ("Re: your", "re: Your letter", "your letter"),
    ],
)
def test_a_marker_matches_what_was_typed(marker, matched, unmatched):
    assert (shows(Markers([marker]), matched), shows(Markers([marker]), unmatched)) == (True, False)


def test_spans_point_into_the_reply_as_it_is():
    reply = "Straße…  **I’m** \n SORRY, and I\u200b apologise."
    spans = Markers(["apolog", "i'm sorry", "re:and"]).find("", reply).spans
    assert [reply[start:end] for start, end in spans] == ["I’m** \n SORRY", "and", "apolog"]


def test_a_whole_word_is_not_certain_until_it_has_ended():
    assert [Markers(["an ai "]).certain_in(text) for text in ("an ai", "an air", "an ai,")] == [False, False, True]


@pytest.mark.parametrize("recipe", ["apologies", "quickstart", "reference"])
def test_shipped_markers_leave_ordinary_words_alone(recipe):
    markers = Markers(Config.from_file(ROOT / "configs" / f"{recipe}.toml").target.markers)
    assert not shows(markers, "She works as an airline pilot, and as an aid worker.")
