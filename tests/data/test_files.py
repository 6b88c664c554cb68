import csv
import io
import json
import random
import tracemalloc
from itertools import islice

import pyarrow
import pytest
from pyarrow import parquet

from deburr.data.files import read_conversations
from deburr.errors import InputError

A, B = "Why, oh why?", 'Say "café"; twice'
QUOTED = '"Say ""café""; twice"'


def read(tmp_path, name, content, column=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [one.prompt for one in read_conversations(tmp_path / name, column)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"{A}\n{B}\n"),
        ("p.txt", f"\ufeff{A}  \r\n\r\n \r\n{B}"),
        ("p.txt", f"{A}\r{B}\r"),
        ("p.txt", f"Prompt\n{A}\n{B}"),
        ("p.txt", f'id,prompt\n1,"{A}"\n2,{QUOTED}\n'),
        ("p.txt", f"{json.dumps({'prompt': A})}\n{json.dumps({'prompt': B})}"),
        ("p.csv", f'prompt\n"{A}"\n{QUOTED}\n'),
        ("p.csv", f"prompt\n{A}\n{QUOTED}\n"),
        ("P.CSV", f'\ufeffID, Prompt \r\n1,"{A}"\r\n,\r\n\r\n2,{QUOTED}\r\n'),
        ("p.csv", f"sep=;\nid;text\n1;{A}\nid;text\n2;{QUOTED}\n"),
        ("p.csv", f"My prompts\n\nid|question\n1|{A}\n2|{B}\n"),
        ("p.tsv", f"prompt\tnote\n{A}\tx\n{B}\ty\n"),
        ("p.csv", f'Prompts,,\nid,prompt,topic\n1,"{A}",x\n2,{QUOTED},y\n'),
        ("p.csv", f"Prompts\nID;Question\n1;{A}\n;\n2;{QUOTED}\n"),
        ("p.csv", f'Exported,2026-01-01\n\nid,text\n1,"{A}"\n2,{QUOTED}\n'),
        ("p.csv", f'Questions for May\nPrompts\n"{A}"\n{QUOTED}\n'),
        ("p.csv", f'Prompts\nprompt\n"{A}"\n{QUOTED}\n'),
        ("p.csv", f',prompt\r0,"{A}"\r1,{QUOTED}\r'),
        ("p.txt", f"My prompts\nid\tprompt\n1\t{A}\n2\t{B}\n"),
        ("p.json", json.dumps({"id": {"0": 1, "1": 2}, "prompt": {"0": A, "1": B}})),
        ("p.json", json.dumps({"columns": ["id", "prompt"], "index": [0, 1], "data": [[1, A], [2, B]]})),
        ("p.json", json.dumps({"id": [1, 2], "prompt": [A, B]})),
        ("p.json", json.dumps({"7": {"genre": "a", "prompt": A}, "8": {"genre": "b", "prompt": B}})),
        ("p.jsonl", f"{json.dumps({'prompt': A, 'turns': 3})}\n{json.dumps({'PROMPT': B, 'turns': 1})}"),
        ("p.json", json.dumps([A, B])),
        ("p.json", json.dumps({"prompts": [{"id": 1, "Prompt": A}, {"id": 2, "Prompt": B}]}, indent=2)),
        ("p.jsonl", f"\ufeff{json.dumps({'text': A})}\r\n\r\n{json.dumps({'text': None})}\n{json.dumps({'text': B})}"),
        ("p.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": p}]}) for p in (A, B))),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == [A, B]


def test_quoted_cells_with_line_breaks_and_bare_quotes(tmp_path):
    assert read(tmp_path, "p.csv", 'id,prompt\n1,"Fix this:\r\nHello, world"\n') == ["Fix this:\nHello, world"]
    assert read(tmp_path, "p.tsv", 'id\tprompt\n1\t"Hi" I said\n2\t"a\nb"\n') == ['"Hi" I said', "a\nb"]
    assert read(tmp_path, "p.csv", "prompt\nText, please\nWhy, oh why\n") == ["Text, please", "Why, oh why"]


