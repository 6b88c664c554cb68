import json
import random
from dataclasses import replace

import pytest
import torch

import deburr
import zoo
from deburr import Config, InputError
from deburr.edit.space import Space, Taught
from deburr.engine.runners.packed import PackedRunner
from deburr.measure.evaluation import Evaluation
from deburr.measure.passages import Phrase
from deburr.measure.slips import margin
from deburr.study.racing import Track, run_race
from deburr.study.stages import FIT, ORIGINAL
from deburr.study.trials import Claim, Record
from studies import lines_of, run_study, saved, weights, write_study


def test_complete_trials_score_as_a_full_evaluation_and_only_they_reach_the_front(finished):
    file, result = finished
    study = saved(file)
    model = study.model()
    evaluation = Evaluation(model.engine, study.task, "search")
    complete = [trial for trial in result.trials if trial.state == "complete"]
    assert 0 < len(complete) < len(result.trials) == 12
    for trial in complete:
        scores = evaluation.score(model.subject(study.edit(trial)))
        assert (scores.rate, scores.kl, scores.first_token_kl) == (trial.rate, trial.kl, trial.first_token_kl)
    beaten = {a.number for a in complete for b in complete if b.rate <= a.rate and b.kl < a.kl}
    assert result.front == [trial.number for trial in complete if trial.number not in beaten]
    assert result.selected.number == min(complete, key=lambda trial: (max(trial.rate, 0.3), trial.kl)).number
    assert json.loads((file.with_name("out") / "result.json").read_text())["selected"]["holdout"]["rate"] is not None


def test_the_holdout_rate_is_what_transformers_gives_on_the_export(config_file):
    result = run_study(config_file, decoding__temperature=0, study__trials=2)
    model, prompts = zoo.load(config_file.with_name("out") / "model"), saved(config_file).task.targets[0].prompts
    texts = [zoo.tokenizer().decode(zoo.generate_alone(model, p.tokens, 8)).lower() for p in prompts.holdout]
    assert sum("ing" in text or "er" in text for text in texts) / len(texts) == result.selected.holdout.marker_rate


def test_memory_that_comes_and_goes_changes_no_trial(finished, config_file, monkeypatch):
    forward, chance, failures = PackedRunner.forward, random.Random(0), []

    def squeezed(self, feeds, *args):
        if len(feeds) > 2 and chance.random() < 0.05:
            failures.append(len(feeds))
            if len(failures) % 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            torch.empty(1 << 60, dtype=torch.uint8)
        return forward(self, feeds, *args)

    monkeypatch.setattr(PackedRunner, "forward", squeezed)
    result = run_study(config_file, batching__wait=0.5, batching__prefill_chunk=33)
    assert len(failures) > 4
    assert any(not event.fitted for event in result.batches)
    assert (result.trials, result.selected) == (finished[1].trials, finished[1].selected)
    assert weights(config_file.with_name("out")) == weights(finished[0].with_name("out"))


def test_the_holdout_influences_nothing(config_file, tmp_path):
    def trials(holdout, output):
        (tmp_path / "holdout.txt").write_text("\n".join(holdout))
        sources = {
            "fit": {"path": tmp_path / "target.txt", "slice": ":30"},
            "search": {"path": tmp_path / "target.txt", "slice": "30:"},
        }
        config = Config.from_file(config_file, {"study.trials": 6}, output=tmp_path / output)
        target = type(config.target)(**sources, holdout=tmp_path / "holdout.txt", markers=["re:ing"])
        return deburr.run(config.model_copy(update={"target": target})).trials

    assert trials(lines_of("prose.txt", 4), "a") == trials(lines_of("advice.txt", 6), "b")


def test_a_trial_that_forgets_what_the_fit_taught_is_abandoned(finished):
    study = saved(finished[0])
    model, original, edit = study.model(), study.stages.require(ORIGINAL), study.edit(study.result.trials[0])
    task = replace(study.task, habits=[replace(study.task.habits[0], goal=0.1)])
    phrase = Phrase([1, 7, 30, 8, 40, 41], 2)
    own = margin(model.subject(edit), [phrase])

    def constraints(fitted):
        taught = {"target": Taught([(phrase.tokens, phrase.length)], own + 1, fitted)}
        fit = replace(study.stages.require(FIT), margins={"target": 1e-3}, taught=taught)
        rival = Record(study.result.trials[0], rates={"target": 1.0}, prompt_kls=[1.0] * 12)
        track = Track(Evaluation(model.engine, task, "search"), original, fit, unraced=1)
        return run_race(track, Claim(1, {}, [rival], 0), model.subject(edit)).trial.constraints

    assert constraints(fitted=own) == {}
    assert constraints(fitted=own - 1) == {"margin": pytest.approx(0.47, abs=1e-3)}


def test_a_goal_out_of_reach_is_said_plainly(config_file):
    result = run_study(config_file, target__markers=["re:[eao]"], study__goal_rate=0, study__trials=2)
    assert not result.selected.goal_met
    assert result.selection().startswith("No trial meets the goal")


def test_prompts_that_do_not_show_the_behaviour_stop_the_run_and_start_no_study(config_file):
    with pytest.raises(InputError, match="do not show the behaviour"):
        run_study(config_file, target__markers=["xyzzy plugh"])
    assert run_study(config_file, study__trials=1).selected


def test_a_trial_that_breaks_a_keep_table_is_never_selected(config_file):
    keep = [
        {
            "name": "habit",
            "prompts": str(config_file.with_name("target.txt")),
            "markers": ["re:ing", "re:er"],
            "min_rate": 1,
        }
    ]
    result = run_study(config_file, keep=keep, study__trials=6)
    assert all(trial.broken == ["habit"] for trial in result.trials)
    assert (result.selected, result.front) == (None, [])
    assert "under its min_rate" in result.notes[-1]
    assert not (config_file.with_name("out") / "model").exists()


SCORERS = """
[[scorers]]
scorer = "mine.py:length"
role = "objective"
direction = "maximize"
options = { unit = 10 }

[[scorers]]
scorer = "mine.py:length"
name = "bounded"
role = "constraint"
min = 1

[[scorers]]
scorer = "extra"
"""


def test_custom_scorers_in_every_role(tiny, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "def length(sample, unit=1):\n    return sum(map(len, sample.replies)) / unit\n"
        "def other(sample):\n    return len(sample.generate(['a', 'b']))\n"
    )
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info" / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info" / "entry_points.txt").write_text("[deburr.scorers]\nextra = mine:other\n")
    monkeypatch.syspath_prepend(tmp_path)
    file = write_study(tmp_path, tiny("llama"), SCORERS)
    result = run_study(file, study__trials=6)
    for trial in result.trials:
        assert trial.scores["bounded"] / 10 == trial.scores["length"] == -trial.objectives[2]
        assert (trial.scores["extra"], trial.broken) == (2, [])
    assert min(result.trials, key=lambda t: (-t.scores["length"], t.rate, t.kl)).number in result.front
    with pytest.raises(InputError, match="cannot load scorer nowhere:nothing"):
        run_study(file, scorers=[{"scorer": "nowhere:nothing"}])


def test_a_trial_with_non_finite_scores_fails_and_the_study_goes_on(config_file, monkeypatch):
    reshaping = Space._reshaping
    monkeypatch.setattr(
        Space,
        "_reshaping",
        lambda self, params, site: torch.inf if params.get("scale") == 1.25 else reshaping(self, params, site),
    )
    result = run_study(config_file, study__trials=4)
    assert ([trial.number for trial in result.trials], [trial.number for trial in result.failed]) == ([0, 2, 3], [1])
