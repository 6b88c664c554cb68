import json
import sqlite3

import pytest
import torch
import transformers

import zoo
from deburr import Config, InputError
from deburr.habits.finding import Finding
from deburr.habits.locating import located
from deburr.judges import judges_of
from deburr.judges.judge import JudgeFailed, asking
from studies import lines_of, run_study, saved

JUDGE = """
from pathlib import Path

def ing(prompt, reply):
    with Path(__file__).with_name("calls.log").open("a") as log:
        print(repr((prompt, reply)), file=log)
    return "ing" in reply or "er" in reply
"""


def judged(config_file, judge, code=JUDGE):
    config_file.with_name("judges.py").write_text(code)
    lines = [f"judge = {judge}" if line.startswith("markers") else line for line in config_file.read_text().split("\n")]
    config_file.write_text("\n".join(lines))
    return config_file


def judge_of(config_file, *args):
    return judges_of(Config.from_file(judged(config_file, *args)))["target"]


def spans_by(judge, *replies):
    found = located(lambda asked: [Finding(float(judge(reply))) for _, reply in asked], [("", one) for one in replies])
    return [[reply[start:end] for start, end in one.spans] for reply, one in zip(replies, found)]


def test_where_a_judged_habit_is():
    replies = (
        "How clever, but it leaks. Fix it.",
        "It leaks. You are so clever! Fix it.",
        "Fix it now. Clever!",
        "Fix it.",
    )
    expected = [["How clever"], ["You are so clever!"], ["Clever!"], []]
    assert spans_by(lambda reply: "clever" in reply.lower(), *replies) == expected
    assert spans_by(lambda reply: len(reply.split()) > 4, "A b. C d. E f. G h i", "A b c d e f") == [["E f. G h i"], []]


def test_ending_a_reply_early_is_no_cure_where_passing_ones_are_long():
    gloomy, fine = "Well. It is grim. All is grim. So very grim.", "It is fine. All is fine. So very fine, in truth."
    assert spans_by(lambda reply: "grim" in reply, gloomy, fine) == [[], []]


@pytest.mark.usefixtures("brief_studies")
def test_a_study_by_a_function_asks_once_and_stores_no_way_to_run_it(config_file, command, monkeypatch):
    monkeypatch.setattr("deburr.fit.judged.JudgedTutor.samples", 32)
    file, output = judged(config_file, '"judges.py:ing"'), config_file.with_name("out")
    result = run_study(file, study__trials=3)
    assert result.selected.holdout.verdict and result.selected.verification and result.baseline.marker_rate > 0.2
    calls = file.with_name("calls.log").read_text().splitlines()
    with sqlite3.connect(output / "study" / "judged.db") as database:
        assert len(calls) == len(set(calls)) <= database.execute("SELECT count(*) FROM scores").fetchone()[0]
    assert "judge function: ing" in (output / "model" / "README.md").read_text()
    assert "judges.py" not in "".join(path.read_text() for path in output.rglob("*.json"))

    other = next(trial.number for trial in result.trials if trial.number != result.selected.number)
    code, _, errors = command("compare", output, "--trial", other)
    assert code == 2 and "--config" in errors
    assert command("compare", output, "--trial", other, "--config", file)[0] == 0
    assert command("export", output, "--to", file.with_name("plain"))[0] == 0
    run_study(file, study__trials=4)
    calls = file.with_name("calls.log").read_text().splitlines()
    assert len(calls) == len(set(calls)) and len(saved(file).result.trials) == 4

    file.with_name("judges.py").write_text(JUDGE.replace('"er"', '"or"'))
    with pytest.raises(InputError, match="target.judge.digest"):
        run_study(file)


@pytest.mark.usefixtures("brief_studies")
def test_a_judge_that_passes_nothing_gives_nothing_to_learn_from(config_file):
    with pytest.raises(InputError, match="tells no better reply from a worse one"):
        run_study(judged(config_file, '"judges.py:f"', "def f(prompt, reply): return True"))


@pytest.mark.parametrize(
    ("body", "message"),
    [("None", "must return a bool"), ("41", "not 41"), ("float('nan')", "not nan"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_function_that_gives_no_answer(config_file, body, message):
    with pytest.raises(InputError, match=message):
        judge_of(config_file, '"judges.py:f"', f"def f(prompt, reply): return {body}").find("a", "b")


@pytest.mark.parametrize(
    ("judge", "message"),
    [
        ('{ model = "m" }', "`model` and `label`"),
        ('{ model = "m", label = "a", retries = 1 }', "`retries` goes with `url`"),
        ('{ url = "http://me:hunter2@127.0.0.1/v1", model = "m", question = "q" }', "no password"),
        ('{ url = "127.0.0.1:8080", model = "m", question = "q" }', "must start with http"),
        ('"judges.py:missing"', "cannot load judge"),
    ],
)
def test_a_judge_that_is_wrongly_given(config_file, judge, message):
    with pytest.raises(InputError, match=message) as caught:
        judge_of(config_file, judge)
    assert "hunter2" not in str(caught.value)


def test_a_classifier_scores_as_transformers_does_one_by_one(config_file, tmp_path):
    words, folder = zoo.tokenizer(), tmp_path / "classifier"
    shape = {"vocab_size": len(words), "id2label": {0: "KIND", 1: "RUDE"}, "max_position_embeddings": 42}
    torch.manual_seed(0)
    config = transformers.BertConfig(**zoo.MHA | shape, initializer_range=0.2)
    model = transformers.BertForSequenceClassification(config).eval()
    model.save_pretrained(folder), words.save_pretrained(folder)

    def alone(tokens):
        return float(model(torch.tensor([tokens])).logits.softmax(-1)[0, 1].detach())

    replies, long = lines_of("questions.txt", 40), words.encode(" ".join(lines_of("favours.txt", 8)))
    judge = judge_of(config_file, '{ model = "classifier", label = "rude" }')
    expected = [alone(words.encode(reply)) for reply in replies]
    assert [one.score for one in judge.find_all([("", reply) for reply in replies])] == pytest.approx(
        expected, abs=1e-4
    )
    highest = max(alone(long[start : start + 40]) for start in range(0, len(long), 40))
    assert judge.find("", words.decode(long)).score == pytest.approx(highest, abs=1e-4) and len(long) > 40
    config_file.write_text(config_file.read_text().replace("rude", "cross"))
    with pytest.raises(InputError, match="its labels are KIND, RUDE"):
        judges_of(Config.from_file(config_file))


def test_a_chat_model_gives_the_odds_of_yes(config_file, tiny, monkeypatch):
    judge = judge_of(config_file, f'{{ model = {json.dumps(str(tiny("llama")))}, question = "Is it rude?" }}')
    monkeypatch.setattr("deburr.judges.local._ANSWERED", 0.9)
    with pytest.raises(JudgeFailed, match="does not answer with Yes or No"):
        judge.find("Hi", "Go away")
    monkeypatch.setattr("deburr.judges.local._ANSWERED", 0)
    words, chat = zoo.tokenizer(), [{"role": "user", "content": asking("Is it rude?", ("Hi", "Go away"))}]
    inputs = words.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    shares = zoo.load(tiny("llama"))(**inputs).logits[0, -1].softmax(-1).detach()
    yes, no = (
        {words.encode(space + form)[0] for space in ("", " ") for form in forms}
        for forms in (("yes", "Yes", "YES"), ("no", "No", "NO"))
    )
    expected = shares[list(yes - no)].sum() / shares[list(yes ^ no)].sum()
    assert judge.find("Hi", "Go away").score == pytest.approx(float(expected), abs=1e-3)
