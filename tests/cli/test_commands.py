import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import zoo
from deburr import Config, Engine
from deburr.cli.terminal import inert
from studies import COMMAND, cli, lines_of


def test_help_config_errors_and_status_load_no_torch(finished, config_file):
    for arguments, code in (
        (["--help"], 0),
        (["run", config_file, "--sede", "1"], 2),
        (["status", finished[0].with_name("out")], 0),
    ):
        done = cli(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert done.returncode == code
        assert "argparse" in imported and not imported & {"torch", "transformers", "optuna", "numba"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--study.trails", "3"], "did you mean study.trials"),
        (["--study.trials"], "needs a value"),
        (["--target.prompts", "absent.txt"], "absent.txt does not exist"),
        (["--target.prompts", "empty.txt"], "empty.txt has no prompts"),
        (["--target.prompts", "long.txt"], "long.txt, line 2: the prompt is too long"),
        (["--model", "./absent"], "does not exist"),
        (["--model", "not a name"], "not found on the Hugging Face Hub"),
        (["--model", "gguf"], "GGUF cannot be edited"),
        (["--model", "pickled"], "loads no pickles"),
        (["--model", "custom"], "trust_remote_code"),
        (["--output", "empty.txt/out"], "cannot write to"),
        (["--output", "taken"], "deburr did not write it"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(
    command, config_file, tiny, tmp_path, monkeypatch, flags, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny("llama"), "custom")
    files = {
        "empty.txt": " \n",
        "long.txt": "a\n" + "word " * 600 + "\nb",
        "gguf/model.gguf": "",
        "pickled/pytorch_model.bin": "",
        "taken/model/mine.txt": "",
        "custom/config.json": '{"model_type": "odd", "auto_map": {"AutoConfig": "code.Config"}}',
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(content)
    code, out, error = command("run", config_file, *flags)
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert not (tmp_path / "out").exists()


def test_status(command, finished, tmp_path):
    output = finished[0].with_name("out")
    assert json.loads(command("status", output, "--json")[1]) == json.loads((output / "result.json").read_text())
    assert f"trial {finished[1].selected.number} " in command("status", output)[1]
    assert command("status", tmp_path)[0] == 2
    assert command("export", output, "--to", tmp_path / "x", "--trial", 99)[::2] == (
        2,
        "error: the study has no finished trial 99\n",
    )


def test_check_stores_nothing(command, config_file, finished):
    code, out, _ = command("check", config_file)
    assert code == 0
    assert all(
        text in out
        for text in ("target.fit", "<|user|>", "layers.3.mlp.down_proj.weight", f"{finished[1].baseline.rate:.0%}")
    )
    assert not config_file.with_name("out").exists()


def test_compare_gives_what_evaluate_does_for_each_trial(command, copy, tmp_path):
    output = copy.with_name("out")
    found = json.loads(command("compare", output, "--trial", 1, "--trial", 0, "--json")[1])["trials"]
    command("export", output, "--to", tmp_path / "first", "--trial", 0)
    alone = json.loads(command("evaluate", copy, "--candidate", tmp_path / "first", "--json")[1])
    assert [one["number"] for one in found] == [1, 0] and found[0]["kl"] != found[1]["kl"]
    assert (found[1]["rate"], found[1]["kl"]) == (alone["rate"], pytest.approx(alone["kl"], abs=1e-6))
    assert (found[1]["changes"], found[1]["examples"]) == (alone["changes"], alone["examples"])
    printed = command("compare", output, "--trial", 1, "--trial", 0)[1]
    assert all(
        text in printed for text in ("trial 1", "trial 0", "verdict", "reply length", alone["examples"][0]["prompt"])
    )
    assert command("compare", output, "--trial", 99)[0] == 2


def test_export_at_a_share_of_the_strength(command, finished, tiny, tmp_path):
    output, name = finished[0].with_name("out"), "model.layers.3.mlp.down_proj.weight"
    assert command("export", output, "--to", tmp_path / "half", "--scale", 0.5, "--verify")[0] == 0
    command("rebuild", tmp_path / "half/deburr.json", "--to", tmp_path / "again", "--model", tiny("llama"))
    folders = tiny("llama"), output / "model", tmp_path / "half", tmp_path / "again"
    base, whole, half, again = (load_file(folder / "model.safetensors")[name] for folder in folders)
    torch.testing.assert_close(half, (base + whole) / 2)
    card = (tmp_path / "half/README.md").read_text()
    assert torch.equal(half, again) and "0.5 times its strength" in card and "Verdict:" not in card
    assert {command("export", output, "--to", tmp_path / "x", "--scale", bad)[0] for bad in ("nan", "-1", "50")} == {2}


def test_evaluate_agrees_with_the_study(command, finished, tiny):
    file, result = finished
    scores = json.loads(command("evaluate", file, "--candidate", file.with_name("out") / "model", "--json")[1])
    assert (scores["rate"], scores["kl"]) == (
        result.selected.holdout.rate,
        pytest.approx(result.selected.holdout.kl, abs=1e-6),
    )
    same = json.loads(command("evaluate", file, "--candidate", tiny("llama"), "--json")[1])
    assert (same["kl"], same["rate"]) == (0, same["baseline_rate"])


@pytest.mark.parametrize(
    ("flags", "how"),
    [
        ([], {"temperature": 0.7, "top_p": 0.95, "top_k": 50}),
        (["--temperature", 0], {}),
        (["--top-k", 3, "--seed", 5], {"temperature": 0.7, "top_p": 0.95, "top_k": 3, "seed": 5}),
    ],
)
def test_chat_answers_as_the_export_and_as_the_original(command, finished, tiny, monkeypatch, flags, how):
    output = finished[0].with_name("out")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello there\n/original\n"))
    edited, original = (
        Engine.load(model).generate(["Hello there"], 9, **how)[0].text for model in (output / "model", tiny("llama"))
    )
    assert command("chat", output, "--max-new-tokens", 9, *flags)[1] == inert(f"{edited}\noriginal: {original}\n")


def test_generate_prints_json_lines_in_order(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("deburr.cli.generation._WINDOW", 4)
    prompts = [*lines_of("questions.txt", 9), "\x1b[2Jclear \x9b"]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    out = command(
        "generate", tiny("llama"), tmp_path / "p.txt", "--beams", 2, "--max-new-tokens", 5, "--batch-size", 3
    )[1]
    rows, expected = list(map(json.loads, out.splitlines())), Engine.load(tiny("llama")).generate(prompts, 5, beams=2)
    assert [(row["prompt"], row["text"]) for row in rows] == [(p, reply.text) for p, reply in zip(prompts, expected)]
    assert out.isascii() and "\x1b" not in out


def test_generate_samples_conversations_the_same_across_windows(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("deburr.cli.generation._WINDOW", 2)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (tmp_path / "p.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 5)
    flags = "--temperature", 0.9, "--top-p", 0.9, "--top-k", 30, "--seed", 4, "--max-new-tokens", 6
    rows = list(map(json.loads, command("generate", tiny("llama"), tmp_path / "p.jsonl", *flags)[1].splitlines()))
    expected = Engine.load(tiny("llama")).generate([chat] * 5, 6, temperature=0.9, top_p=0.9, top_k=30, seed=4)
    assert [row["tokens"] for row in rows] == [reply.tokens for reply in expected]
    assert len({row["text"] for row in rows}) == 5


def test_check_shows_each_markers_count_and_a_match(command, config_file):
    out = command("check", config_file, "--target.markers", '["re:er", "xyzzy"]')[1]
    assert re.search(r"re:er +[1-9]\d* +.*\[er\]", out) and re.search(r"xyzzy +0 +never matched", out)


def test_bench_reports_a_size_that_does_not_fit_as_a_row(command, tiny):
    code, out, _ = command("bench", tiny("llama"), "--batch-size", 3, 10**9, 300, "--max-new-tokens", 2)
    rows = [line.split() for line in out.splitlines()[1:]]
    assert (code, rows[1]) == (0, ["1000000000", "does", "not", "fit", "in", "memory"])
    assert all(float(cell) > 0 for cell in rows[0] + rows[2])


def test_init_writes_a_recipe_that_loads_and_overwrites_nothing(command, tmp_path):
    assert command("init", "quickstart", "--to", tmp_path)[0] == 0
    source = Config.from_file(tmp_path / "quickstart.toml").target.prompts.path
    assert source == tmp_path / "datasets" / "favours.txt"
    assert source.read_bytes() == (zoo.ROOT / "datasets" / "favours.txt").read_bytes()
    source.write_text("mine")
    assert command("init", "quickstart", "--to", tmp_path)[0] == 2
    assert source.read_text() == "mine"


def test_a_terminal_gets_the_live_display(config_file):
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [*COMMAND, "run", config_file], stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with open(ours, "rb", 0) as screen, pytest.raises(OSError):  # reading ends when the process closes the terminal
        while chunk := screen.read(4096):
            shown += chunk
        raise OSError
    assert process.wait() == 0
    assert all(label in shown for label in (b"phase", b"best so far", b"batch size", b"time left", b"of 12"))
    assert b"leaked" not in shown  # as Triton says at exit, if its objects were never collected
