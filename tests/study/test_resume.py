import json
import random
import shutil
import signal
import time

import optuna
import pytest

import zoo
from deburr import DeburrError, InputError
from deburr.decoding import Decoding
from deburr.edit.space import Space
from deburr.pipeline.exporting import export
from deburr.results import undominated
from studies import run_study, start, wait_for, weights, write_study


def test_a_process_killed_at_random_moments_ends_with_the_same_study(finished, config_file, tmp_path):
    chance, log, kills = random.Random(0), tmp_path / "log", 0
    stages = [
        "Loading",
        "Measuring",
        "Finding",
        "Fitting",
        "Searching",
        "Trial",
        "Trial",
        "Trial",
        "Scoring",
        "Exporting",
    ]
    for index in range(len(stages)):
        process = start(config_file, log=log)
        if wait_for(log, "|".join(stages[index:]), process):  # the last kill may have come after this stage
            time.sleep(chance.uniform(0, 0.03))
            process.kill()
        kills += process.wait() == -signal.SIGKILL
        assert process.returncode in (0, -signal.SIGKILL), log.read_text()
    assert kills >= 7
    result = run_study(config_file)
    assert (result.trials, result.failed, result.selected) == (finished[1].trials, [], finished[1].selected)
    assert weights(tmp_path / "out") == weights(finished[0].with_name("out"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.usefixtures("brief_studies")
def test_a_signal_stops_the_run(copy, tmp_path, stop):
    process = start(copy, "--study.trials", 100_000, log=tmp_path / "log")
    assert wait_for(tmp_path / "log", "Trial", process)
    process.send_signal(stop)
    assert process.wait(20) == 128 + stop
    assert "Traceback" not in (tmp_path / "log").read_text()
    assert len(run_study(copy, study__trials=30).trials) >= 30


def test_extending_equals_one_longer_run_even_with_the_prompt_files_gone(finished, config_file, tmp_path):
    run_study(config_file, study__trials=7)
    (tmp_path / "target.txt").unlink()
    (tmp_path / "out").rename(tmp_path / "elsewhere")
    assert run_study(config_file, output=tmp_path / "elsewhere", batching__batch_size=5).trials == finished[1].trials
    assert weights(tmp_path / "elsewhere") == weights(finished[0].with_name("out"))


def test_the_goal_and_the_time_limit_may_change(copy):
    result = run_study(copy, study__goal_rate=1, study__trials=1000, study__timeout=0)
    assert (len(result.trials), result.phase) == (12, "out of time")
    assert result.selected.kl == min((bool(t.flags), t.kl) for t in result.trials if t.state == "complete")[1]
    assert (
        json.loads((copy.with_name("out") / "model" / "deburr.json").read_text())["trial"]["number"]
        == result.selected.number
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(was 0, is 1\)"),
        ({"target__markers": ["re:ing"]}, "target.markers"),
        ({"search__rank": 2}, "search.rank"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"neutral__prompts__suffix": "!"}, "the prompts of neutral.prompts"),
        ({"neutral__prompts__system_prompt": "Hm."}, "neutral.prompts.system_prompt"),
        ({"decoding__temperature": 0}, r"decoding.temperature \(was 0.7, is 0.0\)"),
    ],
)
def test_a_changed_setting_is_refused(copy, change, named):
    before = (copy.with_name("out") / "result.json").read_bytes()
    with pytest.raises(InputError, match=f"{named}.*another --output"):
        run_study(copy, **change)
    assert (copy.with_name("out") / "result.json").read_bytes() == before


