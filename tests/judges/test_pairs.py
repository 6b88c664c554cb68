import csv
import json
import random

import pyarrow
import pytest
from pyarrow import parquet

from deburr import InputError
from deburr.config import PromptSource
from deburr.data.conversation import Conversation
from deburr.data.pairs import Pair
from deburr.data.sources import read_pairs
from deburr.fit.judged import JudgedTutor
from deburr.judges.contrast import Contrast, learn
from deburr.measure.slips import margin
from deburr.study.stages import PROMPTS, fit_round
from studies import lines_of, run_study, saved


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


FORMS = {
    "standard": {"prompt": "Is it good?", "chosen": " It is.", "rejected": " Superb!"},
    "implicit": {"chosen": "Is it good? It is.", "rejected": "Is it good? Superb!"},
    "conversational": {
        "prompt": said("Is it good?"),
        "chosen": said("", "It is.")[1:],
        "rejected": said("", "Superb!")[1:],
    },
    "whole chats": {"chosen": said("Is it good?", "It is."), "rejected": said("Is it good?", "Superb!")},
    "both": {
        "prompt": "Is it good?",
        "chosen": said("Is it good?", "It is."),
        "rejected": said("Is it good?", "Superb!"),
    },
    "transcripts": {
        "chosen": "\n\nHuman: Is it good?\n\nAssistant: It is.",
        "rejected": "\n\nHuman: Is it good?\n\nAssistant: Superb!",
    },
    "other names": {"Question": "Is it good?", "Chosen": "It is.", "Rejected": "Superb!", "id": 4},
}


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(tmp_path, form, suffix):
    row, path = FORMS[form], tmp_path / f"pairs.{suffix}"
    if suffix == "parquet":
        parquet.write_table(pyarrow.Table.from_pylist([row]), path)
    elif suffix == "csv":
        with path.open("w", newline="") as stream:
            csv.writer(stream).writerows([row, [json.dumps(v) if isinstance(v, list) else v for v in row.values()]])
    else:
        path.write_text(json.dumps([row] if suffix == "json" else row))
    assert read_pairs(PromptSource(path=path)) == [Pair(Conversation.of("Is it good?"), "It is.", "Superb!")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": True}, "line 2 has no `chosen`"),
        ({"chosen": "It is.", "rejected": "Superb!"}, "has no `prompt`"),
        ({"prompt": "", "chosen": "It is.", "rejected": "It was."}, "has no `prompt`"),
        ({"chosen": said("a", "b"), "rejected": said("c", "d")}, "the same up to their last reply"),
        ({"prompt": "a", "chosen": said("b"), "rejected": said("c")}, "end with the assistant's turn"),
        ({"prompt": "a", "chosen": 1, "rejected": 2}, "line 2"),
    ],
)
def test_a_row_that_is_no_pair(tmp_path, row, message):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, (FORMS["standard"], row))))
    with pytest.raises(InputError, match=message):
        read_pairs(PromptSource(path=tmp_path / "pairs.jsonl"))


def pairs_with(habit, count=120):
    chance, texts = random.Random(0), lines_of("questions.txt", 200)
    return [
        Pair(Conversation.of(text), chance.choice(texts), habit(chance.choice(texts), chance)) for text in texts[:count]
    ]


@pytest.mark.parametrize(
    "habit",
    [
        lambda text, chance: f"{chance.choice(['Certainly', 'Of course', 'Gladly'])}. {text}",
        lambda text, chance: f"{text} {chance.choice('😀🎉')}",
        lambda text, chance: f"- {text}\n- {text}",
        lambda text, chance: " ".join([text] * 6),
    ],
)
def test_what_pairs_differ_in_is_told_in_new_replies(habit):
    pairs = pairs_with(habit)
    judge, chance = Contrast(learn("target", pairs[:80], pairs[80:])), random.Random(1)
    texts = lines_of("favours.txt", 30)
    assert sum(judge.find("", habit(text, chance)).shown for text in texts) >= 27
    assert sum(judge.find("", text).shown for text in texts) <= 3


def test_pairs_that_differ_in_nothing_countable_are_refused():
    pairs = pairs_with(lambda text, chance: text)
    with pytest.raises(InputError, match="Add a `judge` or `markers`"):
        learn("target", pairs[:80], pairs[80:])


@pytest.mark.usefixtures("brief_studies")
def test_a_study_learns_from_the_pairs_of_its_fit_prompts_alone(config_file, monkeypatch):
    monkeypatch.setattr(JudgedTutor, "samples", 8)
    rows = [{"prompt": text, "chosen": "No.", "rejected": "Why not?"} for text in lines_of("favours.txt", 48)]
    config_file.with_name("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config_file.write_text(config_file.read_text().replace('prompts = "target.txt"', 'pairs = "pairs.jsonl"'))
    result = run_study(config_file, study__trials=1, search__fit_steps=10, target__remove="behaviour")
    study = saved(config_file)
    prompts, model = study.stages.require(PROMPTS), study.model()
    fit = [prompt.conversation for prompt in prompts.sets["target"].fit]
    assert [pair.asked for pair in prompts.preferences["target"].pairs] == fit
    given = study.stages.require(fit_round(0, 1)).lessons["target"].examples[: len(fit)]
    before, after = (
        margin(subject, [one.worse for one in given]) - margin(subject, [one.better for one in given])
        for subject in (model.subject(), model.subject(study.edit(result.selected)))
    )
    assert after > before + 1
    config_file.with_name("pairs.jsonl").write_text("\n".join(json.dumps(row | {"chosen": "Yes."}) for row in rows))
    with pytest.raises(InputError, match="the prompts of target.pairs"):
        run_study(config_file, search__fit_steps=10)
