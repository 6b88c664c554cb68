"""Studies and exports that the first release stored. The fixtures are never regenerated."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load

import zoo
from deburr import InputError
from deburr.edit.space import Space
from deburr.pipeline.exporting import export, rebuild
from deburr.results import Result
from studies import full_scores, run_study, snapshot, weights

STUDIES = {"out": "study.toml", "guarded": "guarded.toml"}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(zoo.ROOT / "tests" / "fixtures" / "format-1", tmp_path / "study")


@pytest.fixture
def old_export(folder, tmp_path):
    """As the first release left it, with a file that it should not have copied."""
    (folder / "base" / ".env").write_text("hunter2")
    old = folder / "guarded" / "model"
    rebuild(old / "deburr.json", tmp_path / "rebuilt", str(folder / "base"))
    manifest = json.loads((old / "deburr.json").read_text())
    for name in set(manifest["files"]) - {"README.md", "deburr.json"}:
        shutil.copy(tmp_path / "rebuilt" / name, old)
    shutil.copy(folder / "base" / ".env", old)
    (old / "deburr.json").write_text(json.dumps(manifest | {"files": [*manifest["files"], ".env"]}))
    return old


def digest(model):
    return hashlib.sha256((model / "model.safetensors").read_bytes()).hexdigest()


def test_every_trial_exports_the_weights_that_it_did(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Space, "edit", lambda *_: 1 / 0)
    for number, expected in json.loads((folder / "weights.json").read_text())["out"].items():
        export(folder / "out", tmp_path / "model", int(number), model=str(folder / "base"))
        assert digest(tmp_path / "model") == expected


def test_an_export_with_its_norms_preserved_is_rebuilt_as_it_was(folder, old_export):
    selected = Result.read(folder / "guarded").selected.number
    assert digest(old_export) == json.loads((folder / "weights.json").read_text())["guarded"][str(selected)]


def test_an_export_verifies_and_answers_as_it_did(folder, tmp_path):
    export(folder / "out", tmp_path / "model", verify=True, model=str(folder / "base"))
    expected = json.loads((folder / "expected.json").read_text())
    assert zoo.generate_alone(zoo.load(tmp_path / "model"), expected["prompt"], 8) == expected["reply"]


@pytest.mark.parametrize("name", STUDIES)
def test_it_opens_and_extends_with_its_files_unchanged(command, folder, name):
    shutil.rmtree(folder / name / "model", ignore_errors=True)
    stored, files = Result.read(folder / name), snapshot(folder / name / "study")
    assert stored.format_version == 1
    assert f"Selected trial {stored.selected.number}" in command("status", folder / name)[1]
    assert command("report", folder / name)[0] == 0
    extended = run_study(folder / STUDIES[name], study__trials=12)
    assert (extended.trials[: len(stored.trials)], len(extended.trials)) == (stored.trials, 12)
    assert (extended.baseline, extended.decoding.greedy, extended.format_version) == (stored.baseline, True, 2)
    assert extended.selected.verification is not None
    assert files.items() <= snapshot(folder / name / "study").items()
    assert (name == "guarded") == any("not held out" in note for note in extended.notes)


def test_its_trials_score_as_they_did(folder):
    from deburr.pipeline.saved import SavedStudy

    study = SavedStudy.read(folder / "guarded")
    model, trial = study.model(str(folder / "base")), study.result.selected
    scores = full_scores(study, model, trial)
    assert (scores.rate, scores.keep, scores.kl) == (trial.rate, trial.keep, pytest.approx(trial.kl, rel=1e-3))


def test_one_that_was_killed_in_the_fit_goes_on(folder):
    for name in ("study.db", "result.json", "study/fit.safetensors", "study/holdout-3.json"):
        (folder / "out" / name).unlink()
    stored = Result.read(zoo.ROOT / "tests" / "fixtures" / "format-1" / "out").trials[0]
    assert run_study(folder / "study.toml", study__trials=1).selected.kl == pytest.approx(stored.kl, rel=1e-3)


@pytest.mark.parametrize(
    ("file", "named"),
    [("target.jsonl", "target"), ("neutral.txt", "neutral.fit"), ("keep.txt", "keep"), ("scorers.py", "scorer")],
)
def test_its_inputs_are_still_checked(folder, file, named):
    shutil.rmtree(folder / "guarded" / "model")
    (folder / file).write_text((folder / file).read_text().replace("?", "!").replace("My", "A").replace("sum", "max"))
    with pytest.raises(InputError, match=f"changed: .*{named}"):
        run_study(folder / "guarded.toml")


def test_its_export_is_replaced_only_if_untouched(folder, old_export):
    card = (old_export / "README.md").read_text()
    (old_export / "README.md").write_text(card + "My notes.")
    with pytest.raises(InputError, match="README.md is in the way"):
        run_study(folder / "guarded.toml")
    (old_export / "README.md").write_text(card)
    (folder / "guarded" / "report.html").write_text("<!doctype html>\n<title>deburr: base</title>")
    before = load(weights(old_export.parent))
    run_study(folder / "guarded.toml")
    # A study of format 1 did not store the norms that it preserved, and their last bit depends on torch's build.
    torch.testing.assert_close(load(weights(old_export.parent)), before, rtol=3e-7, atol=0)
    assert not (old_export / ".env").exists()
    assert (folder / "guarded" / "report.kept-1.html").exists()
