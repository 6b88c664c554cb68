"""deburr replaces only bytes that it wrote, and an export holds only what loading needs."""

import json
import os
import shutil
import subprocess

import optuna
import pytest

import zoo
from deburr import InputError
from deburr.pipeline.exporting import export, rebuild
from studies import run_study, snapshot, weights, write_study


@pytest.fixture
def output(copy):
    return copy.with_name("out")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", '{"accuracy": 0.9}'),
        ("result.json", "not json"),
        ("report.html", "<p>mine</p>"),
        ("study/notes.txt", "mine"),
        ("study", "mine"),
        ("study.db", "mine"),
        ("model/config.json", "{}"),
    ],
)
def test_someones_file_in_the_output_is_refused_first(command, config_file, tmp_path, name, content):
    (tmp_path / "out" / name).parent.mkdir(parents=True)
    (tmp_path / "out" / name).write_text(content)
    before = snapshot(tmp_path)
    for verb in ("run", "check"):
        code, _, error = command(verb, config_file)
        assert code == 2 and name.partition("/")[0] in error and "Loading" not in error
    assert snapshot(tmp_path) == before


def test_another_studys_result_and_database_are_refused(finished, config_file, tmp_path):
    (tmp_path / "out").mkdir()
    optuna.create_study(storage=f"sqlite:///{tmp_path}/out/study.db")
    with pytest.raises(InputError, match="study.db is in the way"):
        run_study(config_file)
    shutil.copy(finished[0].with_name("out") / "result.json", tmp_path / "out")
    with pytest.raises(InputError, match="result.json is in the way"):
        run_study(config_file)


@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "result.json",
        *(f"model/{name}" for name in ("README.md", "generation_config.json", "deburr.json")),
    ],
)
def test_a_file_of_ours_that_was_edited_stays(command, copy, output, name):
    (output / name).write_bytes((output / name).read_bytes() + b" ")
    before = snapshot(output / "model"), (output / name).read_bytes()
    again = ("export", output, "--to", output / "model") if "/" in name else ("report", output)
    for arguments in (("run", copy, "--study.trials", 13), *([] if name == "result.json" else [again])):
        code, _, error = command(*arguments)
        assert code == 2 and f"{name} is in the way" in error
    assert (snapshot(output / "model"), (output / name).read_bytes()) == before


def test_truncated_weights_are_noticed_and_missing_ones_written_again(command, copy, output):
    whole = weights(output)
    (output / "model" / "model.safetensors").write_bytes(whole[:-100])
    code, out, error = command("run", copy)
    assert (code, out) == (2, "") and "model.safetensors is in the way" in error
    (output / "model" / "model.safetensors").unlink()
    assert command("run", copy)[0] == 0
    assert weights(output) == whole


def test_a_git_repository_stays_intact(output, tmp_path):
    folder = tmp_path / "repository"
    subprocess.run(["git", "init", "-q", folder], check=True)
    before, place = snapshot(folder / ".git"), folder.stat().st_ino
    export(output, folder, trial=2)
    (folder / "empty").mkdir()
    export(output, folder, trial=0, format="lora")
    assert (snapshot(folder / ".git"), folder.stat().st_ino) == (before, place)
    expected = {".git", "empty", "README.md", "deburr.json", "adapter_config.json", "adapter_model.safetensors"}
    assert set(os.listdir(folder)) == expected
    (folder / "config.json").write_text("mine")
    before = snapshot(folder)
    with pytest.raises(InputError, match="config.json is in the way"):
        export(output, folder)
    assert snapshot(folder) == before


