import re
import tomllib

import pytest

from deburr import Config, InputError
from deburr.config.reading import keys_of
from studies import sets_of
from zoo import ROOT


def test_flags_beat_variables_which_beat_the_file(config_file, monkeypatch):
    monkeypatch.setenv("MODEL", "unrelated")
    monkeypatch.setenv("DEBURR_STUDY__TRIALS", "7")
    monkeypatch.setenv("DEBURR_SEED", "3")
    monkeypatch.setenv("DEBURR_NEUTRAL__PROMPTS", "other.txt")
    flags = {
        "seed": "4",
        "target.prompts.slice": ":5",
        "target.markers": '["x"]',
        "study.timeout": "2h",
        "system_prompt": "[a]",
    }
    config = Config.from_file(config_file, flags)
    assert (config.study.trials, config.seed, config.study.goal_rate, config.study.timeout) == (7, 4, 0.3, 7200)
    assert (config.target.prompts.path, config.target.prompts.slice) == (config_file.with_name("target.txt"), ":5")
    assert (config.neutral.prompts.path.name, config.target.markers, config.system_prompt) == (
        "other.txt",
        ("x",),
        "[a]",
    )
    assert config.model != "unrelated"


def test_a_windows_file_and_the_default_output(config_file, tmp_path, monkeypatch):
    clean = Config.from_file(config_file)
    text = config_file.read_text()
    config_file.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    assert Config.from_file(config_file) == clean
    config_file.write_text(text.replace("output =", "Output =").replace("[target]", "[Target]"))
    assert Config.from_file(config_file) == clean
    config_file.write_text(text.replace('output = "out"', ""))
    monkeypatch.chdir(tmp_path.parent)
    assert Config.from_file(config_file).output == tmp_path.parent / "runs" / "study"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials =", "trails =", "unknown key study.trails; did you mean study.trials"),
        ("model =", "modle =", "unknown key modle; did you mean model"),
        ("[study]", "[studdy]", "did you mean study"),
        ("kl_tokens", "goal_rate", "did you mean study.goal_rate"),
        ('"target.txt"', '{ path = "t.csv", colum = "a" }', "did you mean target.prompts.column"),
        (
            "[study]",
            '[[keep]]\nprompts = "a"\nmarkers = ["a"]\nminrate = 1\n[study]',
            r"keep\[1\].minrate; did you mean keep.min_rate",
        ),
        ("trials = 12", "trials = ", r"not valid TOML.*line \d+"),
        ("trials = 12", "trials = true", "study.trials: must be a number"),
        ("goal_rate = 0.3", "goal_rate = 5", "study.goal_rate"),
        ('["re:ing", "re:er"]', '["re:("]', "target.markers.*regular expression"),
        ('["re:ing", "re:er"]', "[]", "at least one marker"),
        ('["re:ing", "re:er"]', r'["re:\bsorry\b"]', "target.markers.*backspace.*single quotes"),
        ("[target]", "[decoding]\ntop_p = 0\n[target]", "decoding.top_p"),
        (
            "[target]",
            '[[target]]\nprompts = "a"\nmarker = []\n[[target]]',
            r"target\[1\].marker; did you mean target.markers",
        ),
        ("[target]", '[[target]]\nname = "target2"\nprompts = "a"\nmarkers = ["a"]\n[[target]]', "name. of its own"),
        ("trials =", "TRIALS =", "unknown key study.TRIALS; did you mean study.trials"),
        ('prompts = "neutral.txt"', 'fit = "neutral.txt"', "neutral: needs either"),
        ("trials = 12", 'storage = "mysql://me:hunter2@host/db"', "study.storage: must start with postgresql"),
    ],
)
def test_mistakes_are_named(config_file, old, new, message):
    config_file.write_text(config_file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message) as caught:
        Config.from_file(config_file)
    assert "study.toml" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_flags_and_variables_reach_a_lone_table_in_either_form_and_named_ones(config_file, monkeypatch):
    lone = Config.from_file(config_file, {"target.markers": '["x"]', "target.remove": "behaviour"})
    config_file.write_text(config_file.read_text().replace("[target]", "[[target]]"))
    assert Config.from_file(config_file, {"target.markers": '["x"]', "target.remove": "behaviour"}) == lone
    with monkeypatch.context() as patch:
        patch.setenv("DEBURR_TARGET__MARKERS", '["x"]')
        assert Config.from_file(config_file).target.markers == ("x",)
    second = '[[target]]\nname = "in-lists"\nprompts = "a.txt"\nmarkers = ["1."]\ngoal_rate = 0.2\n'
    config_file.write_text(config_file.read_text() + second)
    config = Config.from_file(config_file, {"target.in_lists.prompts.slice": ":5", "target.target1.goal_rate": "0"})
    assert config.goals == {"target1": 0, "in-lists": 0.2}
    assert (config.target[1].prompts.path, config.target[1].prompts.slice) == (config_file.with_name("a.txt"), ":5")
    with pytest.raises(InputError, match="several.*target.target1.markers"):
        Config.from_file(config_file, {"target.markers": '["x"]'})


def test_a_mistyped_variable(config_file, monkeypatch):
    monkeypatch.setenv("DEBURR_STUDY_TRIALS", "7")
    with pytest.raises(InputError, match="did you mean DEBURR_STUDY__TRIALS"):
        Config.from_file(config_file)


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.stem)
def test_recipes_load_with_their_prompts(recipe):
    sets = sets_of(Config.from_file(recipe))
    assert min(len(some) for splits in sets.splits.values() for some in vars(splits).values()) >= 40
    assert sets.notes == []


def test_the_reference_config_has_every_key_at_its_default():
    file = ROOT / "configs" / "reference.toml"
    uncommented = tomllib.loads(re.sub(r"(?m)^# (?=\[|\w+ = )", "", file.read_text()))

    def keys(table, prefix=""):
        for key, value in table.items():
            yield prefix + key
            for inner in value if isinstance(value, list) else [value]:
                if isinstance(inner, dict) and key not in ("options", "max_memory"):
                    yield from keys(inner, f"{prefix}{key}.")

    def once(names):  # the keys of a prompt source are spelled out once, and both sets take the same ones
        return {
            re.sub(r"^\w+\.(prompts|fit|search|holdout|pairs)\.", "source.", name).replace("neutral.", "target.")
            for name in names
        }

    assert once(keys(uncommented)) == once(keys_of(Config))
    config = Config.from_file(file)
    assert config == Config(model=config.model, output=config.output, target=config.target, neutral=config.neutral)
