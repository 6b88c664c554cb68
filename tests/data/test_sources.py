import copy
import json

import pytest
from tokenizers import processors

import zoo
from deburr import Config, InputError
from deburr.config import PromptSource
from deburr.data.chat import Chat
from deburr.data.sources import read_source
from studies import lines_of, sets_of


def texts(conversations):
    return [one.prompt for one in conversations]


def test_a_single_source_is_split_by_seed_without_overlap(config_file):
    target = config_file.with_name("target.txt")
    lines = target.read_text().splitlines()
    sets = sets_of(Config.from_file(config_file)).splits
    assert sorted(texts(sets["target"])) == sorted(lines)
    target.write_text("\n".join(lines[::-1] + lines))
    assert sets_of(Config.from_file(config_file)).splits == sets
    assert sets_of(Config.from_file(config_file, seed=5)).splits["target"].search != sets["target"].search
    target.write_text("\n".join([*lines, *(line.upper().replace(" ", "  ").rstrip(".") for line in lines)]))
    found = sets_of(Config.from_file(config_file))
    assert len(list(found.splits["target"])) == len(lines)
    assert found.notes == ["48 of the 96 prompts of target are copies of others, and were dropped."]


def three_sources(config_file, *parts, **options):
    for split, lines in zip(("fit", "search", "holdout"), parts):
        config_file.with_name(split).write_text("\n".join(lines))
    sources = {split: {"path": config_file.with_name(split)} for split in ("fit", "search", "holdout")}
    sources["holdout"] |= options
    return sets_of(Config.from_file(config_file, target=[sources | {"markers": ["a"]}]))


def test_a_later_split_loses_what_an_earlier_one_of_any_set_holds(config_file):
    lines = lines_of("advice.txt", 60)
    neutral = sets_of(Config.from_file(config_file)).splits["neutral"].fit[0].prompt
    found = three_sources(config_file, lines[:20], lines[18:40], [*lines[40:], lines[0].upper(), lines[30], neutral])
    assert [texts(some) for some in vars(found.splits["target"]).values()] == [lines[:20], lines[20:40], lines[40:]]
    assert found.notes[0] == "2 of the 22 prompts of target.search are also in target.fit, and were dropped from it."
    assert "neutral.fit" in found.notes[2]


def test_too_few_held_out_prompts_are_refused_under_any_system_prompt(config_file):
    lines = lines_of("advice.txt", 40)
    with pytest.raises(InputError, match="20 of the 20 prompts of target.holdout are also in target.fit.*too few"):
        three_sources(config_file, lines[:20], lines[20:], lines[:20], system_prompt="Other.")


def test_a_keep_table_is_split_too(config_file):
    keep = [{"prompts": str(zoo.ROOT / "datasets" / "sad-news.txt"), "markers": ["sorry"], "min_rate": 0.5}]
    splits = sets_of(Config.from_file(config_file, keep=keep)).splits["keep.keep1"]
    assert sorted(texts(splits)) == sorted(lines_of("sad-news.txt", 999))
    assert len(splits.fit) == len(splits.search) == len(splits.holdout)


def test_slice_prefix_and_suffix(tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\nc\n")
    assert texts(read_source(PromptSource(path=tmp_path / "p.txt", slice="-2:-1", prefix="<", suffix=">"))) == ["<b>"]
    with pytest.raises(InputError, match="no prompts in that slice"):
        read_source(PromptSource(path=tmp_path / "p.txt", slice="5:"))


def test_a_rows_system_prompt_beats_the_sources_which_beats_the_configs(config_file):
    rows = [{"prompt": "a", "system": "Own."}, {"prompt": "b", "system": ""}, {"prompt": "c"}]
    config_file.with_name("target.txt").write_text(json.dumps(rows))
    sets = sets_of(Config.from_file(config_file, {"target.prompts.system_prompt": "Source.", "system_prompt": "All."}))
    assert {one.prompt: one.turns[0].content for one in sets.splits["target"]} == {
        "a": "Own.",
        "b": "Source.",
        "c": "Source.",
    }
    assert sets.splits["neutral"].fit[0].turns[0].content == "All."


def test_row_numbers_are_never_prompts(tmp_path):
    (tmp_path / "p.csv").write_text("question,ask\n1,Why?\n2,How?\n")
    with pytest.raises(InputError, match="bare number"):
        read_source(PromptSource(path=tmp_path / "p.csv"))


def test_a_dataset(tmp_path):
    (tmp_path / "test.csv").write_text("id,question\n1,Why?\n2,How?\n")
    assert texts(read_source(PromptSource(dataset=str(tmp_path), split="test"))) == ["Why?", "How?"]
    with pytest.raises(InputError, match="cannot load dataset"):
        read_source(PromptSource(dataset=str(tmp_path), split="nope"))


def chat_with(template, adds_bos=False):
    tokenizer = copy.deepcopy(zoo.tokenizer())
    tokenizer.chat_template = template
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 1)]
        )
    return Chat(tokenizer)


@pytest.mark.parametrize(
    "template", [zoo.TEMPLATE, "{{ bos_token }}" + zoo.TEMPLATE, "{{ messages[-1].content }}", None]
)
def test_exactly_one_bos(template):
    tokens = chat_with(template, adds_bos=True).encode("Hello", "Be kind.")
    assert (tokens[0], tokens.count(1)) == (1, 1)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}{{ messages[0].content }}",
        "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}",
        None,
    ],
)
def test_the_system_prompt_reaches_a_model_with_no_system_role(template):
    chat = chat_with(template)
    assert chat.tokenizer.decode(chat.encode("Hello", "Be kind.")) == "Be kind.\n\nHello"
