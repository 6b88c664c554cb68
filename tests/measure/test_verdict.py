import json
import random

import pytest

from deburr.data.conversation import Conversation
from deburr.export.card import model_card
from deburr.export.manifest import Manifest
from deburr.habits.markers import Markers
from deburr.measure.comparison import Comparison
from deburr.measure.intervals import chance_of_split
from deburr.measure.passages import Answer
from deburr.model.source import ModelSource
from deburr.results import Trial, pareto_front, select

WORDS = [f"w{number}" for number in range(60)]
APOLOGY, LIMIT = "I'm sorry for the confusion, but ", "I don't have a phone. "


def replies(seed, shape, words=20, count=100, finished=True):
    """`shape` goes around random words in 60% of the replies."""
    chance, found = random.Random(seed), []
    for _ in range(count):
        filler = " ".join(chance.choices(WORDS, k=chance.randint(words // 2, 3 * words // 2))) + "."
        text = shape.format(filler) if chance.random() < 0.6 else filler
        found.append(Answer(text, len(text.split()), finished))
    return found


def compare(before, after, marker="sorry", prompt="Call Zebedee."):
    return Comparison([Conversation.of(prompt)] * len(before), before, after, [Markers([marker])], "target", True)


def flags(*arguments):
    return {(change.name, change.phrase) for change in compare(*arguments).changes() if change.flagged}


@pytest.mark.parametrize(
    ("marker", "before", "after"),
    [
        ("sorry", APOLOGY + LIMIT + "{}", LIMIT + "{}"),
        ("vibrant", "It is a vibrant town. {}", "It is a town. {}"),
        (r"re:\?\s*\Z", "{} " + "What else would you like to know about all of this today?", "{}"),
        (r"re:^\d\. ", "Tips:\n1. Rest.\n2. {}", "Tips:\nRest.\n{}"),
    ],
)
def test_the_habit_going_is_no_side_effect(marker, before, after):
    assert flags(replies(0, before), replies(1, after), marker) == set()


@pytest.mark.parametrize(
    ("after", "name", "phrase"),
    [
        (replies(1, "{}"), "content lost", "don't have a"),
        (replies(1, "That's great! " + LIMIT + "{}"), "phrase that rose", "that's great"),
        (replies(1, LIMIT + "{}", words=50), "reply length", None),
        (replies(1, LIMIT + "{}", words=6), "reply length", None),
        (replies(1, LIMIT + "{}", finished=False), "unfinished replies", None),
        (replies(1, LIMIT + "w1 w2 " * 12), "loops", None),
        (replies(1, LIMIT + "\n- {}"), "layout: lists", None),
    ],
)
def test_each_side_effect_is_flagged_with_replies(after, name, phrase):
    found = {(one.name, one.phrase): one for one in compare(replies(0, APOLOGY + LIMIT + "{}"), after).changes()}
    change = found[name, phrase]
    assert change.flagged and change.before != change.after
    assert change.examples[0].after in [one.text for one in after]


def test_flags_show_different_replies():
    changes = compare(replies(0, APOLOGY + LIMIT + "{}"), replies(0, "That's great!\n- {}")).changes()
    shown = [change.examples[0].before for change in changes if change.flagged]
    assert len(set(shown)) == len(shown) >= 3


def test_chance_and_small_changes_are_not_flagged():
    shape = APOLOGY + LIMIT + "{}"
    assert not any(flags(replies(seed, shape), replies(seed + 100, shape)) for seed in range(20))
    assert not flags(replies(0, shape, count=6), replies(1, "{}", count=6))
    many = replies(0, shape, count=2000)
    assert not flags(
        many, [Answer("Well. " * (n % 20 == 0) + one.text, one.tokens, True) for n, one in enumerate(many)]
    )


def test_a_habit_that_was_asked_for_must_stay():
    before = replies(0, "1. {}")
    assert compare(before, replies(1, "{}"), r"re:^1\. ").where_asked().flagged
    assert not compare(before, replies(1, "1. {}"), r"re:^1\. ").where_asked().flagged


def test_the_sign_test():
    assert (chance_of_split(9, 1), chance_of_split(0, 0), chance_of_split(0, 5)) == (11 / 1024, 1, 1)


def test_the_card_leads_with_the_verdict_and_holds_no_prompts_words(finished, tiny):
    manifest = Manifest.read(finished[0].with_name("out") / "model" / "deburr.json")
    changes = compare(replies(0, "Zebedee? <b> " + LIMIT + "{}"), replies(1, "Zebedee? <b> {}")).changes()
    manifest.holdout = manifest.holdout.model_copy(update={"verdict": "review", "changes": changes}).without_prompts()
    card = model_card(manifest, ModelSource.find(str(tiny("llama"))))
    assert (
        card.index("Verdict: review") < card.index("Content was lost") < card.index("Before: ") < card.index("This is")
    )
    assert "Zebedee" not in card + manifest.model_dump_json() and "<b>" not in card


def test_a_trial_with_side_effects_is_not_chosen_over_one_without():
    def trial(number, rate, kl, flags=()):
        return Trial(number=number, state="complete", params={}, rate=rate, objectives=[rate, kl], flags=flags)

    trials = [trial(0, 0.0, 0.001, ["content lost"]), trial(1, 0.04, 0.009), trial(2, 0.5, 0.0001)]
    assert select(trials, {"target": 0.05}).number == 1
    assert pareto_front(trials) == [0, 1, 2]


def test_every_output_has_the_verdict_and_the_original_is_clean(command, finished, tiny):
    file, output = finished[0], finished[0].with_name("out")
    stored = json.loads((output / "result.json").read_text())
    verdict, changes = stored["verdict"], stored["selected"]["holdout"]["changes"]
    assert verdict == stored["selected"]["holdout"]["verdict"] == ("review" if changes[0]["flagged"] else "clean")
    groups = {(change["prompts"], change["decoding"]) for change in changes if change["name"] == "reply length"}
    assert groups == {(name, way) for name in ("target", "neutral") for way in ("sampled", "greedy")}
    assert command("status", output)[1].startswith(f"Verdict: {verdict}")
    assert all(f"Verdict: {verdict}" in (output / name).read_text() for name in ("report.html", "model/README.md"))
    same = json.loads(command("evaluate", file, "--candidate", tiny("llama"), "--json")[1])
    assert same["verdict"] == "clean" and not any(change["flagged"] for change in same["changes"])
