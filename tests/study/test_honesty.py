"""Exit codes and cards mean what they say."""

import pytest

from deburr import InputError
from deburr.export.card import model_card
from deburr.export.manifest import Manifest, StoredHabit
from deburr.model.source import ModelSource
from studies import lines_of, run_study, write_study

SCORER = '[[scorers]]\nscorer = "mine.py:score"\n'


@pytest.mark.parametrize("cause", ["fails", "breaks"])
@pytest.mark.usefixtures("few_prompts")
def test_nothing_to_export_is_exit_3(command, tiny, tmp_path, cause):
    (tmp_path / "mine.py").write_text(f"score = lambda sample: float('{'nan' if cause == 'fails' else 0}')")
    file = write_study(tmp_path, tiny("llama"), SCORER + 'role = "constraint"\nmin = 1')
    code, out, error = command("run", file, "--study.trials", 2)
    assert code == 3 and "nothing was exported" in error
    assert not any(line.endswith("model") for line in out.splitlines() if line.startswith("Wrote"))
    assert command("export", tmp_path / "out", "--to", tmp_path / "x")[0] == 3


def test_the_card_claims_a_removal_only_when_there_was_one(finished, tiny):
    manifest = Manifest.read(finished[0].with_name("out") / "model" / "deburr.json")

    def card(baseline=0.8, search=0.05, holdout=0.05, kept=1.0, kept_held_out=1.0):
        manifest.habits = [
            StoredHabit(name="target", markers=["a"], goal=0.1, baseline_rate=baseline),
            StoredHabit(name="<b>", markers=["b"], stays=True, goal=0.5, baseline_rate=1),
        ]
        manifest.trial.rates["target"], manifest.holdout.habits["target"].rate = search, holdout
        manifest.trial.constraints, manifest.holdout.keep = {"<b>": 0.5 - kept}, {"<b>": kept_held_out}
        return model_card(manifest, ModelSource.find(str(tiny("llama"))))

    assert "one habit removed" in card()
    for change, said in (
        ({"search": 0.3}, "goal of 10% for target was missed: its rate is 30%"),
        ({"holdout": 0.3}, "missed on the holdout, at 30%"),
        ({"baseline": 0.08}, "already met the goal"),
        ({"kept": 0.2}, r"breaks the constraint \<b\>."),
        ({"kept_held_out": 0.2}, r"breaks the constraint \<b\> on the holdout"),
    ):
        assert said in card(**change) and "removed" not in card(**change)


@pytest.mark.usefixtures("few_prompts")
def test_a_new_goal_rewrites_the_card(config_file):
    card = config_file.with_name("out") / "model" / "README.md"
    run_study(config_file, study__trials=1, study__goal_rate=1)
    assert "already met the goal of 100%" in card.read_text()
    run_study(config_file, study__trials=1, study__goal_rate=0, target__markers=["re:ing", "re:er"])
    assert "goal of 0% for target was missed" in card.read_text()


@pytest.mark.usefixtures("few_prompts")
def test_the_holdouts_keep_rate_is_of_prompts_that_nothing_else_saw(config_file, tmp_path):
    lines, sources = lines_of("advice.txt", 24), {}
    for number, split in enumerate(("fit", "search", "holdout")):
        (tmp_path / split).write_text("\n".join(lines[8 * number :][: 8 - number]))
        sources[split] = str(tmp_path / split)
    keep = [sources | {"name": "k", "markers": ["re:^.{0,3}e"], "min_rate": 0}]
    best = run_study(config_file, keep=keep, study__trials=1).selected
    on_7, on_6 = 7 * best.keep["k"], 6 * best.holdout.keep["k"]
    assert 0 < on_7 == pytest.approx(round(on_7)) and 0 < on_6 == pytest.approx(round(on_6))


@pytest.mark.usefixtures("few_prompts")
def test_a_typo_in_a_scorer_shows_before_the_fit_and_can_be_mended(command, tiny, tmp_path):
    file = write_study(tmp_path, tiny("llama"), SCORER)
    (tmp_path / "mine.py").write_text("score = lambda sample: len(sample.replys)")
    for verb in ("check", "run"):
        code, _, error = command(verb, file)
        assert code == 2 and "replys" in error and "Fitting" not in error
    (tmp_path / "mine.py").write_text("calls = [1]\nscore = lambda sample: calls.pop()")  # fails in the first trial
    assert command("run", file)[0] == 1
    (tmp_path / "mine.py").write_text("score = lambda sample: len(sample.replies)")
    assert run_study(file, study__trials=1).selected.scores == {"score": 12}


@pytest.mark.usefixtures("few_prompts")
def test_a_scorer_imports_a_file_beside_it_and_a_change_there_is_noticed(tiny, tmp_path):
    file = write_study(tmp_path, tiny("llama"), SCORER)
    (tmp_path / "mine.py").write_text("def score(sample):\n    from aids import value\n    return value()")
    (tmp_path / "aids.py").write_text("import deeper\nvalue = lambda: deeper.VALUE")
    (tmp_path / "deeper.py").write_text("VALUE = 4")
    assert run_study(file, study__trials=1).selected.scores == {"score": 4}
    (tmp_path / "deeper.py").write_text("VALUE = 55")
    with pytest.raises(InputError, match="the code of scorer score"):
        run_study(file, study__trials=2)
    assert run_study(file, study__trials=1, output=tmp_path / "new").selected.scores == {"score": 55}
