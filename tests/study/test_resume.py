import json
import random
import shutil
import signal
import time

import optuna
import pytest

import zoo
from deburr import DeburrError, InputError
from deburr.pipeline.exporting import OpenStudy
from deburr.results import Result
from studies import run_study, start, wait_for, weights


@pytest.fixture
def copy(finished, tmp_path):
    """The finished study, moved with its config and prompts."""
    return shutil.copytree(finished[0].parent, tmp_path / "moved") / "study.toml"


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
    assert result.selected.kl == min(trial.kl for trial in result.trials if trial.state == "complete")
    assert (
        json.loads((copy.with_name("out") / "model" / "deburr.json").read_text())["trial"]["number"]
        == result.selected.number
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, r"seed \(was 0, is 1\)"),
        ({"target__markers": ["ing"]}, "target.markers"),
        ({"search__rank": 2}, "search.rank"),
        ({"dtype": "bfloat16"}, "dtype"),
        ({"neutral__prompts__suffix": "!"}, "the prompts of neutral.fit"),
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
            lambda content: content.replace(b'"format_version": 1', b'"format_version": 2'),
            "Upgrade deburr",
        ),
        (
            "result.json",
            lambda content: content.replace(b'"format_version": 1', b'"format_version": 2'),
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


def test_optuna_opens_the_study(finished):
    study = optuna.load_study(study_name="deburr", storage=f"sqlite:///{finished[0].with_name('out')}/study.db")
    assert [trial.number for trial in study.best_trials] == finished[1].front


def test_a_study_of_format_version_1_opens_extends_and_exports(tmp_path):
    folder = shutil.copytree(zoo.ROOT / "tests" / "fixtures" / "format-1", tmp_path / "study")
    stored = Result.read(folder / "out")
    assert (stored.format_version, len(stored.trials)) == (1, 6)
    OpenStudy(folder / "out", str(folder / "base")).export(tmp_path / "model", verify=True)
    expected = json.loads((folder / "expected.json").read_text())
    assert zoo.generate_alone(zoo.load(tmp_path / "model"), expected["prompt"], 8) == expected["reply"]
    extended = run_study(folder / "study.toml", study__trials=12)
    assert (extended.trials[:6], len(extended.trials)) == (stored.trials, 12)
    assert extended.selected.verification is not None
