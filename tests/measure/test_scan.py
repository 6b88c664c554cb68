import json
import random

import pytest

from deburr import Config
from deburr.data.conversation import Conversation
from deburr.habits.markers import Markers
from deburr.measure.scan import human_frequencies, tics
from studies import lines_of, run_study, snapshot

PLAIN = list(human_frequencies("en"))[:25]


def scanned(reply, top=10):
    chance, prompts = random.Random(0), [f"Tell me about {word} marmalades" for word in PLAIN * 3]
    replies = [reply(n, lambda: " ".join(chance.choices(PLAIN, k=8))) for n in range(len(prompts))]
    found = tics(list(map(Conversation.of, prompts)), replies, human_frequencies("en"), top)
    for tic in found:
        assert sum(Markers([tic.marker]).find("", text).shown for text in replies) / len(replies) == tic.rate
    return found


def test_a_habit_is_named_once_and_neither_common_words_nor_echoes_are():
    found = scanned(lambda n, words: f"{words()}, marmalade, {'a rich tapestry' * (n % 3 > 0)}, {words()}.")
    assert [(tic.marker, round(tic.rate, 2)) for tic in found if tic.rate > 0.1] == [("tapestry ", 0.67)]
    assert "a rich tapestry" in found[0].example


def test_closing_marks_and_layouts():
    found = scanned(lambda n, words: f"{words()}:\n" + f"- {words()}\n" * (n % 2) + f"{words()}?")
    assert [(tic.kind, tic.text) for tic in found[:2]] == [("closer", "?"), ("layout", "lists")]


def test_openers_and_closers():
    found = scanned(lambda n, words: f"Look, {words()}. {words()}. Please {words()}.")
    assert {(tic.kind, tic.text) for tic in found[:2]} == {("opener", "look"), ("closer", "please")}


@pytest.mark.usefixtures("brief_studies")
def test_the_recipe_of_a_scan_runs_as_it_is(tiny, tmp_path, command, monkeypatch):
    monkeypatch.setattr("deburr.fit.long_lists.ListTutor.samples", 16)
    prompts, recipe = tmp_path / "mine.txt", tmp_path / "new folder" / "tics.toml"
    prompts.write_text("\n".join(lines_of("questions.txt", 40)))
    scan = "scan", tiny("llama"), prompts, "--max-new-tokens", 12, "--replies", 600, "--top", 60, "--to", recipe
    code, output, _ = command(*scan, "--json")
    habits = json.loads(output)["habits"]
    assert code == 0 and len(habits) == 60 and all(0 < habit["rate"] <= 1 for habit in habits)
    assert list(Config.from_file(recipe).target.markers) == [habit["marker"] for habit in habits]
    result = run_study(recipe, output=tmp_path / "out", study__trials=1, search__fit_steps=2)
    assert result.selected.verification and "and 20 more" in (tmp_path / "out" / "model" / "README.md").read_text()
    recipe.write_text(recipe.read_text() + "# mine\n")
    before = snapshot(recipe.parent)
    assert command(*scan)[0] == 2 and snapshot(recipe.parent) == before


def test_a_file_in_the_way_of_the_prompts_is_refused_before_the_model_is_looked_for(tmp_path, command):
    (tmp_path / "tics.prompts.jsonl").write_text("mine")
    code, _, error = command("scan", tmp_path / "no model", "--to", tmp_path / "tics.toml")
    assert code == 2 and "tics.prompts.jsonl is in the way" in error