def test_changed_prompts_weights_and_template_are_refused(copy, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text(zoo.TEMPLATE + " ")
    with pytest.raises(InputError, match="changed: the model's chat template[.]"):
        run_study(copy, model=str(model))
    with pytest.raises(InputError, match="the model's weights"):
        run_study(copy, model=str(tiny("qwen3")))
    copy.with_name("target.txt").write_text("One.\nTwo.\nThree.")
    with pytest.raises(InputError, match="the prompts of target"):
        run_study(copy)


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        (
            "study/directions.safetensors",
            lambda content: content[:-1] + bytes([content[-1] ^ 1]),
            "directions.safetensors is damaged",
        ),
        ("study/prompts.json", lambda content: content[:100], "prompts.json is damaged"),
        ("study/fit.safetensors", None, "fit.safetensors is missing"),
        ("study/definition.json", None, "definition.json is missing"),
        (
            "study/definition.json",
            lambda content: content.replace(b'"format_version": 2', b'"format_version": 3'),
            "Upgrade deburr",
        ),
        (
            "result.json",
            lambda content: content.replace(b'"format_version": 2', b'"format_version": 3'),
            "Upgrade deburr",
        ),
        ("study.db", None, "lists 12 trials"),
        ("study.db", lambda content: b"junk" * 999, "study.db.*restore it"),
    ],
)
def test_damage_is_named_and_harms_nothing(copy, name, harm, message):
    output = copy.with_name("out")
    (output / name).write_bytes(harm((output / name).read_bytes())) if harm else (output / name).unlink()
    before = (output / "result.json").read_bytes(), weights(output)
    with pytest.raises(DeburrError, match=message):
        run_study(copy, study__trials=14)
    assert ((output / "result.json").read_bytes(), weights(output)) == before


def test_a_damaged_result_is_rewritten(copy, finished):
    (copy.with_name("out") / "result.json").write_text("{")
    assert run_study(copy).selected == finished[1].selected
    assert (copy.with_name("out") / "result.kept-1.json").read_text() == "{"


def test_a_prompt_file_is_checked_even_when_another_is_gone(copy, caplog):
    copy.with_name("neutral.txt").unlink()
    assert run_study(copy).selected
    assert "neutral.txt is gone" in caplog.text
    copy.with_name("target.txt").write_text("One.\nTwo.\nThree.")
    with pytest.raises(InputError, match="the prompts of target"):
        run_study(copy)


@pytest.mark.usefixtures("brief_studies")
def test_a_key_that_is_left_unset_takes_the_stored_value(config_file):
    first = run_study(config_file, study__trials=1, seed=3, decoding__temperature=0, search__rank=2)
    config_file.write_text(config_file.read_text().replace("max_new_tokens = 8", "").replace('system_prompt = ""', ""))
    again = run_study(config_file, study__trials=2)
    assert (again.trials[0], again.decoding) == (first.trials[0], Decoding(seed=3))


@pytest.mark.parametrize(
    ("own", "given", "expected"),
    [
        ({}, {}, Decoding(0.7, 0.95, 50)),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {}, Decoding(0.6, 0.9, 50)),
        ({"do_sample": True, "top_k": 20}, {"decoding__temperature": 0.5}, Decoding(0.5, 1.0, 20)),
        ({"do_sample": True, "top_k": 20}, {"decoding__temperature": 0}, Decoding()),
    ],
)
@pytest.mark.usefixtures("brief_studies")
def test_a_new_study_draws_as_the_checkpoint_would(tiny, tmp_path, own, given, expected):
    model = shutil.copytree(tiny("llama"), tmp_path / "base")
    (model / "generation_config.json").write_text(json.dumps(own | {"eos_token_id": 2}))
    assert run_study(write_study(tmp_path, model), study__trials=1, **given).decoding == expected


def test_a_trials_edit_does_not_follow_the_search_space(finished, tmp_path, monkeypatch):
    monkeypatch.setattr(Space, "edit", lambda *_: 1 / 0)
    export(finished[0].with_name("out"), tmp_path / "model")
    assert weights(tmp_path) == weights(finished[0].with_name("out"))


def test_optuna_opens_the_study(finished):
    study = optuna.load_study(study_name="deburr", storage=f"sqlite:///{finished[0].with_name('out')}/study.db")
    scores = {trial.number: trial.objectives for trial in finished[1].trials if trial.eligible}
    assert [trial.number for trial in study.best_trials] == undominated(scores)
    assert set(undominated(scores)) <= set(finished[1].front)  # ours also has an axis for side effects
