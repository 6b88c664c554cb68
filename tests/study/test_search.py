import json
import random
from dataclasses import replace

import pytest
import torch

import deburr
import zoo
from deburr import Config, InputError, Reply
from deburr.changes import ASKED, FORGETS
from deburr.edit.space import Space, Taught
from deburr.engine.runners.packed import PackedRunner
from deburr.measure.evaluation import Evaluation
from deburr.measure.passages import Phrase
from deburr.measure.replies import MARKED, Outcome, rates
from deburr.measure.slips import margin
from deburr.measure.variation import Variation
from deburr.results import Trial
from deburr.study.race import Track
from deburr.study.racing import run_race
from deburr.study.stages import ORIGINAL, PROBES
from deburr.study.trials import Claim, Record
from studies import full_scores, lines_of, run_study, saved, weights, write_study


def test_complete_trials_score_as_a_full_evaluation_and_only_they_reach_the_front(finished):
    file, result = finished
    study = saved(file)
    model = study.model()
    complete = [trial for trial in result.trials if trial.state == "complete"]
    assert 0 < len(complete) <= len(result.trials) == 12
    for trial in complete:
        scores = full_scores(study, model, trial)
        assert (scores.rate, scores.kl - result.baseline.kl_noise) == (trial.search_rates["target"], trial.kl)
        assert trial.rate == max(scores.rate, trial.varied_rates["target"])
    beaten = {
        a.number
        for a in complete
        for b in complete
        if b.rate <= a.rate and b.kl < a.kl and bool(b.flags) <= bool(a.flags)
    }
    assert result.front == list(result.points) == [trial.number for trial in complete if trial.number not in beaten]
    assert result.selected.number == min(complete, key=lambda trial: (max(trial.rate, 0.3), trial.kl)).number
    assert json.loads((file.with_name("out") / "result.json").read_text())["selected"]["holdout"]["rate"] is not None


@pytest.mark.usefixtures("brief_studies")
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


@pytest.mark.usefixtures("brief_studies")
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


def race(study, earlier, taught=None, probes=None, **params):
    model, stored = study.model(), study.stages.require
    evaluation = Evaluation(model.engine, study.task, "search", passages=stored(ORIGINAL).passages)
    track = Track(evaluation, stored(ORIGINAL), probes or stored(PROBES), taught or {}, racing=True)
    return run_race(track, Claim(9, params, earlier, 0), model.subject(study.edit(study.result.trials[0])))


def made_up(study, number, rate, kl, **record):
    trial = Trial(number=number, state="complete", params={}, rate=rate, kl=kl, objectives=[rate, kl])
    return Record(trial, rates=trial.rates, prompt_kls=[kl] * len(study.stages.require(ORIGINAL).passages), **record)


def test_a_trial_that_forgets_what_the_fit_taught_is_flagged_or_abandoned(finished):
    study, phrase = saved(finished[0]), Phrase([1, 7, 30, 8, 40, 41], 2)
    own = margin(study.model().subject(study.edit(study.result.trials[0])), [phrase])
    kept, lost = ({"target": Taught([(phrase.tokens, phrase.length)], own + 1, after)} for after in (own, own - 1))
    assert (race(study, [], kept).trial.flags, race(study, [], lost).trial.flags) == ([], [FORGETS])
    assert race(study, [made_up(study, 0, 1.0, 99.0)], lost).trial.reason == FORGETS


def test_racing_abandons_what_cannot_win_unless_it_is_to_run_in_full(finished):
    study = saved(finished[0])
    own = race(study, []).margins["target"]
    rival = made_up(study, 0, 0.0, 99.0, margins={"target": own + 2})
    missed = made_up(study, 1, 0.9, 9.0, margins={"target": own + 1}, failed_probes={"target": [0]})
    assert race(study, [rival, missed]).trial.reason == "weaker than trial 1, which missed the goal"
    assert race(study, [made_up(study, 0, 0.0, 1e-6)]).trial.reason == "no worthwhile gain in KL over trial 0"
    assert race(study, [rival, missed], in_full=1).trial.state == "complete"