def test_rebuild_spares_a_project_folder(output, tiny, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(output / "model" / "deburr.json", project)
    (project / "README.md").write_text("mine")
    before = snapshot(project)
    with pytest.raises(InputError, match="README.md is in the way"):
        rebuild(project / "deburr.json", project, str(tiny("llama")))
    assert snapshot(project) == before
    (project / "README.md").unlink()
    rebuild(project / "deburr.json", project, str(tiny("llama")))
    assert snapshot(project) == snapshot(output / "model")


@pytest.mark.usefixtures("brief_studies")
def test_another_studys_export_stays(output, config_file, tiny, tmp_path):
    run_study(config_file, seed=1, study__trials=1)
    theirs = tmp_path / "out" / "model"
    before = snapshot(theirs)
    for write in (
        lambda: export(output, theirs),
        lambda: rebuild(output / "model/deburr.json", theirs, str(tiny("llama"))),
    ):
        with pytest.raises(InputError, match="another study"):
            write()
    assert snapshot(theirs) == before


def test_a_manifest_cannot_name_files_outside_its_folder(output):
    file = output / "model" / "deburr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"checksums": {"../result.json": "0"}}))
    with pytest.raises(InputError, match="damaged"):
        export(output, output / "model")


@pytest.mark.parametrize("survived", range(0, 14, 2))
def test_an_export_cut_short_while_it_takes_its_place_is_mended_by_the_next(output, monkeypatch, survived):
    export(output, output.with_name("expected"), trial=2)
    steps = iter(range(survived))

    def failing(action):
        def step(*paths, **options):
            if os.path.dirname(paths[-1]) == str(output / "model") and ".deburr-" not in str(paths[-1]):
                next(steps)
            return action(*paths, **options)

        return step

    with monkeypatch.context() as patch, pytest.raises((StopIteration, RuntimeError)):
        patch.setattr(os, "replace", failing(os.replace))
        patch.setattr(os, "unlink", failing(os.unlink))
        export(output, output / "model", trial=2)
    export(output, output / "model", trial=2)
    assert snapshot(output / "model") == snapshot(output.with_name("expected"))


@pytest.mark.usefixtures("brief_studies")
def test_an_export_holds_what_loading_needs_and_licences(tiny, tmp_path, caplog):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"auto_map": {"AutoProcessor": "own.Processor"}}))
    needed = {"own.py": "from .helper import x", "helper.py": "", "LICENSE": "", "NOTICE.txt": "", "USE_POLICY.md": ""}
    private = [
        ".env",
        "prompts.jsonl",
        "train.py",
        "license_key.txt",
        "my_licence.pdf",
        "README.md",
        "wandb/a.json",
        "final/config.json",
    ]
    for name, content in (needed | dict.fromkeys(private, "hunter2")).items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(content)
    shutil.copy(base / "model.safetensors", base / "final")
    with caplog.at_level("INFO", "deburr"):
        run_study(write_study(tmp_path, base), study__trials=1)
    exported = snapshot(tmp_path / "out" / "model")
    assert set(map(str, exported)) == {*os.listdir(tiny("llama")), *needed, "README.md", "deburr.json"}
    assert not any(b"hunter2" in content for content in exported.values())
    assert ".env, README.md, final/, license_key.txt, my_licence.pdf, prompts.jsonl, train.py, wandb/" in caplog.text


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", "10000.0", "500.0"),
        ("chat_template.jinja", "{{ bos_token }}", ""),
        ("tokenizer_config.json", '"eos_token": "</s>"', '"eos_token": "<pad>"'),
    ],
)
def test_a_changed_base_model_is_refused_by_every_command(command, copy, output, tiny, tmp_path, name, old, new):
    base = shutil.copytree(tiny("llama"), tmp_path / "base")
    (base / name).write_text((base / name).read_text().replace(old, new))
    to = "--to", tmp_path / "x"
    for arguments in (
        ("run", copy),
        ("export", output, *to),
        ("rebuild", output / "model/deburr.json", *to),
        ("chat", output),
    ):
        code, _, error = command(*arguments, "--model", base)
        assert code == 2 and "the model's" in error
    assert not (tmp_path / "x").exists()


def test_init_spares_a_link_to_someones_file(command, tmp_path):
    (tmp_path / "lists.toml").symlink_to(zoo.ROOT / "absent")
    assert command("init", "lists", "--to", tmp_path)[0] == 2
    assert os.listdir(tmp_path) == ["lists.toml"]