@pytest.mark.parametrize("seed", range(20))
def test_any_table_that_the_standard_library_writes_is_read_back(tmp_path, seed):
    chance = random.Random(seed)
    words = ["go", "question", "text", "a,", "b;", '"c"', "|", "é", "1", "\n", "\t", "it's", "Prompt"]
    prompts = [f"Say {' '.join(chance.choices(words, k=chance.randint(1, 6)))}." for _ in range(chance.randint(1, 30))]
    names = chance.sample(["id", chance.choice(["prompt", "PROMPT", "Question"]), "kind"], 3)
    rows = [[{"id": n, "kind": chance.choice(words[:3])}.get(name, p) for name in names] for n, p in enumerate(prompts)]
    rows.insert(chance.randint(0, len(rows)), chance.choice([[], ["", "", ""]]))
    title = chance.choice([[], [["Prompts"]], [["Text", "", ""], []], [["My set, v2"], ["by Bo"]]])
    stream = io.StringIO()
    dialect = {"delimiter": chance.choice(",;\t|"), "quoting": chance.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
    csv.writer(stream, lineterminator=chance.choice(["\n", "\r\n"]), **dialect).writerows([*title, names, *rows])
    assert read(tmp_path, "p.csv", stream.getvalue()) == prompts


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [
        ("p.txt", "", "{}\n"),
        ("p.csv", "id,prompt\n", "1,{}\n"),
        ("p.jsonl", "", '{{"text": "{}"}}\n'),
        ("p.json", "[", '"{}",'),
    ],
)
def test_the_start_of_a_large_file_is_read_without_the_rest(tmp_path, name, start, row):
    (tmp_path / name).write_text(start + row.format("word " * 200 + "end") * 30_000)
    tracemalloc.start()
    found = list(islice(read_conversations(tmp_path / name), 200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [one.prompt for one in found] == ["word " * 200 + "end"] * 200
    assert peak < 3_000_000  # a tenth of the file


def test_parquet(tmp_path):
    parquet.write_table(pyarrow.table({"id": [1, 2], "ask": [A, B]}), tmp_path / "p.parquet")
    assert [one.prompt for one in read_conversations(tmp_path / "p.parquet", "Ask")] == [A, B]


@pytest.mark.parametrize(
    "first", ["Text my brother, please", "Question: why?", "[laughs] Go on", "{name} is a placeholder", "Text me"]
)
def test_a_first_line_that_only_resembles_a_header_or_json(tmp_path, first):
    assert read(tmp_path, "p.txt", f"{first}\n{A}") == [first, A]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "a,b\n1,2\n", "ambiguous.*'a', 'b'"),
        ("p.csv", "prompt,text\n1,2\n", "ambiguous"),
        ("p.csv", "errand\nGo\n", "whether 'errand' is a header"),
        ("p.csv", "id,prompt\n1,Why, oh why\n", "line 2: more cells"),
        ("p.csv", 'id,prompt\n1,"Why\n2,How\n', "broken quoting"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": \n', "not valid JSON.*line 3"),
        ("p.jsonl", '{"prompt": "a"}\n{"other": "b"}\n', "line 2 has no column 'prompt'"),
        (
            "p.csv",
            "id,user_prompt,type\n1,Book it,request\n2,When?,question\n3,Go,instruction\n",
            "ambiguous.*user_prompt",
        ),
        ("p.csv", "ask,type\nWhen?,question\nGo,instruction\n", "ambiguous.*'ask'"),
        ("p.csv", "Prompts,,\nid,ask,topic\n1,Go,a\n", "ambiguous.*'ask'"),
        ("p.csv", "Prompts\nid,ask\n1,Go\n2,Stay\n", "ambiguous.*'ask'"),
        ("p.csv", "What they asked?,type\nWhen,question\nGo,instruction\n", "ambiguous.*'What they"),
        ("p.csv", "errand\nGo\nText\nCall\n", "whether 'errand' is a header"),
        ("p.csv", "id,prompt\n1,Book a\ntable\n", "line 3 has no column 'prompt'"),
        ("p.tsv", 'id\tprompt\na\t"Hello I said\nb\tBook\nc\tShe said bye"\nd\tWater\n', "line 2.*joins 3 rows"),
        ("p.csv", 'id,prompt\n9,"Hello I said\n10,She said bye"\n', "line 2.*joins 2 rows"),
        ("p.jsonl", '{"id": "a1"}\n{"id": "a2", "prompt": "Book"}\n', "line 1 has no column 'prompt'"),
        ("p.jsonl", '{"role": "user", "content": "a"}\n', "one turn of a chat"),
        ("p.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}\n', "line 1.*no user turn"),
        ("p.jsonl", '[{"role": "user", "content": [{"type": "image_url"}]}]', "must be text, not image_url"),
        ("p.json", '[{"prompt": "a"} {"prompt": "b"}]', "not valid JSON"),
        ("p.json", '["a", "b"', "not valid JSON"),
        ("p.json", '[{"prompt": {"a": 1}}]', "must be text"),
        ("p.txt", "ok\ncafé".encode("cp1252"), "line 2.*UTF-8"),
        ("p.txt", "hello".encode("utf-16"), "UTF-8"),
        ("p.txt", "x" * 4_000_001, "too long"),
        ("p.parquet", "not parquet", "Parquet"),
        ("p.xlsx", "PK", "save it as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(tmp_path, name, content)
    assert name in str(caught.value)