def test_a_trial_that_ignores_requests_is_flagged_or_abandoned(finished):
    study = saved(finished[0])
    own = study.stages.require(PROBES)["target"]
    kept, lost = ({"target": replace(own, asked=own.prompts[:20], complied=count)} for count in (1, 99))
    assert (race(study, [], probes=kept).trial.flags, race(study, [], probes=lost).trial.flags) == ([], [ASKED])
    assert "asks for it" in race(study, [made_up(study, 0, 1.0, 99.0)], probes=lost).trial.reason


def test_loops_count_only_beyond_the_original_s():
    outcomes = [Outcome(Reply([], "", "end"), "", failure) for failure in (MARKED, "looping", "looping", "empty", None)]
    assert [rates(outcomes, own).rate for own in (0, 2, 5)] == [0.8, 0.4, 0.2]
    assert rates(outcomes, 2).degenerate_rate == 0.6


@pytest.mark.usefixtures("brief_studies")
def test_rounding_is_measured_and_taken_off(config_file):
    result = run_study(config_file, dtype="bfloat16", study__trials=1)
    study = saved(config_file)
    raw = full_scores(study, study.model(), result.selected).kl
    assert result.baseline.kl_noise > 1e-5 and result.selected.kl == raw - result.baseline.kl_noise


@pytest.mark.usefixtures("brief_studies")
def test_a_study_with_no_number_of_trials_stops_early_and_says_so(config_file, command, monkeypatch):
    monkeypatch.setattr("deburr.study.sampling._PATIENCE", 2)
    config_file.write_text(config_file.read_text().replace("trials = 12", "refits = 0"))
    assert "stopped early" in command("run", config_file)[1]
    stopped = saved(config_file).result
    assert (stopped.phase, stopped.planned_trials) == ("finished", len(stopped.trials)) and len(stopped.trials) < 40
    assert run_study(config_file).trials == stopped.trials
    assert not run_study(config_file, study__trials=len(stopped.trials) + 1).stopped_early


def test_the_search_meets_other_prompts_and_settings_than_the_fit(finished):
    study = saved(finished[0])
    engine, habit = study.model().engine, study.task.targets[0]
    fit, search = (
        [one.conversation for one in Variation(engine, study.task, split).prompts(habit, 100, random.Random(0))]
        for split in ("fit", "search")
    )
    systems = [{turn.content for one in side for turn in one.turns if turn.role == "system"} for side in (fit, search)]
    assert all(systems) and not systems[0] & systems[1]
    assert not {one.prompt for one in fit} & {one.conversation.prompt for one in habit.prompts.search}
    assert len({one.prompt for one in search}) > 3 * len(habit.prompts.search)


@pytest.mark.usefixtures("brief_studies")
def test_a_goal_out_of_reach_is_said_plainly(config_file):
    result = run_study(config_file, target__markers=["re:[eao]"], study__goal_rate=0, study__trials=2)
    assert not result.selected.goal_met
    assert result.selection().startswith("No trial meets the goal")


@pytest.mark.usefixtures("brief_studies")
def test_prompts_that_do_not_show_the_behaviour_stop_the_run_and_start_no_study(config_file):
    with pytest.raises(InputError, match="do not show the behaviour"):
        run_study(config_file, target__markers=["xyzzy plugh"])
    assert run_study(config_file, study__trials=1).selected


@pytest.mark.usefixtures("brief_studies")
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


@pytest.mark.usefixtures("brief_studies")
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


@pytest.mark.usefixtures("brief_studies")
def test_a_trial_with_non_finite_scores_fails_and_the_study_goes_on(config_file, monkeypatch):
    reshaping = Space._reshaping
    monkeypatch.setattr(
        Space,
        "_reshaping",
        lambda self, params, site: torch.inf if params.get("fit") == 1 else reshaping(self, params, site),
    )
    result = run_study(config_file, study__trials=4)
    assert ([trial.number for trial in result.trials], [trial.number for trial in result.failed]) == ([0, 2, 3], [1])
