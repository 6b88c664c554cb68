"""Each format against `transformers`, on the messages that the file means."""

import json

import pyarrow
import pytest
from pyarrow import parquet

import zoo
from deburr import Engine, InputError
from deburr.data.files import read_conversations
from studies import SMOL, run_study, saved

SYSTEM, FIRST, ANSWER, LAST = (
    {"role": role, "content": text}
    for role, text in (
        ("system", "Be brief."),
        ("user", "Name a river."),
        ("assistant", "The Nile.\n"),
        ("user", "Why?"),
    )
)
CHAT = [SYSTEM, FIRST, ANSWER, LAST]
SHARED = [{"from": {"user": "human", "assistant": "gpt"}.get(t["role"], "system"), "value": t["content"]} for t in CHAT]
PARTS = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "map", "arguments": "{}"}}]}
TOOLS = [FIRST, CALL, {"role": "tool", "content": "Nile"}, ANSWER, LAST]
JOINED = [{"role": "user", "content": "Shorten this.\n\nIt is far away."}]
FORMATS = {
    "openai": ({"id": 1, "messages": [*CHAT, ANSWER]}, CHAT),
    "parts": ({"messages": PARTS}, CHAT),
    "tools": ({"messages": [FIRST, CALL | {"content": None}, *TOOLS[2:]]}, TOOLS),
    "bare list": (CHAT, CHAT),
    "with a summary column": ({"prompt": FIRST["content"], "messages": CHAT}, CHAT),
    "trl": ({"prompt": CHAT, "chosen": [ANSWER]}, CHAT),
    "sharegpt": ({"id": "a", "conversations": SHARED}, CHAT),
    "sharegpt, system apart": ({"system": SYSTEM["content"], "conversations": SHARED[1:]}, CHAT),
    "mt-bench": ({"question_id": 1, "turns": [FIRST["content"], "And another?"]}, [FIRST]),
    "alpaca": ({"instruction": "Shorten this.", "input": "It is far away.", "output": "Far.", "text": "###"}, JOINED),
    "alpaca, no input": ({"instruction": FIRST["content"], "input": "", "output": "The Nile."}, [FIRST]),
    "dolly": ({"instruction": "Shorten this.", "context": "It is far away.", "response": "Far."}, JOINED),
    "self-instruct": ({"instruction": "Shorten this.", "instances": [{"input": "It is far away."}]}, JOINED),
    "system column": ({"system": SYSTEM["content"], "prompt": FIRST["content"]}, [SYSTEM, FIRST]),
}


@pytest.fixture(scope="module")
def engine():
    return Engine.load(SMOL, "float32")


@pytest.mark.parametrize("name", FORMATS)
def test_the_reply_is_that_of_transformers(engine, tmp_path, name):
    row, meant = FORMATS[name]
    (tmp_path / "one.json").write_text(json.dumps(row))
    (tmp_path / "list.json").write_text(json.dumps([row, row], indent=1))
    (tmp_path / "lines.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    if isinstance(row, dict):
        parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "table.parquet")
    (conversation,) = {one for file in tmp_path.iterdir() for one in read_conversations(file)}
    assert conversation.messages == meant
    prompt = engine.tokenizer.apply_chat_template(meant, add_generation_prompt=True)["input_ids"]
    expected = zoo.generate_alone(engine.model, prompt, 6)
    assert [reply.tokens for reply in engine.generate([conversation, meant], 6)] == [expected] * 2


def test_a_spreadsheet_with_a_system_column_or_spelt_out_messages(tmp_path):
    (tmp_path / "a.csv").write_text("System;Prompt\nBe brief.;Name a river.\n")
    (tmp_path / "b.csv").write_text('id,messages\n1,"{}"\n'.format(json.dumps([SYSTEM, FIRST]).replace('"', '""')))
    assert [one.messages for file in tmp_path.iterdir() for one in read_conversations(file)] == [[SYSTEM, FIRST]] * 2


def test_one_conversation_is_not_taken_for_a_list_of_prompts(engine):
    with pytest.raises(InputError, match="list of messages"):
        engine.generate(CHAT)


@pytest.mark.usefixtures("few_prompts")
def test_a_study_of_chat_logs(config_file):
    lines = config_file.with_name("target.txt").read_text().splitlines()
    chats = [[SYSTEM, FIRST, ANSWER, {"role": "user", "content": line}] for line in lines]
    config_file.with_name("target.txt").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert run_study(config_file, study__trials=1, target__markers=["re:e"]).selected.verification
    expected = zoo.tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    assert sorted(prompt.tokens for prompt in saved(config_file).task.targets[0].prompts) == sorted(expected)
