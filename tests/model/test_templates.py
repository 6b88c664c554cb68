"""Chat templates and thinking, as makers publish them."""

import datetime
import json
import shutil

import pytest

import zoo
from deburr import Engine, InputError
from deburr.data.chat import Style
from deburr.decoding import GREEDY
from deburr.edit.live import Subject
from deburr.habits.markers import Markers
from deburr.measure.answers import Answers
from deburr.measure.replies import Replies
from studies import CASES, run_study, saved, scripted, weights, write_study

QWEN3 = zoo.TEMPLATE.replace(
    "<|assistant|>{% endif %}",
    "<|assistant|>{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}",
)
CONVERSATION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture
def base(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "base")


def test_a_template_that_only_the_processor_has_is_read(base, tiny):
    (base / "chat_template.jinja").unlink()
    shutil.copy(CASES / "chat_template.json", base)
    assert Engine.load(base).encode([CONVERSATION]) == Engine.load(tiny("llama")).encode([CONVERSATION])


@pytest.mark.usefixtures("brief_studies")
def test_a_model_without_a_template_is_said_to_have_none(base, tmp_path, command):
    (base / "chat_template.jinja").unlink()
    file = write_study(tmp_path, base)
    assert "no chat template" in command("check", file)[1]
    assert any("no chat template" in note for note in run_study(file, study__trials=1).notes)
    assert "no chat template" in command("generate", base, tmp_path / "target.txt", "--max-new-tokens", 1)[2]


def test_a_template_that_takes_only_parts_gets_parts(base):
    shutil.copy(CASES / "parts_only.jinja", base / "chat_template.jinja")
    engine = Engine.load(base)
    rendered = engine.tokenizer.decode(engine.chat.encode(CONVERSATION))
    assert rendered == "<s><|system|>Be brief.<|user|>Why is the sky blue?<|assistant|>"


@pytest.mark.parametrize("content", ["", "{{ m.content if m.content | length < 20 }}"])
def test_a_template_that_drops_the_prompt_is_refused(base, tmp_path, content):
    (base / "chat_template.jinja").write_text(zoo.TEMPLATE.replace("{{ m.content }}", content))
    with pytest.raises(InputError, match="leaves the prompt out"):
        run_study(write_study(tmp_path, base))


@pytest.mark.usefixtures("brief_studies")
def test_a_study_that_is_resumed_on_another_day_keeps_its_date(base, tmp_path, monkeypatch):
    class Later(datetime.datetime):
        @classmethod
        def now(cls):
            return super().now() + datetime.timedelta(days=40)

        @classmethod
        def today(cls):
            return cls.now().date()

    shutil.copy(CASES / "dated.jinja", base / "chat_template.jinja")
    straight, paused = (write_study(tmp_path / name, base) for name in ("straight", "paused"))
    expected = run_study(straight, study__trials=3)
    run_study(paused, study__trials=1)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setattr("deburr.pipeline.inputs.date", Later)
    assert Later.now().strftime("%d %B") in Engine.load(base).decode(Engine.load(base).chat.encode("Hi"))
    assert run_study(paused, study__trials=3).trials == expected.trials
    assert weights(tmp_path / "paused/out") == weights(tmp_path / "straight/out")


@pytest.mark.usefixtures("brief_studies")
def test_thinking_is_skipped_in_the_template_s_own_way(base, tmp_path):
    (base / "chat_template.jinja").write_text(QWEN3)
    file, tokenizer = write_study(tmp_path, base), Engine.load(base).tokenizer
    run_study(file, study__trials=1)
    prompt = saved(file).task.neutral.fit[0]
    own = tokenizer.apply_chat_template(prompt.conversation.messages, add_generation_prompt=True, enable_thinking=False)
    assert prompt.tokens == own["input_ids"] and tokenizer.decode(prompt.tokens).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("case", json.loads((CASES / "thinking.json").read_text()))
@pytest.mark.parametrize("tags", [False, True])
def test_only_the_answer_is_scored(base, tmp_path, monkeypatch, case, tags):
    from deburr import Config
    from deburr.pipeline.inputs import Inputs

    template = zoo.TEMPLATE + "{{ " + json.dumps(case["prompt_ends"]) + " }}"
    (base / "chat_template.jinja").write_text(template)
    reply, keys = case["reply"], {"reply_prefix": "", "max_new_tokens": 80}
    if tags:  # the same, with tags that deburr cannot know
        reply = reply.replace("inner_", "my_").replace("BEGIN FINAL", "MY")
        keys["thinking_tags"] = ["", "[MY RESPONSE]"] if case["prompt_ends"] else ["<|my_prefix|>", "<|my_suffix|>"]
    inputs = Inputs.read(Config.from_file(write_study(tmp_path, base), keys))
    model = inputs.model()
    scripted(model.engine, monkeypatch, lambda *_: reply)
    prompts = inputs.prompts(model).sets["target"].search[:1]
    (outcome,) = Replies(model.engine, Markers(["sorry"]), GREEDY).draw(Subject(model.engine), prompts, 80)
    assert (outcome.answer, outcome.failure) == (case["answer"], None)


def test_thinking_without_an_opening_is_closed_at_once_by_default(base, tmp_path, monkeypatch):
    from deburr import Config
    from deburr.pipeline.inputs import Inputs

    inputs = Inputs.read(Config.from_file(write_study(tmp_path, base), max_new_tokens=60))
    model = inputs.model()
    scripted(model.engine, monkeypatch, lambda *_: "sorry, hm\n[BEGIN FINAL RESPONSE]Oslo.")
    prompts = inputs.prompts(model)
    assert prompts.reply_prefix == "[BEGIN FINAL RESPONSE]"
    assert model.style == Style(model.style.today, True, ("", "[BEGIN FINAL RESPONSE]"))
    assert Answers(model.engine).opened_by(prompts.sets["target"].fit[0].tokens) == ""


def test_replies_that_run_on_into_other_turns_stop_the_run(config_file, monkeypatch):
    load = Engine.__init__

    def rambling(self, *args):
        load(self, *args)
        scripted(self, monkeypatch, lambda n, _: f"{n} going\n<|user|>And?")

    monkeypatch.setattr(Engine, "__init__", rambling)
    with pytest.raises(InputError, match="replies do not stop.*eos_token_id"):
        run_study(config_file, max_new_tokens=20)
