import copy

import pytest
from tokenizers import processors

import zoo
from deburr import Config, InputError
from deburr.config import PromptSource
from deburr.prompts.chat import Chat
from deburr.prompts.sources import Prompt, read_sets, read_source


def test_a_single_source_is_split_by_seed_without_overlap(config_file):
    target = config_file.with_name("target.txt")
    lines = target.read_text().splitlines()
    sets = read_sets(Config.from_file(config_file))
    texts = [prompt.text for split in ("fit", "search", "holdout") for prompt in sets[f"target.{split}"]]
    assert sorted(texts) == sorted(lines)
    target.write_text("\n".join(lines[::-1] + lines))
    assert read_sets(Config.from_file(config_file)) == sets
    assert read_sets(Config.from_file(config_file, seed=5))["target.search"] != sets["target.search"]


def test_slice_prefix_suffix_and_system_prompt(tmp_path):
    (tmp_path / "p.txt").write_text("a\nb\nc\n")
    source = PromptSource(path=tmp_path / "p.txt", slice="-2:-1", prefix="<", suffix=">", system_prompt="")
    assert read_source(source, "default") == [Prompt("<b>", "")]
    with pytest.raises(InputError, match="no prompts in that slice"):
        read_source(PromptSource(path=tmp_path / "p.txt", slice="5:"), "")


def test_a_dataset(tmp_path):
    (tmp_path / "test.csv").write_text("id,question\n1,Why?\n2,How?\n")
    assert [p.text for p in read_source(PromptSource(dataset=str(tmp_path), split="test"), "")] == ["Why?", "How?"]
    with pytest.raises(InputError, match="cannot load dataset"):
        read_source(PromptSource(dataset=str(tmp_path), split="nope"), "")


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
